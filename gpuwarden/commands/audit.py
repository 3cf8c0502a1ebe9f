"""`gpuwarden audit`"""

import json
from collections.abc import Sequence

import click
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn

from gpuwarden.commands.fleet_options import (
    COULD_NOT_LOOK,
    files_option,
    namespace_option,
    open_source,
    survey_of,
    target_options,
)
from gpuwarden.commands.options import config_option
from gpuwarden.fleet.audit import FLEET_CHECKS, count_faults, find_problems
from gpuwarden.fleet.report import as_json, print_report
from gpuwarden.fleet.selectors import SelectorError, parse_selector
from gpuwarden.fleet.target import Target
from gpuwarden.fleet.terminal import stdout_console
from kubeio.commands import CommandError
from webhook.config import Config


@click.command()
@files_option
@target_options
@click.option("-l", "--selector", default="", help="Only the nodes with these labels, as for kubectl.")
@namespace_option
@click.option("-o", "--output", type=click.Choice(["table", "json"]), default="table", show_default=True)
@config_option
def audit(
    files: Sequence[str],
    target: Target,
    selector: str,
    namespace: str | None,
    output: str,
    config: Config,
) -> None:
    """Find what is wrong with the GPU nodes. Changes nothing.

    Exits 0 when they are clean or only warned, 1 for faults, and 2 if it could not look.
    """
    try:
        parse_selector(selector)
    except SelectorError as error:
        raise CommandError(error, COULD_NOT_LOOK) from error
    survey = survey_of(open_source(files, target), config, namespace, target)
    survey.selector = selector
    stderr = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description} {task.completed:,} nodes")
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as progress:
        task = progress.add_task("Read", total=None)
        survey.read_fleet(lambda count: progress.update(task, completed=count))
        progress.update(task, description="Checking", completed=len(survey.nodes))
        problems = find_problems(survey, FLEET_CHECKS)
    if output == "json":
        click.echo(json.dumps(as_json(survey, problems), indent=2))
    else:
        print_report(stdout_console(), survey, problems)
    raise SystemExit(1 if count_faults(problems) else 0)
