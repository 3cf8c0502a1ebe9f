"""`gpuwarden explain`"""

import json
from collections.abc import Sequence

import click

from gpuconfig.settings.config import Config
from gpuwarden.commands.fleet_options import (
    files_option,
    namespace_option,
    open_source,
    output_option,
    read_node,
    survey_of,
    target_options,
)
from gpuwarden.commands.options import config_option
from gpuwarden.commands.progress import reading
from gpuwarden.sources.target import ClusterTarget
from gpuwarden.views.explain import explanation_of, print_told
from gpuwarden.views.terminal import stdout_console


@click.command()
@click.argument("node")
@files_option
@target_options
@namespace_option
@output_option
@config_option
def explain(
    node: str,
    files: Sequence[str],
    target: ClusterTarget,
    namespace: str | None,
    config: Config,
    output: str,
) -> None:
    """Say whether NODE serves its GPUs, why not, and how to cure what is wrong.

    Exits 2 if it could not look.
    """
    survey = survey_of(open_source(files, target), config, namespace, target)
    with reading(survey):
        told = explanation_of(survey, read_node(survey, node))
    if output == "json":
        click.echo(json.dumps(told, indent=2))
    else:
        print_told(stdout_console(), told)
