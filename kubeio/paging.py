"""Walks a list in pages of bounded size.

The server limits a page by its count of objects alone, and 250 ConfigMaps can hold 250 MiB.
"""

import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sized
from contextlib import closing
from functools import partial

from kubeio.errors import ApiError
from kubeio.objects import Json, dig
from kubeio.tasks import begun

_AIMED_BYTES = 4 * 2**20
_MOST_BYTES = 16 * 2**20
_MOST_EXPIRIES_IN_A_ROW = 3
# A list's own metadata comes before its items. A wrong guess only wastes a request.
_TOKEN, _TOKEN_IS_WITHIN = re.compile(rb'"continue":"([\w=-]+)"'), 2048

Paging = Mapping[str, str | int]
Body = Generator[bytes, None, None]


def walk(
    ask: Callable[[Paging], Body],
    decode: Callable[[bytearray], Json],
    limit: int,
    *,
    snapshot: bool,
    asks_ahead: bool,
) -> Iterator[Json]:
    """With `asks_ahead`, the server prepares each page while the one before is sent and worked on."""
    count, token, expiries = limit, "", 0
    ahead: dict[str, Callable[[], Body]] = {}
    while True:
        response, ahead = ahead.get(token) or partial(ask, _paging(count, token)), {}
        data, most_bytes = bytearray(), _MOST_BYTES if count > 1 else float("inf")
        try:
            body = response()
        except ApiError as error:
            expiries += 1
            if snapshot or error.status != 410 or not error.resume or expiries > _MOST_EXPIRIES_IN_A_ROW:
                raise
            token = error.resume  # It goes on after the same key, in the present state.
            continue
        with closing(body):
            for piece in body:
                # Not during the first page, which is all that some callers read, and tells the objects' size.
                may_ask = asks_ahead and token and not ahead and len(data) < _TOKEN_IS_WITHIN
                data += piece
                if may_ask and (found := _TOKEN.search(data[:_TOKEN_IS_WITHIN])):
                    ahead[found[1].decode()] = begun(partial(ask, _paging(count, found[1].decode())))
                if len(data) > most_bytes:
                    break
        if len(data) > most_bytes:
            count = max(1, count // 16)
            continue
        page, size = decode(data), len(data)
        token, expiries = dig(page, "metadata", "continue"), 0
        if received := _length(page.get("items")):
            count = min(limit, max(1, received * _AIMED_BYTES // size))
        del data
        yield page
        if not token:
            return
        del page  # Or two pages would be in memory at once.


def _paging(count: int, token: str) -> Paging:
    return {"limit": count, "continue": token} if token else {"limit": count}


def _length(items: object) -> int:
    return len(items) if isinstance(items, Sized) else 0
