"""Sums the webhook's and the controller's daily counts over a span of days, and prints them."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta

from rich.console import Console

from gpuconfig.outcomes import Outcome
from gpuwarden.history.node_acts import NodeActs, acts_json, print_node_acts, read_node_acts
from gpuwarden.sources.journal import JournalReader, NoJournalError
from gpuwarden.views.terminal import plain, say, section, table
from gpuwarden.views.times import in_json, in_words
from kubeio.objects import Json, mapping
from kubeio.stored import UnreadableError
from webhook.recording.counts import CONFIG_MAP, Counts, Row, decode, rows_since

_FORMAT_VERSION = 1
_STYLES: dict[str, str] = {Outcome.DENIED: "red", Outcome.REPAIRED: "green", Outcome.INJECTED: "cyan"}
_NOT_KEPT = "The webhook keeps it while recording.counts is on and serve has --namespace"
_STRENGTH: dict[str, int] = {outcome: rank for rank, outcome in enumerate(Outcome)}


@dataclass(frozen=True)
class Report:
    namespace: str
    first_day: date
    last_day: date
    started: datetime | None
    """When the webhook's counting began."""
    rows: list[Row]
    """The strongest rules first, and of those the busiest."""
    why_no_rules: str
    acts: NodeActs | None
    why_no_acts: str


def total(row: Row) -> int:
    return sum(row.days.values())


def is_held_back(row: Row) -> bool:
    return row.outcome != row.if_enforced


def read_report(journal: JournalReader, since: timedelta, now: datetime) -> Report:
    """The span begins at a midnight, since a day's counts cannot be split. Either part may be missing."""
    first_day = (now - since).date()
    counts, acts, why_no_rules, why_no_acts = None, None, "", ""
    try:
        counts = _read_counts(journal)
    except NoJournalError as error:
        why_no_rules = str(error)
    try:
        acts = read_node_acts(journal, first_day, now)
    except NoJournalError as error:
        why_no_acts = str(error)
    if counts is None and acts is None:
        raise NoJournalError(f"{why_no_rules.rstrip('.')}. Also, {why_no_acts}")
    rows = sorted(
        rows_since(counts.rows, first_day) if counts else (),
        key=lambda row: (-_STRENGTH.get(row.if_enforced, 0), is_held_back(row), -total(row)),
    )
    started = counts.started if counts else None
    return Report(journal.namespace, first_day, now.date(), started, rows, why_no_rules, acts, why_no_acts)


def _read_counts(journal: JournalReader) -> Counts:
    where = f"{journal.namespace}/{CONFIG_MAP}"
    if not (config_map := journal.find(CONFIG_MAP)):
        absent = f"there is no ConfigMap {CONFIG_MAP} in the namespace {journal.namespace}"
        raise NoJournalError(f"{absent}.{journal.advice} {_NOT_KEPT}")
    try:
        counts = decode(mapping(config_map, "data"))
    except UnreadableError as error:
        raise NoJournalError(f"cannot read the ConfigMap {where}: {error}") from error
    if counts is None:
        raise NoJournalError(f"the ConfigMap {where} is still empty; read the webhook's log")
    return counts


def as_json(report: Report) -> Json:
    return {
        "version": _FORMAT_VERSION,
        "namespace": report.namespace,
        "firstDay": report.first_day.isoformat(),
        "lastDay": report.last_day.isoformat(),
        "countingSince": report.started and in_json(report.started),
        "rulesUnknown": report.why_no_rules or None,
        "nodes": report.acts and acts_json(report.acts),
        "nodesUnknown": report.why_no_acts or None,
        "rules": [
            {
                "rule": row.rule,
                "writer": row.writer,
                "outcome": row.outcome,
                "ifEnforced": row.if_enforced,
                "count": total(row),
                "days": {day.isoformat(): count for day, count in row.days.items()},
                "examples": [
                    {
                        "time": in_json(each.time),
                        "user": each.user,
                        "kind": each.kind,
                        "name": each.name,
                        "message": each.message,
                    }
                    for each in row.examples
                ],
            }
            for row in report.rows
        ],
    }


def print_report(console: Console, report: Report) -> None:
    say(console, f"What the rules did from {report.first_day} to {report.last_day}, in UTC", "bold")
    if report.started:
        _print_rules(console, report, report.started)
    else:
        console.print(plain(f"That is not known: {report.why_no_rules}", style="yellow"))
    say(console)
    say(console, "What the agents and the controller did", "bold")
    if report.acts:
        print_node_acts(console, report.acts)
    else:
        console.print(plain(f"That is not known: {report.why_no_acts}", style="yellow"))


def _print_rules(console: Console, report: Report, started: datetime) -> None:
    if started.date() >= report.first_day:
        say(console, f"Counting began only at {in_words(started)}.")
    say(console)
    if not report.rows:
        console.print(
            plain("No rule has fired. To see that the webhook is being called, run gpuwarden doctor.")
        )
        return

    rows = table("Rule", "Writer", "Outcome", "Writes")
    rows.columns[-1].justify = "right"
    for row in report.rows:
        style = "yellow" if is_held_back(row) else _STYLES.get(row.outcome, "")
        rows.add_row(plain(row.rule), plain(row.writer), plain(_outcome(row), style=style), f"{total(row):,}")
    console.print(rows)
    if any(map(is_held_back, report.rows)):
        note = 'A rule that "would have" acted was not enforced: the write went ahead, with a warning.'
        console.print(plain(note, style="dim"))

    for row in report.rows:
        examples = (
            f"{in_words(each.time)}  {each.kind.lower()} {each.name}, by {each.user}: {each.message}"
            for each in row.examples
        )
        section(console, f"Latest of {row.rule}, {row.writer}, {_outcome(row)}", examples)


def _outcome(row: Row) -> str:
    return f"would have {row.if_enforced}" if is_held_back(row) else row.outcome
