"""The page of commands, from what click knows of both programs."""

import inspect
from collections.abc import Iterator
from pkgutil import resolve_name

import click

from dev.pages.markdown import code, page, prose, table
from gpuwarden.cli import main
from nodeagent.cli import SUBCOMMANDS

_OPENING = """
`gpuwarden` is the command for people and scripts, and also runs the webhook and the controller. It is
installed as `kubectl-gpuwarden` too, so `kubectl gpuwarden` works. `gpuwarden-agent` is what runs on a GPU
node. Both take `--version`, and each command takes `-h`.
"""


def commands_page() -> str:
    # The agent builds its own group only as it starts, after it has set a signal handler.
    agent = click.Group(commands={name: resolve_name(target) for name, target in SUBCOMMANDS.items()})
    programs = [
        main.context_class(main, info_name="gpuwarden"),
        click.Context(agent, info_name="gpuwarden-agent"),
    ]
    commands = [command for program in programs for command in _subcommands(program)]
    index = [
        (
            f"[`{each.command_path}`](#{each.command_path.replace(' ', '-')})",
            prose(each.command.get_short_help_str(limit=200)),
        )
        for each in commands
    ]
    sections = [block for command in commands for block in _section(command)]
    overview = table(("Command", "What it does"), index)
    return page("Commands", "the commands' help texts", _OPENING, overview, *sections)


def _subcommands(parent: click.Context) -> Iterator[click.Context]:
    if isinstance(group := parent.command, click.Group):
        for name in group.list_commands(parent):
            if (command := group.get_command(parent, name)) and not command.hidden:
                context = click.Context(command, parent, name, **command.context_settings)
                yield context
                yield from _subcommands(context)


def _section(context: click.Context) -> Iterator[str]:
    command = context.command
    yield f"## {context.command_path}"
    yield f"```text\n{' '.join([context.command_path, *command.collect_usage_pieces(context)])}\n```"
    yield from _paragraphs(command.help)
    options = [each for each in command.params if isinstance(each, click.Option) and not each.hidden]
    yield table(("Option", "Default", "Meaning"), (_row(option, context) for option in options))
    yield from _paragraphs(command.epilog)


def _paragraphs(text: str | None) -> Iterator[str]:
    for paragraph in inspect.cleandoc(text or "").split("\n\n"):
        # click's mark for lines that must not be wrapped.
        yield f"```text{paragraph[1:]}\n```" if paragraph.startswith("\b") else prose(paragraph)


def _row(option: click.Option, context: click.Context) -> tuple[str, str, str]:
    names, _ = option.get_help_record(context) or ("", "")
    extra = option.get_help_extra(context)
    meaning = [prose(option.help or "")]
    if "range" in extra:
        meaning.append(f"Range: `{extra['range']}`.")
    meaning += (f"Or set `{variable}`." for variable in extra.get("envvars", ()))
    default = "Required" if option.required else code(extra.get("default"))
    return code(names), default, " ".join(filter(None, meaning))
