"""`gpuwarden gpus`"""

from datetime import UTC, datetime

import click

from gpuwarden.commands.fleet_options import COULD_NOT_LOOK, target_options
from gpuwarden.commands.options import own_namespace_option
from gpuwarden.commands.output import output_option, print_json
from gpuwarden.history.cards import as_json, cards_named, print_ranking, print_story, read_cards, ticket_of
from gpuwarden.sources.journal import JournalReader, NoJournalError
from gpuwarden.sources.target import ClusterTarget
from gpuwarden.views.terminal import say, section, stdout_console
from kubeio.commands import CommandError, echo


@click.command()
@click.argument("card", metavar="[UUID|SERIAL]", required=False)
@click.option("--ticket", is_flag=True, help="Print what a vendor asks for. It names no tenant.")
@own_namespace_option("-n")
@target_options
@output_option
def gpus(
    card: str | None, ticket: bool, own_namespace: str | None, target: ClusterTarget, output: str
) -> None:
    """Rank the cards that have failed, or tell the story of one.

    Exits 2 if it could not look, or if no failure of that card is on record.
    """
    if ticket and card is None:
        raise CommandError("--ticket needs a card's UUID or serial", COULD_NOT_LOOK)
    if ticket and output == "json":
        raise CommandError("a ticket is plain text, so leave out --ticket or -o json", COULD_NOT_LOOK)
    try:
        history = read_cards(JournalReader(target.client(), own_namespace), datetime.now(UTC))
        cards = history.cards if card is None else cards_named(history, card)
    except NoJournalError as error:
        raise CommandError(error, COULD_NOT_LOOK) from error
    console = stdout_console()
    if output == "json":
        print_json(as_json(history, cards))
    elif ticket:
        click.echo("\n\n".join(map(ticket_of, cards)))
        for caveat in history.caveats:
            echo(f"Not complete: {caveat}", err=True)
    elif card is None:
        print_ranking(console, history)
    else:
        for number, each in enumerate(cards):
            if number:
                say(console)
            print_story(console, each)
        section(console, "Not complete", history.caveats)
