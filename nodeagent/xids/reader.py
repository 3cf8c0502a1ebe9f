"""Follows `/dev/kmsg`, or a plain file of the same records."""

import os
import select
import stat
import time
from pathlib import Path

from nodeagent.xids.records import Record, parse

# More than the kernel's longest record. A longer line in a file is skipped.
_CHUNK = 16 * 1024
_MOST_READS = 32
_POLL_SECONDS = 0.25


class KernelLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: int | None = None
        self._pending = b""
        self._would_block = False
        # Whether the end has been reached since the log was opened.
        self.caught_up = False
        self.overruns = 0
        self.problem = ""

    def read(self) -> tuple[list[Record], bool]:
        """Some records, and whether more are waiting. After a `problem`, the next call tries anew."""
        records: list[Record] = []
        try:
            if self._file is None:
                self._file = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            for _ in range(_MOST_READS):
                if (chunk := self._next_chunk(self._file)) is None:
                    self.caught_up, self.problem = True, ""
                    return records, False
                *lines, rest = (self._pending + chunk).split(b"\n")
                self._pending = rest if len(rest) < _CHUNK else b" "  # No record begins with a space.
                records += filter(None, map(parse, lines))
        except OSError as error:
            self.close()
            self.problem = f"cannot read {self._path} ({error.strerror}), so Xids go unseen"
            return records, False
        self.problem = ""
        return records, True

    def unfinished(self) -> list[Record]:
        """A file's last line, if it lacks its newline. Only a reader that will not come back may trust it."""
        return list(filter(None, [parse(self._pending)]))

    def wait(self) -> None:
        """Until there may be more to read."""
        if self._file is None:
            time.sleep(4 * _POLL_SECONDS)
        elif self._would_block:
            time.sleep(_POLL_SECONDS / 25)  # So that a storm is read in batches.
            select.select([self._file], [], [])
        else:
            time.sleep(_POLL_SECONDS)
            if self._has_started_anew(self._file):
                self.close()
                self.caught_up = True  # All that the new file holds is news.

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file, self._pending, self.caught_up = None, b"", False

    def _next_chunk(self, file: int) -> bytes | None:
        self._would_block = False
        try:
            return os.read(file, _CHUNK) or None
        except BlockingIOError:
            self._would_block = True
            return None
        except BrokenPipeError:  # The kernel overwrote unread records. The next read goes on after them.
            self.overruns += 1
            return b""

    def _has_started_anew(self, file: int) -> bool:
        try:
            named = self._path.stat()
        except OSError:
            return False
        if not stat.S_ISREG(named.st_mode):
            return False
        return not os.path.samestat(named, os.fstat(file)) or named.st_size < os.lseek(file, 0, os.SEEK_CUR)
