"""`gpuwarden audit`"""

import json
from collections.abc import Sequence

import click

from gpuconfig.settings.config import Config
from gpuwarden.audit.run import FLEET_CHECKS, count_faults, find_problems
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
from gpuwarden.views.audit import as_json, print_report
from gpuwarden.views.terminal import stdout_console


@click.command()
@files_option
@target_options
@selector_option
@namespace_option
@output_option
@config_option
def audit(
    files: Sequence[str],
    target: ClusterTarget,
    selector: str,
    namespace: str | None,
    output: str,
    config: Config,
) -> None:
    """Find what is wrong with the GPU nodes. Changes nothing.

    Exits 0 when they are clean or only warned, 1 for faults, and 2 if it could not look.
    """
    survey = survey_of(open_source(files, target), config, namespace, target)
    survey.selector = selector
    with reading(survey):
        survey.read_fleet()
        problems = find_problems(survey, FLEET_CHECKS)
    if output == "json":
        click.echo(json.dumps(as_json(survey, problems), indent=2))
    else:
        print_report(stdout_console(), survey, problems)
    raise SystemExit(1 if count_faults(problems) else 0)
