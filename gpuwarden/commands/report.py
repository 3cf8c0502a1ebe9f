"""`gpuwarden report`"""

from datetime import UTC, datetime, timedelta

import click

from gpuwarden.commands.fleet_options import COULD_NOT_LOOK, target_options
from gpuwarden.commands.options import own_namespace_option, span_up_to
from gpuwarden.commands.output import output_option, print_json
from gpuwarden.history.report import as_json, print_report, read_report
from gpuwarden.sources.journal import JournalReader, NoJournalError
from gpuwarden.sources.target import ClusterTarget
from gpuwarden.views.terminal import stdout_console
from kubeio.commands import CommandError
from webhook.recording.counts import KEPT


@click.command()
@click.option(
    "--since",
    type=span_up_to(KEPT),
    default="7d",
    show_default=True,
    metavar="SPAN",
    help="How far back to look, at most 30d. The day in which it begins counts whole, in UTC.",
)
@own_namespace_option("-n")
@target_options
@output_option
def report(since: timedelta, own_namespace: str | None, target: ClusterTarget, output: str) -> None:
    """Say what the rules, the agents and the controller have done, or would have in a trial.

    Exits 2 if it could not look.
    """
    try:
        found = read_report(JournalReader(target.client(), own_namespace), since, datetime.now(UTC))
    except NoJournalError as error:
        raise CommandError(error, COULD_NOT_LOOK) from error
    if output == "json":
        print_json(as_json(found))
    else:
        print_report(stdout_console(), found)
