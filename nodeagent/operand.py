"""What the commands that run as one container of another's pod have in common."""

import logging
import math
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import click

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

# An init container that is stopped halfway must not look as if it had passed.
TERMINATED = 128 + signal.SIGTERM


class Seconds(click.FloatRange):
    name = "seconds"

    def __init__(self) -> None:
        super().__init__(min=0, max=7 * 86400, min_open=True)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(seconds := super().convert(value, param, ctx)):  # It passes every range check.
            self.fail(f"{value!r} is not a number of seconds.", param, ctx)
        return seconds


def variable(name: str, flag: str = "", **settings: Any) -> Callable[[F], F]:
    """An option that the variable `name` sets too. A boolean takes `--flag` and `--flag=false`, as in Go."""
    if settings.get("type") is bool:
        settings |= {"is_flag": False, "flag_value": True}
    settings.setdefault("callback", _refuse_empty if settings.get("required") else None)
    flag = flag or "--" + name.lower().replace("_", "-")
    return click.option(flag, envvar=name, show_envvar=True, show_default=True, **settings)


def _refuse_empty(_: click.Context, __: click.Parameter, value: object) -> object:
    if value == "":
        raise click.BadParameter("it must not be empty")
    return value


def exit_on_sigterm(code: int) -> None:
    """PID 1 ignores each signal for which it has no handler."""

    def leave(*_: object) -> None:
        raise SystemExit(code)

    signal.signal(signal.SIGTERM, leave)


@contextmanager
def sigterm_deferred() -> Iterator[None]:
    """For two short steps that must both happen, or neither."""
    received: list[int] = []
    handler = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        if received:
            signal.raise_signal(signal.SIGTERM)


class StateLog:
    """Logs a state when it begins, and not again while it lasts."""

    def __init__(self, level: int = logging.INFO) -> None:
        self._level = level
        self._current = ""

    def report(self, state: str) -> None:
        if state and state != self._current:
            log.log(self._level, state)
        self._current = state
