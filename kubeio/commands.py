"""What the two command lines share: subcommands imported on demand, and one-line failures."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import click

from kubeio.errors import KubeError
from kubeio.logs import printable


class CommandError(click.ClickException):
    """Ends a command with one line on stderr."""

    def __init__(self, message: object, exit_code: int) -> None:
        super().__init__(printable(str(message)))
        self.exit_code = exit_code  # type: ignore[misc]


class LazyGroup(click.Group):
    """Imports only the subcommand that runs, because several have a budget for memory and start time."""

    def __init__(self, *, subcommands: Mapping[str, str], api_failure_code: int, **options: Any) -> None:
        super().__init__(**options)
        self._subcommands = subcommands
        self._api_failure_code = api_failure_code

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
