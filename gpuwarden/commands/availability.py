"""`gpuwarden availability`"""

import re
from datetime import UTC, date, datetime, timedelta

import click

from gpuwarden.commands.fleet_options import COULD_NOT_LOOK, target_options
from gpuwarden.commands.options import own_namespace_option, span_up_to
from gpuwarden.commands.output import formats_option, print_json
from gpuwarden.history.availability import GROUPINGS, as_csv, as_json, print_availability, read_availability
from gpuwarden.journal.hours import midnight_of
from gpuwarden.sources.journal import JournalReader, NoJournalError
from gpuwarden.sources.target import ClusterTarget
from gpuwarden.views.terminal import stdout_console
from kubeio.commands import CommandError, echo
from kubeio.logs import shown

_USUAL_SPAN = timedelta(days=30)
# The shortest that 13 months can be.
_KEPT = timedelta(days=393)


def _month(text: str) -> date:
    if not re.fullmatch(r"2[0-9]{3}-(0[1-9]|1[0-2])", text):
        raise ValueError(f"{shown(text)} is not a month such as 2026-12")
    return date.fromisoformat(f"{text}-01")


@click.command()
@click.option(
    "--since",
    type=span_up_to(_KEPT),
    metavar="SPAN",
    help="How far back to look. The day in which it begins counts whole, in UTC. Default: 30d. At most 393d.",
)
@click.option(
    "--month", type=_month, metavar="YYYY-MM", help="One calendar month in UTC, in place of --since."
)
@click.option(
    "--by",
    type=click.Choice(GROUPINGS),
    default="cause",
    show_default=True,
    help="What each row of the table or the CSV stands for.",
)
@own_namespace_option("-n")
@target_options
@formats_option("table", "csv")
def availability(
    since: timedelta | None,
    month: date | None,
    by: str,
    own_namespace: str | None,
    target: ClusterTarget,
    output: str,
) -> None:
    """Say how many GPU-hours were present, on offer and lost, to what, and on which nodes.

    Exits 2 if it could not look.
    """
    now = datetime.now(UTC).replace(microsecond=0)
    if month and since:
        raise CommandError("give --since or --month, and not both", COULD_NOT_LOOK)
    if month and month > now.date():
        raise CommandError(f"--month: {month:%Y-%m} has not begun", COULD_NOT_LOOK)
    first_day = month or (now - (since or _USUAL_SPAN)).date()
    end = midnight_of((month + timedelta(days=31)).replace(day=1)) if month else now
    try:
        found = read_availability(JournalReader(target.client(), own_namespace), first_day, end, now)
    except NoJournalError as error:
        raise CommandError(error, COULD_NOT_LOOK) from error
    if output == "json":
        print_json(as_json(found))
    elif output == "csv":
        click.echo(as_csv(found, by), nl=False)
        for problem in found.problems:
            echo(f"Not complete: {problem}", err=True)
    else:
        print_availability(stdout_console(), found, by)
