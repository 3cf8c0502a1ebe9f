"""One JSON object a line on stderr: `log.info("what happened", extra={"node": name})`.

Everything outside printable ASCII is escaped, so no value can forge a line or drive a terminal.
"""

import json
import logging
from collections.abc import Sequence
from datetime import UTC, datetime

_RECORD_FIELDS = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **{key: value for key, value in vars(record).items() if key not in _RECORD_FIELDS},
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def configure_logging() -> None:
    # Our lines name no source file, thread or process, so none need be looked up.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)


def printable(text: str) -> str:
    """Text from outside, with its control characters spelled out, for a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def shorten(text: str, limit: int = 80) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def shown(value: str | None) -> str:
    """A label value in a message. A mutating webhook sees values before the API server validates them."""
    return "absent" if value is None else f'"{shorten(value)}"'


def named(things: Sequence[object], most: int = 5) -> str:
    hidden = len(things) - most
    return ", ".join(map(str, things[:most])) + (f" and {hidden:,} more" if hidden > 0 else "")
