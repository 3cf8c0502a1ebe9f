"""List, then watch from that version, for ever.

The `kubernetes` package's own `Watch` neither lists again after a 410 nor ends a silent connection.
"""

import logging
import random
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from kubeio.answers import failure, json_object
from kubeio.client import JSON, METADATA, METADATA_LIST, Client, Decode, Params
from kubeio.errors import ApiError, CutOffError, KubeError, UnreachableError
from kubeio.logs import shorten
from kubeio.objects import Json

log = logging.getLogger(__name__)

# Each watch lasts from three quarters of this, which is five minutes, to all of it.
RENEW_AFTER = 400.0
# The server sends a bookmark each minute, but only once some object of the kind has changed.
_LONGEST_SILENCE = 80.0
# Shorter than any load balancer's idle timeout. A watch that is cut off sooner has met a real fault.
_STEADY_AFTER = 20.0

_IDENTITY = ("name", "namespace", "uid", "resourceVersion")
_FIRST_DELAY = 0.2
# Short enough to catch up within 10 s of the server's return, a slow first list included.
_LONGEST_DELAY = 4.0
# The API server asks for 32 s at most. More than this is a proxy's mistake.
_LONGEST_RETRY_AFTER = 60.0


@dataclass(frozen=True)
class Listed:
    """Everything that exists. It replaces whatever was known before."""

    items: list[Json]


@dataclass(frozen=True)
class Changed:
    item: Json


@dataclass(frozen=True)
class Deleted:
    item: Json


@dataclass(frozen=True)
class Interrupted:
    """What is known may be out of date until the next `Listed`."""

    error: KubeError


Event = Listed | Changed | Deleted | Interrupted
Keep = Callable[[Json], Json]


class _Sieve:
    """Applies `keep`, and treats an object on which it raises as one that does not exist."""

    def __init__(self, path: str, keep: Keep) -> None:
        self._path = path
        self._keep = keep
        self._odd: set[tuple[str, str]] = set()

    def kept(self, item: Json) -> Json | None:
        key = _key(item)
        try:
            kept = self._keep(item)
        except Exception as error:
            if key not in self._odd:
                self._odd.add(key)
                details = {"path": self._path, "object": "/".join(key).lstrip("/")}
                log.warning("ignoring an odd object", extra={**details, "cause": shorten(repr(error), 300)})
            return None
        self._odd.discard(key)
        return kept

    def event(self, kind: str, item: Json) -> Event | None:
        key = _key(item)
        was_reported = kind != "ADDED" and key not in self._odd
        identity = {name: value for name, value in item["metadata"].items() if name in _IDENTITY}
        kept = self.kept(item)
        if kind == "DELETED":
            self._odd.discard(key)
        if kept is not None:
            return Deleted(kept) if kind == "DELETED" else Changed(kept)
        if not was_reported:
            return None
        # The reader still holds an earlier state of it, which is no longer true.
        try:
            return Deleted(self._keep({"metadata": identity}))
        except Exception as error:
            raise KubeError(f"only a new list of {self._path} can drop the odd object {key[1]}") from error


def _key(item: Json) -> tuple[str, str]:
    return item["metadata"].get("namespace", ""), item["metadata"].get("name", "")


def list_and_watch(
    client: Client,
    path: str,
    params: Params | None = None,
    *,
    metadata_only: bool = False,
    renew_after: float = RENEW_AFTER,
    spread: float = 0.0,
    keep: Keep = lambda item: item,
    lean: Decode | None = None,
) -> Iterator[Event]:
    """Never ends and never raises: a failure is an `Interrupted`, then a backoff, then a new list.

    The server ends each watch within `renew_after` seconds. One that ends early is resumed within `spread`
    seconds, so that a process on every node does not fall on the remaining servers at one instant.
    `keep` cuts each object down as it arrives, so that a large list is never in memory whole.
    An object on which it raises is logged, and counts as absent until it changes for the better.
    """
    selectors = dict(params or {})
    delay = _FIRST_DELAY
    last_failure = ""
    while True:
        try:
            sieve = _Sieve(path, keep)
            version = yield from _list(client, path, selectors, metadata_only, sieve, lean)
            while True:
                seconds = max(1, round(renew_after * random.uniform(0.75, 1)))
                started = time.monotonic()
                version = yield from _watch(client, path, selectors, version, metadata_only, seconds, sieve)
                lasted = time.monotonic() - started
                if lasted < 0.5:
                    raise UnreachableError(f"{client.host} ended a watch as soon as it began")
                if lasted < seconds - 1:
                    time.sleep(random.uniform(0, spread))
                delay, last_failure = _FIRST_DELAY, ""
        except KubeError as error:
            if str(error) != last_failure:
                last_failure = str(error)
                log.warning("watch interrupted; will list again", extra={"path": path, "cause": last_failure})
            yield Interrupted(error)
            asked = error.retry_after if isinstance(error, ApiError) else None
            time.sleep(min(asked or 0, _LONGEST_RETRY_AFTER) + random.uniform(delay / 2, delay))
            delay = min(delay * 2, _LONGEST_DELAY)


def _list(
    client: Client, path: str, selectors: Params, metadata_only: bool, sieve: _Sieve, lean: Decode | None
) -> Generator[Event, None, str]:
    """Returns the version to watch from."""
    items: list[Json] = []
    accept = METADATA_LIST if metadata_only else JSON
    for page in client.pages(path, selectors, accept=accept, snapshot=True, lean=lean):
        try:
            version: str = page["metadata"]["resourceVersion"]
            items += (kept for item in page.pop("items") or () if (kept := sieve.kept(item)) is not None)
        except (KeyError, TypeError, AttributeError) as error:
            # Read as an empty list, it would say that everything has been deleted.
            raise UnreachableError(f"{client.host} sent a malformed list (GET {path})") from error
    yield Listed(items)
    return version


def _watch(
    client: Client,
    path: str,
    selectors: Params,
    version: str,
    metadata_only: bool,
    seconds: int,
    sieve: _Sieve,
) -> Generator[Event, None, str]:
    """One watch request. Returns the version to go on from."""
    query = {
        **selectors,
        "watch": "true",
        "allowWatchBookmarks": "true",
        "resourceVersion": version,
        "timeoutSeconds": seconds,
    }
    silence, started = min(seconds + 3, _LONGEST_SILENCE), time.monotonic()
    try:
        for line in client.lines(path, query, silence=silence, accept=METADATA if metadata_only else JSON):
            version, event = _read(line, client.host, path, sieve)
            if event:
                yield event
    except CutOffError:
        # A quiet cluster and a load balancer's idle timeout look like a dead server. The next request tells.
        if time.monotonic() - started < _STEADY_AFTER:
            raise
    return version


def _read(line: bytes, host: str, path: str, sieve: _Sieve) -> tuple[str, Event | None]:
    """The version that a line of a watch reaches, and its event."""
    try:
        sent = json_object(line) or {}
        kind, item = sent["type"], sent["object"]
        if kind == "ERROR":
            message = f"{item.get('message', 'failed')} ({item['code']} in the watch of {path})"
            raise failure(int(item["code"]), item, message)
        return item["metadata"]["resourceVersion"], None if kind == "BOOKMARK" else sieve.event(kind, item)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        # The line may have been a change, so skipping it could leave us behind for good.
        raise UnreachableError(f"{host} sent a malformed watch event (GET {path})") from error
