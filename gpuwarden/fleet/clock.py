"""The time of a check, and the grace that whatever has just started is given."""

from dataclasses import dataclass
from datetime import datetime, timedelta

# A driver's container may compile for ten minutes.
GRACE = timedelta(minutes=15)


@dataclass(frozen=True)
class Clock:
    now: datetime

    def is_recent(self, *moments: datetime | None) -> bool:
        """What has no timestamp is old."""
        return any(each and self.now - each < GRACE for each in moments)
