"""The cards that have failed: their ranking, one card's story, and the text for its vendor."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from rich.console import Console
from rich.table import Table

from gpuwarden.fleet.clock import in_utc
from gpuwarden.journal.blame import QUIET, REPEATS, WITHIN, Blame, Excuse, Replacement, strikes_of
from gpuwarden.journal.episodes import Episode, EpisodeShelf
from gpuwarden.journal.shelves import EPISODE_MAPS
from gpuwarden.sources.journal import JournalReader, NoJournalError, episodes_in
from gpuwarden.views.episodes import EXCUSES, course_of, episode_json, evidence_of, lasting, print_episodes
from gpuwarden.views.terminal import counted, plain, say, section, table
from gpuwarden.views.times import in_json
from kubeio.logs import named, printable, shown
from kubeio.objects import Json

_FORMAT_VERSION = 1
_MOST_ROWS = 30
_WIDTH_WITH_SERIALS = 100
_CRITERIA = {"RowRemapFailed": "row remap failure", "SRAMThresholdExceeded": "SRAM error threshold exceeded"}


@dataclass(frozen=True)
class FailedCard:
    uuid: str
    episodes: Sequence[tuple[Episode, Excuse | None]]
    """The oldest first."""
    replacement: Replacement | None
    repeats: int
    now: datetime

    @property
    def last(self) -> Episode:
        return self.episodes[-1][0]

    @property
    def strikes(self) -> int:
        return sum(excuse is None for _, excuse in self.episodes)

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(each.node for each, _ in self.episodes))

    @property
    def failed_for(self) -> timedelta:
        real = (each for each, _ in self.episodes if not each.is_held_back)
        spans = ((each.recovered_at or each.node_gone_at or self.now) - each.failed_at for each in real)
        return sum((max(span, timedelta()) for span in spans), timedelta())

    def known(self, field: str) -> str:
        """As the card last gave it."""
        return next(filter(None, (getattr(each, field) for each, _ in reversed(self.episodes))), "")


@dataclass(frozen=True)
class CardHistory:
    namespace: str
    cards: Sequence[FailedCard]
    """The worst first."""
    without_card: Sequence[Episode]
    caveats: Sequence[str]


def read_cards(journal: JournalReader, now: datetime) -> CardHistory:
    shelves = journal.read(EPISODE_MAPS, EpisodeShelf)
    episodes = episodes_in(shelves)
    blame, by_card = Blame(strikes_of(episodes)), dict[str, list[tuple[Episode, Excuse | None]]]()
    for each in (each for each in episodes if each.uuid):
        by_card.setdefault(each.uuid, []).append((each, blame.excuse_of(each)))
    cards = [
        FailedCard(uuid, told, blame.replacement_of(uuid, now), blame.repeats_of(uuid), now)
        for uuid, told in by_card.items()
    ]
    cards.sort(
        key=lambda card: (bool(card.replacement), card.repeats, card.strikes, card.last.failed_at),
        reverse=True,
    )
    caveats = list(shelves.problems)
    if dropped_at := max(filter(None, (each.dropped_at for each in shelves.contents)), default=None):
        caveats.append(f"some episodes have been dropped for lack of room, the last at {in_utc(dropped_at)}")
    return CardHistory(journal.namespace, cards, [each for each in episodes if not each.uuid], caveats)


def cards_named(history: CardHistory, name: str) -> list[FailedCard]:
    """Several, where one board carries them and so gives them its serial."""
    wanted = name.strip().lower()
    cards = [
        card
        for card in history.cards
        if wanted
        and wanted
        in (card.uuid.lower(), card.uuid.lower().removeprefix("gpu-"), card.known("serial").lower())
    ]
    if not cards:
        but = "".join(f", but {each}" for each in history.caveats[:1])
        raise NoJournalError(f"no failure is on record for a card with the UUID or serial {shown(name)}{but}")
    return cards


def as_json(history: CardHistory, cards: Sequence[FailedCard]) -> Json:
    return {
        "version": _FORMAT_VERSION,
        "namespace": history.namespace,
        "gpus": [
            {
                "uuid": card.uuid,
                "serial": card.known("serial") or None,
                "model": card.known("model") or None,
                "partNumber": card.known("part_number") or None,
                "vbios": card.known("vbios") or None,
                "replace": card.replacement is not None,
                "why": card.replacement and str(card.replacement),
                "lastingFlag": (card.replacement and card.replacement.lasting_flag) or None,
                "countedEpisodes": card.strikes,
                "mostIn28Days": card.repeats,
                "failedSeconds": round(card.failed_for.total_seconds()),
                "lastFailedAt": in_json(card.last.failed_at),
                "lastNode": card.last.node,
                "episodes": [episode_json(*each) for each in card.episodes],
            }
            for card in cards
        ],
        "episodesWithoutCard": len(history.without_card),
        "caveats": list(history.caveats),
    }


def print_ranking(console: Console, history: CardHistory) -> None:
    cards = history.cards
    if not cards:
        say(console, "No card's failure is on record.")
    else:
        to_replace = sum(bool(card.replacement) for card in cards)
        say(
            console,
            f"{counted(len(cards), 'card')} with a failure on record, {to_replace:,} to replace",
            "bold",
        )
        say(console)
        console.print(
            rows := _ranked(cards[: max(_MOST_ROWS, to_replace)], console.width >= _WIDTH_WITH_SERIALS)
        )
        if (hidden := len(cards) - rows.row_count) > 0:
            say(console, f"And {hidden:,} more, which -o json lists.")
        console.print(plain("gpuwarden gpus UUID tells one card's story.", style="dim"))
    if history.without_card:
        nodes = [name for name, _ in Counter(each.node for each in history.without_card).most_common()]
        episodes = counted(len(history.without_card), "episode")
        console.print(plain(f"Of no single card: {episodes}, on {named(nodes)}. See gpuwarden history NODE."))
    section(console, "Not complete", history.caveats)


def _ranked(cards: Sequence[FailedCard], with_serials: bool) -> Table:
    rows = table("UUID", *["Serial"] * with_serials, "Episodes", "Last failure (UTC)", "Verdict")
    for card in cards:
        last, excused = card.last, len(card.episodes) - card.strikes
        verdict = "replace" if card.replacement else "watch" if card.strikes else "excused"
        rows.add_row(
            plain(card.uuid),
            *[plain(card.known("serial") or "-")] * with_serials,
            plain(str(len(card.episodes)), *[f"{excused} excused"] * bool(excused)),
            plain(in_utc(last.failed_at).removesuffix(" UTC"), f"{last.kinds[0]} on {last.node}"),
            plain(verdict, style="bold red" if card.replacement else ""),
        )
    return rows


def _identity(card: FailedCard) -> Iterator[tuple[str, str]]:
    titles = {"Model": "model", "Serial": "serial", "Part number": "part_number", "VBIOS": "vbios"}
    yield "UUID", card.uuid
    yield from ((title, card.known(field) or "not known") for title, field in titles.items())


def print_story(console: Console, card: FailedCard) -> None:
    if card.replacement:
        console.print(plain(f"Replace this card: {card.replacement}.", style="bold red"))
    else:
        rule = f"a fault that the card itself stores, or {REPEATS} episodes of its own in {WITHIN.days} days"
        is_lapsed = card.repeats >= REPEATS
        why = f"it has not failed for {QUIET.days} days" if is_lapsed else f"that takes {rule}"
        console.print(plain(f"No ground to replace this card now: {why}.", style="bold"))
    for title, value in _identity(card):
        say(console, f"  {title:<12} {value}")
    say(console)
    episodes, nodes = counted(len(card.episodes), "episode"), counted(len(card.nodes), "node")
    say(console, f"{episodes} on {nodes}, and {lasting(card.failed_for)} failed in all", "bold")
    print_episodes(console, card.episodes, of_one_card=True)


def ticket_of(card: FailedCard) -> str:
    """It leaves the company, so it names no tenant."""
    return "\n".join(map(printable, _ticket_lines(card)))


def _ticket_lines(card: FailedCard) -> Iterator[str]:
    yield "GPU fault report"
    yield ""
    yield from (f"{title + ':':<13}{value}" for title, value in _identity(card))
    yield ""
    first, last = card.episodes[0][0], card.last
    yield (
        f"Seen: {counted(len(card.episodes), 'episode')} on {counted(len(card.nodes), 'host')}, "
        f"first at {in_utc(first.failed_at)}, last at {in_utc(last.failed_at)}."
    )
    if flag := card.replacement and card.replacement.lasting_flag:
        yield f"The card meets NVIDIA's published criterion for a return: {_CRITERIA[flag]}."
    else:
        yield "No row remap failure, and no exceeded SRAM error threshold, is on record for it."
    places = {(each.provider_id or each.node, each.address) for each, excuse in card.episodes if not excuse}
    if len(places) > 1:
        yield f"It has failed in {len(places)} different slots, which speaks against a cause in one system."
    else:
        yield "A cause in the system has not been ruled out: it has not failed in a second slot."
    for number, (episode, excuse) in enumerate(card.episodes, 1):
        yield ""
        yield f"{number}. {in_utc(episode.failed_at)}: {', '.join(episode.kinds)}"
        host = f"{episode.node} ({episode.provider_id})" if episode.provider_id else episode.node
        facts = {
            "host": host,
            "PCI address": episode.address,
            "driver": episode.driver,
            "VBIOS": episode.vbios,
        }
        yield "   On " + ", ".join(f"{title} {value}" for title, value in facts.items() if value)
        yield from (f"   {line}" for line in (*evidence_of(episode), course_of(episode)))
        if excuse:
            yield f"   Perhaps not the card's doing: {EXCUSES[excuse]}."
    yield ""
    yield f"Still to be run, on the host that has the card (last seen failing in {last.node}):"
    yield "1. sudo nvidia-bug-report.sh"
    yield "   Run it soon after a fault and before a reboot. Attach nvidia-bug-report.log.gz."
    yield "2. NVIDIA Field Diagnostic (fieldiag)"
    yield "   The system's vendor supplies it. Attach its log: its result decides a return."
