"""`--watch`: one screen that is kept current at a terminal, and elsewhere a new one for each change."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from typing import Any, NamedTuple

import click
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from gpuwarden.commands.output import print_json
from gpuwarden.commands.progress import without_progress
from gpuwarden.views.terminal import plain, say, stdout_console
from kubeio.commands import CommandError, echo, wait_for_reader_to_go
from kubeio.errors import KubeError
from kubeio.objects import Json

Printer = Callable[[Console, Json], None]

# A large fleet is looked at less often, so that the API server works for us a sixth of the time at most.
_RESTS_FOR_EACH_LOOK = 5
_LONGEST_BACKOFF = 60.0
# These move with the clock alone.
_ESTIMATES = ("secondsLeft", "lastWritten", "lastWrittenAt")

watch_option = click.option(
    "-w",
    "--watch",
    is_flag=True,
    help="Keep it current until Ctrl-C. In a pipe or as JSON, print it again whenever it changes.",
)


class TimedLook(NamedTuple):
    document: Json
    at: datetime
    problem: str = ""
    """Why a later look has failed."""

    @property
    def heading(self) -> str:
        when = f"{self.at:%Y-%m-%d %H:%M:%S} UTC"
        return f"Not current since {when}. Trying again: {self.problem}" if self.problem else f"As of {when}"


def show(look: Callable[[], Json], printer: Printer, output: str, watch: bool, every: float) -> None:
    """Only a failure of the first look ends a watch, as that is likely a mistake in the command."""
    console = stdout_console()
    if watch:
        is_live = console.is_terminal and not console.is_dumb_terminal and output != "json"
        with suppress(KeyboardInterrupt):
            if is_live:
                _keep_current(console, looks(look, every), printer)
            else:
                _print_changes(console, looks(look, every), printer, output)
    elif output == "json":
        print_json(look())
    else:
        printer(console, look())


def looks(
    look: Callable[[], Json],
    every: float,
    clock: Callable[[], float] = time.monotonic,
    rest: Callable[[float], bool] = wait_for_reader_to_go,
) -> Iterator[TimedLook]:
    started, pause = clock(), every
    last = TimedLook(look(), datetime.now(UTC))
    while True:
        pause = min(2 * pause, _LONGEST_BACKOFF) if last.problem else every
        earned = _RESTS_FOR_EACH_LOOK * (clock() - started)
        yield last
        # A look that failed may have spent its time on a timeout.
        if rest(max(pause, min(earned, _LONGEST_BACKOFF) if last.problem else earned)):
            return
        started = clock()
        try:
            with without_progress():
                last = TimedLook(look(), datetime.now(UTC))
        except (KubeError, CommandError) as error:
            last = last._replace(problem=str(error))


def _keep_current(console: Console, seen: Iterator[TimedLook], printer: Printer) -> None:
    first = next(seen)  # Its progress line must be gone before the screen is drawn.
    with Live(console=console, auto_refresh=False) as live:
        for each in chain([first], seen):
            with (aside := stdout_console()).capture() as screen:
                printer(aside, each.document)
            heading = plain(each.heading, style="bold red" if each.problem else "dim")
            live.update(Group(heading, Text.from_ansi(screen.get().rstrip("\n"))), refresh=True)


def _print_changes(console: Console, seen: Iterator[TimedLook], printer: Printer, output: str) -> None:
    """After a failure it prints again, changed or not, so that the reader knows it to be current."""
    shown, problem = None, ""
    for each in seen:
        if each.problem:
            if each.problem != problem:
                echo(each.heading, err=True)
        elif (gist := _without_estimates(each.document)) != shown or problem:
            shown = gist
            if output == "json":
                click.echo(json.dumps(each.document))
            else:
                say(console, each.heading)
                printer(console, each.document)
                say(console)
        problem = each.problem


def _without_estimates(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_estimates(each) for key, each in value.items() if key not in _ESTIMATES}
    return list(map(_without_estimates, value)) if isinstance(value, list) else value
