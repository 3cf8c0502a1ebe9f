"""Follows the nodes that have a failure id, and no others."""

import logging

from gpulabels.agent import FAILURE_LABEL
from kubeio.objects import Json, dig
from kubeio.watch import Changed, Deleted, Event, Listed, list_and_watch
from webhook.inject.affinity import MOST_FAILURES
from webhook.watches.following import client_or_none, follow

log = logging.getLogger(__name__)

_NODES = "/api/v1/nodes"


class Failures:
    """One thread writes, and any may read.

    What is known stays in use while the watch is interrupted: an id that has gone matches no node.
    """

    def __init__(self) -> None:
        self._by_node: dict[str, str] = {}
        self._ids: tuple[str, ...] = ()

    def ids(self) -> tuple[str, ...]:
        """Sorted, so that every replica gives the pods of one job the same affinity."""
        return self._ids

    def apply(self, event: Event) -> None:
        match event:
            case Listed(items):
                self._by_node = {item["name"]: item["id"] for item in items}
            case Changed(item) if self._by_node.get(item["name"]) != item["id"]:
                self._by_node[item["name"]] = item["id"]
            case Deleted(item):
                self._by_node.pop(item["name"], None)
            case _:
                return
        ids = tuple(sorted(filter(None, set(self._by_node.values()))))
        if len(self._ids) <= MOST_FAILURES < len(ids):
            log.warning("too many nodes have failed for new pods to avoid all", extra={"most": MOST_FAILURES})
        self._ids = ids

    def start(self) -> None:
        """Call it after the fork."""
        if client := client_or_none("new pods will not avoid failed nodes"):
            selector = {"labelSelector": FAILURE_LABEL}
            events = list_and_watch(client, _NODES, selector, metadata_only=True, keep=_name_and_id)
            follow("failures", events, self.apply)


def _name_and_id(node: Json) -> Json:
    return {"name": dig(node, "metadata", "name"), "id": dig(node, "metadata", "labels", FAILURE_LABEL)}
