"""`gpuwarden status`"""

import json
from collections.abc import Sequence

import click

from gpuconfig.settings.config import Config
from gpuwarden.audit.run import FLEET_CHECKS, find_problems
from gpuwarden.commands.fleet_options import (
    files_option,
    namespace_option,
    open_source,
    output_option,
    selector_option,
    survey_of,
    target_options,
)
from gpuwarden.commands.options import config_option
from gpuwarden.commands.progress import reading
from gpuwarden.sources.target import ClusterTarget
from gpuwarden.views.status import status_of
from gpuwarden.views.status_screen import print_status
from gpuwarden.views.terminal import stdout_console


@click.command()
@click.option("--by", default="", metavar="LABEL", help="Default: the usual pool labels, else the GPU model.")
@files_option
@target_options
@selector_option
@namespace_option
@output_option
@config_option
def status(
    by: str,
    files: Sequence[str],
    target: ClusterTarget,
    selector: str,
    namespace: str | None,
    output: str,
    config: Config,
) -> None:
    """Show on one screen which nodes serve their GPUs, pool by pool. Changes nothing.

    Exits 2 if it could not look, and otherwise 0.
    """
    survey = survey_of(open_source(files, target), config, namespace, target)
    survey.selector = selector
    with reading(survey):
        survey.read_fleet()
        summed = status_of(survey, find_problems(survey, FLEET_CHECKS), by)
    if output == "json":
        click.echo(json.dumps(summed, indent=2))
    else:
        print_status(stdout_console(), summed)
