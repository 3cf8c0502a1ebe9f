"""The watches. Each runs in a thread of its own, and queues what it learns for the one that plans."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue

from gpuconfig.settings.config import Config
from gpulabels.resources import DRA_DRIVER
from gpuwarden.controller.cache import Cache
from gpuwarden.controller.recording.changes import Changes, failure_in
from gpuwarden.controller.steps import Now
from gpuwarden.objects.kinds import AGENTS, CONFIG_MAPS, DAEMON_SETS, NODES, PODS, POLICIES, SLICES, Resource
from gpuwarden.objects.lean_kinds import LEAN_DECODERS
from gpuwarden.objects.pod import AGENT_SELECTOR
from gpuwarden.objects.records import record_of
from kubeio.client import Client
from kubeio.errors import ApiError, KubeError
from kubeio.objects import Json
from kubeio.tasks import end_process, supervise
from kubeio.watch import Changed, Deleted, Event, Interrupted, Listed, list_and_watch

WATCHED = (NODES, PODS, DAEMON_SETS, CONFIG_MAPS, POLICIES, SLICES, AGENTS)
# A cluster may lack these, and may gain them later.
_OPTIONAL = (POLICIES, SLICES)
_LOOK_AGAIN_AFTER = 30.0
_SELECTORS = {
    SLICES: {"fieldSelector": f"spec.driver={DRA_DRIVER}"},
    AGENTS: {"labelSelector": AGENT_SELECTOR},
}


class Watches:
    def __init__(self, client: Client, config: Config, own_namespace: str) -> None:
        self._client, self._config = client, config
        self._namespaces = dict.fromkeys((PODS, DAEMON_SETS, CONFIG_MAPS), config.operator_namespace)
        self._namespaces[AGENTS] = own_namespace
        self._news: SimpleQueue[tuple[Resource, object, Event]] = SimpleQueue()
        self._current: dict[Resource, object] = {}
        self._whole: set[object] = set()
        self._refused: set[Resource] = set()

    @property
    def needed(self) -> list[Resource]:
        """What the cache must know, as of the last `feed`."""
        return [resource for resource in WATCHED if resource not in self._refused]

    @property
    def are_whole(self) -> bool:
        """As of now, where the cache may be a moment behind. Any thread may ask."""
        return all(self._current.get(resource) in self._whole for resource in WATCHED)

    def look_anew(self, cache: Cache) -> None:
        """For a new leader. Its nodes must be listed after the last leader's last write."""
        cache.forget(NODES)
        for resource in [NODES] if self._current else WATCHED:
            self._current[resource] = ticket = object()
            supervise(resource.plural, partial(self._follow, resource, ticket), partial(self._end, ticket))

    def feed(self, cache: Cache, changes: Changes, clock: Callable[[], Now]) -> None:
        """Hands over what has come so far."""
        for _ in range(self._news.qsize()):
            resource, ticket, event = self._news.get()
            if ticket is not self._current[resource]:
                continue
            (self._refused.add if _is_done_without(resource, event) else self._refused.discard)(resource)
            changes.note(resource, event)
            match event:
                case Listed(items):
                    cache.replace(resource, {item["name"]: item["record"] for item in items}, clock())
                case Changed(item):
                    cache.put(resource, item["name"], item["record"], clock())
                case Deleted(item):
                    cache.put(resource, item["name"], None, clock())
                case Interrupted():
                    cache.forget(resource)

    def _follow(self, resource: Resource, ticket: object) -> None:
        for event in self._events(resource):
            if ticket is not self._current[resource]:
                self._whole.discard(ticket)
                return
            is_settled = isinstance(event, Listed) or _is_done_without(resource, event)
            if isinstance(event, Interrupted) and not is_settled:
                self._whole.discard(ticket)
            self._news.put((resource, ticket, event))
            if is_settled:
                self._whole.add(ticket)

    def _events(self, resource: Resource) -> Iterator[Event]:
        keep = partial(_kept, resource, self._config)
        paths = [resource.path(version, self._namespaces.get(resource)) for version in resource.versions]
        while True:
            served = (each for each in paths if resource not in _OPTIONAL or self._may_be_served(each))
            if (path := next(served, None)) is None:
                yield Listed([])
                time.sleep(_LOOK_AGAIN_AFTER)
                continue
            selectors, lean = _SELECTORS.get(resource), LEAN_DECODERS.get(resource)
            for event in list_and_watch(self._client, path, selectors, keep=keep, lean=lean):
                yield event
                if resource in _OPTIONAL and _status(event) == 404:
                    break

    def _may_be_served(self, path: str) -> bool:
        try:
            return self._client.find(f"{path}?limit=1") is not None
        except KubeError:
            return True

    def _end(self, ticket: object) -> None:
        if ticket in self._current.values():
            end_process()


def _status(event: Event) -> int | None:
    return (
        event.error.status if isinstance(event, Interrupted) and isinstance(event.error, ApiError) else None
    )


def _is_done_without(resource: Resource, event: Event) -> bool:
    """The right to ConfigMaps goes when the operator's namespace does, and closing a node needs none."""
    return resource is CONFIG_MAPS and _status(event) == 403


def _kept(resource: Resource, config: Config, item: Json) -> Json:
    kept = {"name": item["metadata"]["name"], "record": (record := record_of(resource, item, config))}
    return kept | {"failure": failure_in(item, record)} if resource is NODES else kept
