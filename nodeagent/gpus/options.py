"""The options that `discover` and `run` share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from nodeagent.gpus.gfd import MigStrategy
from nodeagent.gpus.library import places
from nodeagent.gpus.severity import GpuSeverity, parse_override
from nodeagent.operand import Seconds

F = TypeVar("F", bound=Callable[..., Any])

LIVE_LOG = Path("/dev/kmsg")


def probe_options(command: F) -> F:
    options = [
        click.option(
            "--mig-strategy",
            type=click.Choice([strategy.value for strategy in MigStrategy]),
            default="none",
            callback=lambda _context, _option, value: MigStrategy(value),
            help="How GFD's labels describe MIG instances.",
        ),
        click.option(
            "--driver-root",
            "driver_roots",
            multiple=True,
            metavar="DIRECTORY",
            help=f"Look for NVML only under this root; may be repeated. Otherwise it looks {places(())}.",
        ),
        click.option(
            "--sysfs",
            type=click.Path(file_okay=False, path_type=Path),
            default="/sys",
            help="Where sysfs is mounted.",
        ),
        click.option(
            "--nvml-timeout",
            type=Seconds(),
            default=30,
            help="The deadline of each NVML call. Opening or closing a session gets four times as long.",
        ),
    ]
    return _with_options(command, options)


def verdict_options(command: F) -> F:
    options = [
        click.option(
            "--validations-dir",
            type=click.Path(file_okay=False, path_type=Path),
            default="/run/nvidia/validations",
            help="Where the operator's validators put their ready files.",
        ),
        click.option(
            "--kmsg",
            type=click.Path(readable=False, path_type=Path),
            default=LIVE_LOG,
            help="The kernel log, in which the driver reports Xid errors, or a plain file of its records.",
        ),
        click.option(
            "--severity",
            "severities",
            multiple=True,
            metavar="NAME=failed|warning|application",
            callback=_overrides,
            help="How grave a reason, an xid-N or an sxid-N is; may be repeated.",
        ),
        click.option("--trial", is_flag=True, help="Only warn of failures that are untried on hardware."),
    ]
    return _with_options(command, options)


def _overrides(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> dict[str, GpuSeverity]:
    try:
        return dict(map(parse_override, texts))
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


def _with_options(command: F, options: Sequence[Callable[[F], F]]) -> F:
    for option in reversed(options):
        command = option(command)
    return command
