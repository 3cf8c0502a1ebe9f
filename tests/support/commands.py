"""Every command of both programs, by the words that run it."""

import click

from gpuwarden.cli import main
from kubeio.commands import LazyGroup
from nodeagent.cli import SUBCOMMANDS

AGENT = LazyGroup(subcommands=SUBCOMMANDS, api_failure_code=1)


def _walk(words, command):
    yield words, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from _walk((*words, name), command.get_command(context, name))


COMMANDS = dict([*_walk(("gpuwarden",), main), *_walk(("gpuwarden-agent",), AGENT)])
