"""Times as JSON and the commands of the history give them: in UTC, to the second."""

from datetime import UTC, datetime


def in_json(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def stamp(time: datetime | None) -> str | None:
    return in_json(time) if time else None


def in_words(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}"
