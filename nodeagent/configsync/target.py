"""The process that is told to reload."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

log = logging.getLogger(__name__)

_MPS_DAEMON = "mps-control-daemon"


@dataclass(frozen=True)
class SignalTarget:
    argv0: str
    signal: int

    def notify(self) -> None:
        """Signals the first match. One that is not running needs no signal: it reads the link at start."""
        if Path(self.argv0).name == _MPS_DAEMON:
            log.warning(
                "not signalling the MPS daemon, as that would end its jobs; "
                "restart its pod when the node is idle"
            )
            return
        for pid in self._pids():
            details = {"target": self.argv0, "pid": pid, "signal": self.signal}
            try:
                os.kill(pid, self.signal)
            except ProcessLookupError:
                continue
            except PermissionError:
                log.error("not allowed to signal the process; run as its user, or as root", extra=details)
            else:
                log.info("signalled the process", extra=details)
            return
        log.warning("found no process to signal", extra={"target": self.argv0})

    def _pids(self) -> Iterator[int]:
        wanted = os.fsencode(self.argv0)
        for pid in sorted(int(path.name) for path in Path("/proc").glob("[0-9]*")):
            with suppress(OSError):  # It has exited since the folder was listed.
                first = Path(f"/proc/{pid}/cmdline").read_bytes().partition(b"\0")[0]
                if first and first == wanted:
                    yield pid
