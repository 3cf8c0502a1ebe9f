"""The one way in which the agent's commands follow their node.

Nothing is reported until the node has been read, and a missing node is None, so neither can be taken
for a node without the label.
"""

import threading
from collections.abc import Iterator
from dataclasses import dataclass

from kubeio.client import Client
from kubeio.errors import KubeError
from kubeio.objects import Json
from kubeio.tasks import supervise
from kubeio.watch import Changed, Deleted, Interrupted, Listed, list_and_watch

NODES = "/api/v1/nodes"

# The seconds over which the nodes come back when their API server stops.
_SPREAD = 4.0


def follow_node(client: Client, name: str) -> Iterator[Json | None]:
    """Each state of the node, for ever. None says that it does not exist."""
    for state in _states(client, NODES, name):
        if not isinstance(state, KubeError):
            yield state


@dataclass(frozen=True)
class Sighting:
    """An object as last read. `problem` says why there is none, or why it may be out of date."""

    item: Json | None
    problem: str = ""
    missing: bool = False


class Follower:
    """Keeps `latest` current from a thread, and sets `changed` each time.

    The reader clears `changed`, reads `latest`, then waits. A state that comes before the wait is not lost,
    and a burst of them is seen as its last.
    """

    def __init__(
        self, client: Client, path: str, name: str, changed: threading.Event, *, metadata_only: bool = False
    ) -> None:
        self._what = f"the {path.rpartition('/')[2].removesuffix('s')} {name}"
        self.changed = changed
        self.latest = Sighting(None, f"{client.host} has not answered about {self._what}")
        states = _states(client, path, name, metadata_only=metadata_only)
        supervise(f"watch-{name}", lambda: self._follow(states))

    def _follow(self, states: Iterator[Json | KubeError | None]) -> None:
        for state in states:
            if isinstance(state, KubeError):
                self.latest = Sighting(self.latest.item, f"cannot follow {self._what}: {state}")
            elif state is None:
                self.latest = Sighting(None, f"{self._what} does not exist", missing=True)
            else:
                self.latest = Sighting(state)
            self.changed.set()


def _states(
    client: Client, path: str, name: str, *, metadata_only: bool = False
) -> Iterator[Json | KubeError | None]:
    selector = {"fieldSelector": f"metadata.name={name}"}
    for event in list_and_watch(client, path, selector, metadata_only=metadata_only, spread=_SPREAD):
        match event:
            case Listed(items):
                yield items[0] if items else None
            case Changed(item):
                yield item
            case Deleted():
                yield None
            case Interrupted(error):
                yield error
