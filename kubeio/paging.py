"""Walks a list in pages of bounded size.

The server limits a page by its count of objects alone, and 250 ConfigMaps can hold 250 MiB.
"""

from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial
from typing import TypeVar

from kubeio.errors import ApiError
from kubeio.objects import Json, dig
from kubeio.tasks import begun

_AIMED_BYTES = 4 * 2**20
_MOST_BYTES = 16 * 2**20
_MOST_EXPIRIES_IN_A_ROW = 3

Response = TypeVar("Response")
Paging = Mapping[str, str | int]


def walk(
    ask: Callable[[Paging], Response],
    read: Callable[[Response, float], tuple[Json, int] | None],
    limit: int,
    *,
    snapshot: bool,
    asks_ahead: bool,
) -> Iterator[Json]:
    """`read` takes a limit of bytes, and gives the page and its size, or None past that limit.

    With `asks_ahead`, the server prepares the next page while the caller works on this one.
    """
    count, token, expiries = limit, "", 0
    asked: Callable[[], Response] | None = None
    while True:
        response, asked = asked or partial(ask, _paging(count, token)), None
        try:
            fetched = read(response(), _MOST_BYTES if count > 1 else float("inf"))
        except ApiError as error:
            expiries += 1
            if snapshot or error.status != 410 or not error.resume or expiries > _MOST_EXPIRIES_IN_A_ROW:
                raise
            token = error.resume  # It goes on after the same key, in the present state.
            continue
        if fetched is None:
            count = max(1, count // 16)
            continue
        (page, size), is_first = fetched, not token
        token, expiries = dig(page, "metadata", "continue"), 0
        if isinstance(items := page.get("items"), Sized) and len(items):
            count = min(limit, max(1, len(items) * _AIMED_BYTES // size))
        del items
        # Not after the first page, which is all that some callers read.
        if token and asks_ahead and not is_first:
            asked = begun(partial(ask, _paging(count, token)))
        yield page
        if not token:
            return
        del fetched, page  # Or two pages would be in memory at once.


def _paging(count: int, token: str) -> Paging:
    return {"limit": count, "continue": token} if token else {"limit": count}
