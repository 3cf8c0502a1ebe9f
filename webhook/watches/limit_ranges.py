"""Follows the cluster's LimitRanges."""

from collections.abc import Mapping

from kubeio.watch import Changed, Deleted, Event, Listed, list_and_watch
from webhook.inject.bounds import Bounds
from webhook.watches.following import client_or_none, follow

LIMIT_RANGES = "/api/v1/limitranges"


class LimitRanges:
    """Knows of none until it is told. One thread writes, by replacing whole maps, and any may read."""

    def __init__(self) -> None:
        self._namespaces: dict[str, Mapping[str, Bounds]] = {}
        self._awaits_list = False

    def bounds(self, namespace: str) -> Bounds:
        if self._awaits_list:
            return Bounds(are_known=False)
        return Bounds.strictest(self._namespaces.get(namespace, {}).values())

    def apply(self, event: Event) -> None:
        match event:
            case Listed(items):
                listed = LimitRanges()
                for item in items:
                    listed.apply(Changed(item))
                self._namespaces = listed._namespaces
                self._awaits_list = False
            case Changed(item) | Deleted(item):
                namespace, name = item["metadata"].get("namespace", ""), item["metadata"].get("name", "")
                ranges = {**self._namespaces.get(namespace, {}), name: Bounds.of(item)}
                if isinstance(event, Deleted):
                    del ranges[name]
                if ranges:
                    self._namespaces[namespace] = ranges
                else:
                    self._namespaces.pop(namespace, None)

    def start(self) -> None:
        """Follows the cluster's. Call it after the fork."""
        if client := client_or_none("preflight is injected without regard to LimitRanges"):
            self._awaits_list = True
            follow("limit-ranges", list_and_watch(client, LIMIT_RANGES), self.apply)
