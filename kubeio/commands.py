"""What the two command lines share: subcommands imported on demand, one-line failures, and pipes."""

import os
import select
import sys
import time
from collections.abc import Iterable, Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TextIO

import click

from kubeio.errors import KubeError
from kubeio.logs import printable

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_UNBREAKABLE_HYPHEN = "\N{NON-BREAKING HYPHEN}"


class CommandError(click.ClickException):
    """Ends a command with one line on stderr."""

    def __init__(self, message: object, exit_code: int) -> None:
        super().__init__(printable(str(message)))
        self.exit_code = exit_code  # type: ignore[misc]


class PipeEnd:
    """A stream whose reader may go, as `head` does.

    The command then runs to its end unheard, so no write is left half done, and its exit code is its own.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.is_unread = stream, False

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except BrokenPipeError:
            self._discard()
            return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except BrokenPipeError:
            self._discard()

    def _discard(self) -> None:
        self.is_unread = True
        os.dup2(nothing := os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        os.close(nothing)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def wait_for_reader_to_go(seconds: float) -> bool:
    """Sleeps, but returns True as soon as nobody reads stdout."""
    stdout: object = sys.stdout
    if not isinstance(stdout, PipeEnd) or stdout.isatty():
        time.sleep(seconds)
        return False
    poll = select.poll()
    poll.register(stdout.fileno(), select.POLLERR | select.POLLHUP)
    return stdout.is_unread or bool(poll.poll(seconds * 1000))


class WholeNamesFormatter(click.HelpFormatter):
    """click's own ends a line at any hyphen, even within a flag or a label."""

    def write_text(self, text: str) -> None:
        super().write_text(text.replace("-", _UNBREAKABLE_HYPHEN))

    def write_dl(self, rows: Iterable[tuple[str, str]], col_max: int = 30, col_spacing: int = 2) -> None:
        whole = [(term, text.replace("-", _UNBREAKABLE_HYPHEN)) for term, text in rows]
        super().write_dl(whole, col_max, col_spacing)

    def getvalue(self) -> str:
        return super().getvalue().replace(_UNBREAKABLE_HYPHEN, "-")


class LazyGroup(click.Group):
    """Imports only the subcommand that runs, because several have a budget for memory and start time."""

    def __init__(self, *, subcommands: Mapping[str, str], api_failure_code: int, **options: Any) -> None:
        super().__init__(context_settings={"help_option_names": ["-h", "--help"]}, **options)
        self._subcommands = subcommands
        self._api_failure_code = api_failure_code

    def main(self, *arguments: Any, **options: Any) -> Any:
        click.Context.formatter_class = WholeNamesFormatter
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) and stream is getattr(sys, f"__{name}__"):
                setattr(sys, name, PipeEnd(stream))
        return super().main(*arguments, **options)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """click's own cuts each summary off at the end of the line."""
        commands = ((name, self.get_command(ctx, name)) for name in self.list_commands(ctx))
        with formatter.section("Commands"):
            formatter.write_dl([(name, each.get_short_help_str(200)) for name, each in commands if each])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        """click's own would import every subcommand for its summary."""
        from click.shell_completion import CompletionItem

        names = [CompletionItem(name) for name in self.list_commands(ctx) if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(self._subcommands)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        target = self._subcommands.get(cmd_name)
        return resolve_name(target) if target else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KubeError as error:
            raise CommandError(error, self._api_failure_code) from error


def echo(line: str, *, err: bool = False) -> None:
    click.echo(printable(line), err=err)
