"""Walks a list in pages of bounded size.

The server limits a page by its count of objects alone, and 250 ConfigMaps can hold 250 MiB.
"""

from collections.abc import Callable, Iterator, Mapping

from kubeio.errors import ApiError
from kubeio.objects import Json, dig, listed

_AIMED_BYTES = 4 * 2**20
_MOST_BYTES = 16 * 2**20
_MOST_EXPIRIES_IN_A_ROW = 3

# Takes the paging parameters and a limit of bytes. Gives the page and its size, or None past that limit.
Fetch = Callable[[Mapping[str, str | int], float], tuple[Json, int] | None]


def walk(fetch: Fetch, limit: int, *, snapshot: bool) -> Iterator[Json]:
    count, token, expiries = limit, "", 0
    while True:
        query: dict[str, str | int] = {"limit": count, "continue": token} if token else {"limit": count}
        try:
            fetched = fetch(query, _MOST_BYTES if count > 1 else float("inf"))
        except ApiError as error:
            expiries += 1
            if snapshot or error.status != 410 or not error.resume or expiries > _MOST_EXPIRIES_IN_A_ROW:
                raise
            token = error.resume  # It goes on after the same key, in the present state.
            continue
        if fetched is None:
            count = max(1, count // 16)
            continue
        page, size = fetched
        token, expiries = dig(page, "metadata", "continue"), 0
        if received := len(listed(page, "items")):
            count = min(limit, max(1, received * _AIMED_BYTES // size))
        yield page
        if not token:
            return
        del fetched, page  # Or two pages would be in memory at once.
