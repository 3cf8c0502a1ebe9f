"""The time of a check, and the grace that whatever has just started is given."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

# A driver's container may compile for ten minutes.
GRACE = timedelta(minutes=15)
# For a manager to answer a label, or a DaemonSet to create its pod.
ANSWER_TIME = timedelta(minutes=2)
# A change that has lasted this long draws a warning, even if nothing shows what holds it up.
PATIENCE = timedelta(hours=1)


@dataclass(frozen=True)
class Clock:
    now: datetime

    def is_recent(self, *moments: datetime | None, within: timedelta = GRACE) -> bool:
        """A node or pod without a timestamp gets no grace."""
        for each in moments:  # noqa: SIM110 (A generator is slower, and every pod comes here.)
            if each and self.now - each < within:
                return True
        return False


def in_utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
