"""Turns what the API server sent into objects and errors."""

import json
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from kubeio.errors import ApiError
from kubeio.objects import Json, dig

# msgspec decodes faster, but the processes on every node read too little to repay its import.
_WORTH_MSGSPEC = 256 * 2**10


def json_object(data: bytes | bytearray) -> Json | None:
    try:
        if len(data) < _WORTH_MSGSPEC:
            parsed = json.loads(data)
        else:
            import msgspec

            parsed = msgspec.json.decode(data)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def failure(code: int, status: Json, message: str, retry_after: str | None = None) -> ApiError:
    """`status` is the answer's Status object, and `retry_after` its header of that name."""
    return ApiError(
        code,
        str(status.get("reason", "")),
        message,
        retry_after=_seconds(retry_after or str(dig(status, "details", "retryAfterSeconds"))),
        resume=str(dig(status, "metadata", "continue") or ""),
    )


def _seconds(text: str) -> float | None:
    """The API server sends seconds. A proxy in front of it may send a date."""
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(text)
        return max(0.0, mktime_tz(date) - time.time() if date else float(int(text)))
    return None
