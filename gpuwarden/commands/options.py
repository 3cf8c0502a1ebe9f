"""Options that several subcommands take."""

from pathlib import Path

import click

from gpuconfig.settings.config import Config, ConfigError, load_config
from kubeio.commands import CommandError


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
