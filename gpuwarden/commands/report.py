"""`gpuwarden report`"""

import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import click

from certs.lifetimes import parse_lifetime
from gpuwarden.commands.fleet_options import COULD_NOT_LOOK, output_option, target_options
from gpuwarden.commands.options import own_namespace_option
from gpuwarden.history.report import NoReportError, as_json, print_report, read_report
from gpuwarden.sources.cluster import ClusterTarget
from gpuwarden.views.terminal import stdout_console
from kubeio.commands import CommandError
from kubeio.logs import shown
from webhook.recording.counts import KEPT


def _span(text: str) -> timedelta:
    with suppress(ValueError):
        if (span := parse_lifetime(text)) <= KEPT:
            return span
    raise ValueError(f"{shown(text)} is not a span such as 12h or 7d, up to the {KEPT.days}d that are kept")


@click.command()
@click.option(
    "--since",
    type=_span,
    default="7d",
    show_default=True,
    metavar="SPAN",
    help="How far back to look, at most 30d. The day in which it begins counts whole, in UTC.",
)
@own_namespace_option("-n")
@target_options
@output_option
def report(since: timedelta, own_namespace: str | None, target: ClusterTarget, output: str) -> None:
    """Say how often each rule has denied, repaired, injected or warned, or would have in a trial.

    Exits 2 if it could not look.
    """
    try:
        found = read_report(target.client(), own_namespace, since, datetime.now(UTC))
    except NoReportError as error:
        raise CommandError(error, COULD_NOT_LOOK) from error
    if output == "json":
        click.echo(json.dumps(as_json(found), indent=2))
    else:
        print_report(stdout_console(), found)
