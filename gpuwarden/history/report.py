"""Finds the webhook's daily counts, sums them over a span of days, and prints them."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta

from rich.console import Console

from gpuconfig.outcomes import Outcome
from gpuwarden.history.times import in_json, in_words
from gpuwarden.sources.cluster import ClusterSource
from gpuwarden.sources.find_installation import Installation
from gpuwarden.views.terminal import plain, say, section, table
from kubeio.client import Client
from kubeio.errors import ApiError
from kubeio.objects import Json, mapping
from kubeio.stored import UnreadableError
from webhook.recording.counts import CONFIG_MAP, Row, decode, rows_since

_STYLES: dict[str, str] = {Outcome.DENIED: "red", Outcome.REPAIRED: "green", Outcome.INJECTED: "cyan"}
_NOT_KEPT = "The webhook keeps it while recording.counts is on and serve has --namespace"
_STRENGTH: dict[str, int] = {outcome: rank for rank, outcome in enumerate(Outcome)}


class NoReportError(Exception):
    pass


@dataclass(frozen=True)
class Report:
    namespace: str
    first_day: date
    last_day: date
    started: datetime
    """When the counting began."""
    rows: list[Row]
    """The strongest rules first, and of those the busiest."""


def total(row: Row) -> int:
    return sum(row.days.values())


def is_held_back(row: Row) -> bool:
    return row.outcome != row.if_enforced


def read_report(client: Client, namespace: str | None, since: timedelta, now: datetime) -> Report:
    """The span begins at a midnight, since a day's counts cannot be split."""
    config_map = _find_counts(client, Installation(ClusterSource(client), namespace))
    namespace = config_map["metadata"]["namespace"]
    try:
        counts = decode(mapping(config_map, "data"))
    except UnreadableError as error:
        raise NoReportError(f"cannot read the ConfigMap {namespace}/{CONFIG_MAP}: {error}") from error
    if counts is None:
        raise NoReportError(f"the ConfigMap {namespace}/{CONFIG_MAP} is still empty; read the webhook's log")
    first_day = (now - since).date()
    rows = sorted(
        rows_since(counts.rows, first_day),
        key=lambda row: (-_STRENGTH.get(row.if_enforced, 0), is_held_back(row), -total(row)),
    )
    return Report(namespace, first_day, now.date(), counts.started, rows)


def _find_counts(client: Client, installation: Installation) -> Json:
    namespace, *others = installation.namespaces
    if others:
        names = ", ".join(installation.namespaces)
        raise NoReportError(f"gpuwarden is installed in several namespaces, so pass --namespace: {names}")
    advice = " If gpuwarden is or was in another namespace, pass --namespace." * installation.is_guessed
    try:
        found = client.find(f"/api/v1/namespaces/{namespace}/configmaps/{CONFIG_MAP}")
    except ApiError as error:
        if error.status != 403:
            raise
        raise NoReportError(f"{error}.{advice}") from error
    if not found:
        absent = f"there is no ConfigMap {CONFIG_MAP} in the namespace {namespace}"
        raise NoReportError(f"{absent}.{advice} {_NOT_KEPT}")
    return found


def as_json(report: Report) -> Json:
    return {
        "namespace": report.namespace,
        "firstDay": report.first_day.isoformat(),
        "lastDay": report.last_day.isoformat(),
        "countingSince": in_json(report.started),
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
    if report.started.date() >= report.first_day:
        say(console, f"Counting began only at {in_words(report.started)}.")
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
