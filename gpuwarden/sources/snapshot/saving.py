"""Writes a snapshot's file, whole or not at all, and for its owner's eyes only."""

import errno
import os
from pathlib import Path
from tempfile import TemporaryFile, mkstemp

from gpuwarden.sources.files import MAX_FILE_BYTES
from gpuwarden.sources.snapshot.format import Snapshot, text_of


def check_writable(path: Path) -> None:
    """Raises `OSError`, so that nobody waits for a large cluster to be read in vain."""
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "Not a regular file")
    TemporaryFile(dir=path.resolve().parent).close()


def save(snapshot: Snapshot, path: Path) -> int:
    """Gives its size in bytes. Raises `OSError`."""
    path, size = path.resolve(), 0
    descriptor, unfinished = mkstemp(prefix=".gpuwarden-snapshot-", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            for piece in text_of(snapshot):
                if (size := size + file.write(piece.encode())) > MAX_FILE_BYTES:
                    raise OSError(errno.EFBIG, f"Larger than the {MAX_FILE_BYTES // 2**20} MiB that -f reads")
            file.flush()
            os.fsync(descriptor)
        Path(unfinished).replace(path)
    finally:
        Path(unfinished).unlink(missing_ok=True)
    return size
