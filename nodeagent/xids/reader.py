"""Follows `/dev/kmsg`, or a plain file of the same records."""

import os
import select
import stat
import time
from contextlib import suppress
from pathlib import Path

from nodeagent.xids.records import KernelRecord, parse

# More than the kernel's longest record. A longer line in a file is skipped.
_CHUNK = 16 * 1024
_MOST_READS = 32
_POLL_SECONDS = 0.25
_COMPARED_BYTES = 2048
_FLAGS = os.O_RDONLY | os.O_NONBLOCK


class KernelLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: int | None = None
        self._pending = self._last_bytes = b""
        self._would_block = False
        # Whether the end has been reached since the log was opened.
        self.caught_up = False
        self.overruns = 0
        self.problem = ""

    def read(self) -> tuple[list[KernelRecord], bool]:
        """Some records, and whether more are waiting. After a `problem`, the next call tries anew."""
        records: list[KernelRecord] = []
        try:
            if self._file is None:
                self._file = os.open(self._path, _FLAGS)
            for _ in range(_MOST_READS):
                if (chunk := self._next_chunk(self._file)) is None:
                    self.caught_up, self.problem = True, ""
                    return records, False
                self._last_bytes = (self._last_bytes + chunk)[-_COMPARED_BYTES:]
                *lines, rest = (self._pending + chunk).split(b"\n")
                self._pending = rest if len(rest) < _CHUNK else b" "  # No record begins with a space.
                records += filter(None, map(parse, lines))
        except OSError as error:
            self.close()
            self.problem = f"cannot read {self._path} ({error.strerror}), so Xids go unseen"
            return records, False
        self.problem = ""
        return records, True

    def wait(self) -> None:
        """Until there may be more to read."""
        if self._file is None:
            time.sleep(4 * _POLL_SECONDS)
        elif self._would_block:
            time.sleep(_POLL_SECONDS / 25)  # So that a storm is read in batches.
            select.select([self._file], [], [])
        else:
            time.sleep(_POLL_SECONDS)
            with suppress(OSError):  # In a rotation, the name leads nowhere for a moment.
                self._follow_name(self._file)

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file, self.caught_up = None, False
        self._pending = self._last_bytes = b""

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

    def _follow_name(self, file: int) -> None:
        """Moves on to the file that now has the name. All that it holds is news, unless it is a copy."""
        if not stat.S_ISREG((old := os.fstat(file)).st_mode):
            return
        offset = os.lseek(file, 0, os.SEEK_CUR)
        if old.st_size > offset and self._was_read_up_to(file, offset):
            return  # Its last records come first, even if it has been rotated away.
        self._file = named = os.open(self._path, _FLAGS)
        os.close(file)
        if self._was_read_up_to(named, offset):
            os.lseek(named, offset, os.SEEK_SET)
        else:
            self._pending = self._last_bytes = b""

    def _was_read_up_to(self, file: int, offset: int) -> bool:
        """By content, since a file that was emptied may have outgrown its old size already."""
        return os.pread(file, len(self._last_bytes), offset - len(self._last_bytes)) == self._last_bytes
