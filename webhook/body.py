"""Reads a request's body within bounds of size, time and memory."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from gunicorn.http.errors import ParseException
from werkzeug.exceptions import BadRequest, RequestEntityTooLarge, RequestTimeout, TooManyRequests

from webhook.review import MAX_REVIEW_BYTES

T = TypeVar("T")

# The API server sends a body at once, and gives up on a Node webhook after 1 s.
_LONGEST_SILENCE = 0.75
_ORDINARY_BYTES = 256 * 2**10
# Larger bodies take turns, so that many at once cannot exhaust the replica's memory.
_large_body_turn = threading.Lock()


def with_body(environ: dict[str, Any], use: Callable[[bytes | bytearray], T]) -> T:
    """A large body keeps its turn until `use` is done with it."""
    declared = int(environ.get("CONTENT_LENGTH") or 0)
    _refuse_past_limit(declared)
    if len(start := _read_piece(environ)) < _ORDINARY_BYTES:
        return use(_whole(start, declared))
    # Only now, so that a client that announces a large body and then stalls holds up nobody.
    with _turn():
        body = bytearray(start)
        while piece := _read_piece(environ):
            body += piece
            _refuse_past_limit(len(body))
        return use(_whole(body, declared))


def _whole(body: bytes | bytearray, declared: int) -> bytes | bytearray:
    if len(body) < declared:
        raise BadRequest(f"the body was cut short at {len(body)} of {declared} bytes")
    return body


@contextmanager
def _turn() -> Iterator[None]:
    if not _large_body_turn.acquire(timeout=_LONGEST_SILENCE):
        raise TooManyRequests("another large review is being read; try again")
    try:
        yield
    finally:
        _large_body_turn.release()


def _read_piece(environ: dict[str, Any]) -> bytes:
    """A short piece is the last."""
    if connection := environ.get("gunicorn.socket"):
        connection.settimeout(_LONGEST_SILENCE)
    try:
        piece: bytes = environ["wsgi.input"].read(_ORDINARY_BYTES)
    except TimeoutError as error:
        raise RequestTimeout(f"the body was cut short: nothing came for {_LONGEST_SILENCE} s") from error
    except (OSError, ParseException) as error:
        raise BadRequest(f"the body was cut short or is badly framed: {type(error).__name__}") from error
    return piece


def _refuse_past_limit(size: int) -> None:
    if size > MAX_REVIEW_BYTES:
        raise RequestEntityTooLarge(f"the body is larger than the limit of {MAX_REVIEW_BYTES // 2**20} MiB")
