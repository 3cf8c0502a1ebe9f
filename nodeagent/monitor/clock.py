"""Time for measuring ages. Unlike the wall clock it never jumps, whatever NTP or a person does."""

import time
from pathlib import Path


def boot_id() -> str | None:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class SteadyClock:
    """Starts at the wall clock's time, and from then on follows the time since boot."""

    def __init__(self) -> None:
        self.boot_id = boot_id()
        self.booted_at = time.time() - _uptime()

    def now(self) -> float:
        return self.booted_at + _uptime()

    def skew(self) -> int:
        """The whole seconds by which the wall clock has been set forward since this clock started."""
        return round(time.time() - self.now())
