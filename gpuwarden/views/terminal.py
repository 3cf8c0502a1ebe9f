"""Prints text from the cluster as text: no markup, no control characters."""

import os
import textwrap
from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuconfig.outcomes import Severity
from gpuwarden.fleet.node_state import NodeState
from gpuwarden.views.tables import WholeWordsTable
from kubeio.logs import printable

# Wider than any line, so that grep finds a whole sentence.
_WIDTH_IN_A_PIPE = 1_000_000
_STYLES = {Severity.FAULT: "bold red", Severity.WARNING: "yellow"}
STATE_STYLES = {
    NodeState.SERVING: "green",
    NodeState.OPTED_OUT: "bright_black",
    NodeState.UNKNOWN: "bright_black",
    NodeState.STARTING: "cyan",
    NodeState.CORDONED: "blue",
    NodeState.CLOSED: "blue",
    NodeState.UPGRADING: "cyan",
    NodeState.PAUSED: "magenta",
    NodeState.DEGRADED: "yellow",
    NodeState.PARTLY_SERVING: "yellow",
    NodeState.NOT_SERVING: "red",
    NodeState.FAILED: "red",
}


class Command(str):
    """A line that is never wrapped, so that it can be copied."""


class Detail(str):
    """A line that `section` sets below the one before it."""


def stdout_console() -> Console:
    console = Console()
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = _WIDTH_IN_A_PIPE
    return console


def plain(*lines: str, style: str = "") -> Text:
    return Text("\n".join(map(printable, lines)), style)


def badge(severity: Severity) -> Text:
    return Text(severity, _STYLES[severity])


def table(*headings: str) -> Table:
    return WholeWordsTable(*headings)


def say(console: Console, text: str = "", style: str = "", *, hanging: str = "") -> None:
    """Wraps between words only, and keeps the line's indent."""
    lines = [line := printable(text)]
    if len(line) > console.width and not isinstance(text, Command):
        indent = " " * (len(line) - len(line.lstrip())) + hanging
        lines = textwrap.wrap(
            line, console.width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
        # A name that fills the line by itself may fit without the indent.
        lines = [each.lstrip() if len(each) > console.width else each for each in lines]
    console.print(Text("\n".join(lines), style), soft_wrap=True)


def headline(console: Console, text: str, style: str) -> None:
    say(console, text, f"bold {style}")


def section(console: Console, heading: str, lines: Iterable[str]) -> None:
    if shown := list(lines):
        say(console)
        say(console, heading, "bold")
        for line in shown:
            indented = f"{'    ' if isinstance(line, Detail) else '  '}{line}"
            say(console, Command(indented) if isinstance(line, Command) else indented, hanging="  ")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
