"""kubectl's `--as`, `--as-group` and `--request-timeout`, for both command lines."""

import math
import re
from collections.abc import Callable

import click

from kubeio.commands import CommandError
from kubeio.logs import shown

_USAGE = 2
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = re.compile(rf"([0-9]{{1,19}}(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS)})")


def _seconds(_context: click.Context, _option: click.Parameter, given: str | None) -> float | None:
    """Whole seconds, or a duration of Go's. Zero is no limit."""
    if not given:
        return None
    text = given.removeprefix("+")
    if re.fullmatch("[0-9]{1,19}", text):
        return float(text) or math.inf
    if re.fullmatch(f"(?:{_PART.pattern})+", text):
        return sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text)) or math.inf
    problem = f"{shown(given)} is neither whole seconds nor a time such as 500ms, 30s or 1m30s"
    raise CommandError(f"--request-timeout: {problem}", _USAGE)


def _printable(_context: click.Context, option: click.Parameter, given: str | tuple[str, ...]) -> object:
    if not "".join(given).isprintable():
        raise CommandError(f"{option.opts[0]}: a name cannot have a control character", _USAGE)
    return given


def request_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets `as_user`, `as_groups` and `request_timeout`."""
    user = click.option(
        "--as",
        "as_user",
        default="",
        metavar="USER",
        callback=_printable,
        help="Act as this user or service account, as kubectl does.",
    )
    groups = click.option(
        "--as-group",
        "as_groups",
        multiple=True,
        metavar="GROUP",
        callback=_printable,
        help="With --as, act as a member of this group. Repeatable.",
    )
    timeout = click.option(
        "--request-timeout",
        metavar="TIME",
        callback=_seconds,
        help="Give up on one request to the API server after this long, such as 5, 30s or 2m. 0 is no limit.",
    )
    return user(groups(timeout(command)))
