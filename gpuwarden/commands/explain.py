"""`gpuwarden explain`"""

from collections.abc import Sequence

import click

from gpuwarden.commands.fleet_options import (
    files_option,
    namespace_option,
    open_source,
    read_node,
    survey_of,
    target_options,
)
from gpuwarden.commands.options import config_option
from gpuwarden.fleet.explanation import print_explanation
from gpuwarden.fleet.target import Target
from gpuwarden.fleet.terminal import stdout_console
from webhook.config import Config


@click.command()
@click.argument("node")
@files_option
@target_options
@namespace_option
@config_option
def explain(node: str, files: Sequence[str], target: Target, namespace: str | None, config: Config) -> None:
    """Say why each operand runs on NODE or does not, and how to cure what is wrong.

    Exits 2 if it could not look.
    """
    survey = survey_of(open_source(files, target), config, namespace, target)
    print_explanation(stdout_console(), survey, read_node(survey, node))
