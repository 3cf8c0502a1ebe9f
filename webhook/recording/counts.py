"""The daily counts: their stored format, and the pure steps that add to them and keep them small."""

from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta

import msgspec
from msgspec import Struct

from kubeio.logs import printable, shorten
from kubeio.stored import read_stored
from webhook.recording.writes import Write

CONFIG_MAP = "gpuwarden-counts"
KEPT = timedelta(days=30)

_VERSION = 1
_VERSION_KEY, _COUNTS_KEY = "version", "counts.json"
_MOST_EXAMPLES = 3
_MOST_REPLICAS = 64
# Half of what a ConfigMap may hold.
_MOST_BYTES = 2**19

Key = tuple[str, str, str, str]
"""A rule, a kind of writer, the outcome, and the outcome if the rule had been enforced."""


class Example(Struct, frozen=True):
    time: datetime
    user: str
    kind: str
    name: str
    message: str

    def __post_init__(self) -> None:
        _require_moment(self.time)


class Row(Struct, rename="camel"):
    rule: str
    writer: str
    outcome: str
    if_enforced: str
    days: dict[date, int] = {}
    """By the day in UTC."""
    examples: list[Example] = []
    """The latest first."""

    @property
    def key(self) -> Key:
        return (self.rule, self.writer, self.outcome, self.if_enforced)


class Counts(Struct):
    started: datetime
    rows: list[Row] = []
    batches: dict[str, int] = {}
    """The number of each replica's last batch, so that one whose answer was lost is not added twice."""

    def __post_init__(self) -> None:
        _require_moment(self.started)


def _require_moment(time: datetime) -> None:
    if time.tzinfo is None:
        raise ValueError("a time without a zone")
    try:
        time.astimezone(UTC)
    except OverflowError as error:
        raise ValueError("a time outside the calendar") from error


class Tally:
    """Counts that are not stored yet."""

    def __init__(self) -> None:
        self.rows: dict[Key, Row] = {}

    def count(self, write: Write) -> None:
        """A rule that fires on several labels of one write counts once."""
        time = datetime.fromtimestamp(write.at, UTC)
        firsts = {
            (str(each.finding.rule), str(write.verdict.writer), each.outcome, each.finding.enforced): each
            for each in reversed(write.verdict.rulings)
        }
        for key, ruling in firsts.items():
            user, name, message = (
                shorten(printable(text[: limit + 1]), limit)
                for text, limit in ((write.user, 160), (write.subject, 320), (ruling.finding.message, 400))
            )
            self.add(Row(*key, {time.date(): 1}, [Example(time, user, write.kind, name, message)]))

    def add(self, new: Row) -> None:
        row = self.rows.get(new.key) or self.rows.setdefault(new.key, Row(*new.key))
        for day, count in new.days.items():
            row.days[day] = row.days.get(day, 0) + count
        examples = sorted([*new.examples, *row.examples], key=lambda each: each.time, reverse=True)
        row.examples = examples[:_MOST_EXAMPLES]


def rows_since(rows: list[Row], first_day: date) -> list[Row]:
    recent = (
        Row(
            *row.key,
            {day: count for day, count in sorted(row.days.items()) if day >= first_day},
            [each for each in row.examples if each.time.astimezone(UTC).date() >= first_day],
        )
        for row in rows
    )
    return [row for row in recent if row.days]


def with_batch(counts: Counts, replica: str, number: int, batch: Tally, now: datetime) -> Counts:
    """The counts with this batch in them exactly once, and without the days that are too old."""
    if counts.batches.get(replica, 0) >= number:
        return counts
    total = Tally()
    for row in (*counts.rows, *batch.rows.values()):
        total.add(row)
    batches = dict(counts.batches)
    if batch.rows:
        batches.pop(replica, None)
        batches = dict([*batches.items(), (replica, number)][-_MOST_REPLICAS:])
    rows = rows_since([row for _, row in sorted(total.rows.items())], (now - KEPT).date())
    return Counts(counts.started, rows, batches)


def encode(counts: Counts) -> dict[str, str]:
    """A ConfigMap's data. The rows come from closed sets and always fit, so only examples give way."""
    for most in range(_MOST_EXAMPLES, -1, -1):
        rows = [msgspec.structs.replace(row, examples=row.examples[:most]) for row in counts.rows]
        text = msgspec.json.encode(msgspec.structs.replace(counts, rows=rows))
        if len(text) <= _MOST_BYTES:
            break
    return {_VERSION_KEY: str(_VERSION), _COUNTS_KEY: text.decode()}


def decode(data: Mapping[str, str]) -> Counts | None:
    """None if nothing has been stored yet."""
    if _VERSION_KEY not in data and _COUNTS_KEY not in data:
        return None
    text = data.get(_COUNTS_KEY, "").removeprefix("\ufeff")
    return read_stored(text, Counts, _VERSION, data.get(_VERSION_KEY, ""))
