"""Options that several subcommands take."""

from collections.abc import Callable
from pathlib import Path

import click
from pydantic import TypeAdapter, ValidationError

from gpuconfig.settings.config import Config, ConfigError, load_config
from gpuconfig.settings.section import Namespace
from kubeio.commands import CommandError
from kubeio.logs import shown


def _load(_context: click.Context, _parameter: click.Parameter, path: Path | None) -> Config:
    try:
        return load_config(path)
    except ConfigError as error:
        raise CommandError(error, 2) from error


config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    callback=_load,
    help="The YAML config. Without it, every rule is enforced.",
)


def checked_name(_context: click.Context, option: click.Parameter, name: str | None) -> str | None:
    """The callback of an option that names a namespace or an object."""
    try:
        return name if name is None else TypeAdapter(Namespace).validate_python(name)
    except ValidationError as error:
        raise CommandError(f"{option.opts[-1]}: {shown(name)} is no valid name", 2) from error


def own_namespace_option(*aliases: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        *aliases,
        "--namespace",
        "own_namespace",
        callback=checked_name,
        metavar="NAME",
        help="Where gpuwarden runs. Default: what its cluster-wide objects say, or else gpuwarden.",
    )
