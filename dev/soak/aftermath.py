"""What the controller still owes when the traffic ends, and the fleet once it has had time for that."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from dev.control_plane import NODES, ControlPlane
from dev.processes import wait_until
from dev.races.writers import CC_PAUSE, VGPU_PAUSE, Snapshot
from dev.soak.nodes import QUARANTINE, STARTUP, marks_on
from dev.soak.strandings import pauses_on
from kubeio.objects import Json

# The controller lifts at most ten pauses a minute.
_PATIENCE = 150


@dataclass(frozen=True)
class NodeState:
    labels: Snapshot
    marks: set[str]

    @classmethod
    def of(cls, node: Json) -> "NodeState":
        return cls(node["metadata"].get("labels", {}), marks_on(node))

    @property
    def is_spared_writes(self) -> bool:
        """The controller holds back for 30 minutes where a write could break a vGPU or CC change."""
        return bool(pauses_on(self.labels) & {VGPU_PAUSE, CC_PAUSE})


Duty = Callable[[NodeState], bool]
"""Whether it is done."""


def is_closed(node: NodeState) -> bool:
    return QUARANTINE in node.marks or node.is_spared_writes


def is_reopened(node: NodeState) -> bool:
    return QUARANTINE not in node.marks or node.is_spared_writes


def is_opened(node: NodeState) -> bool:
    return STARTUP not in node.marks


def is_unpaused(node: NodeState) -> bool:
    return not pauses_on(node.labels)


def settled_fleet(
    plane: ControlPlane, duties: list[tuple[str, Duty]], renew_heartbeat: Callable[[str], None]
) -> Mapping[str, NodeState]:
    """Every node. A duty that is never done breaks a promise of the report, and raises nothing here."""
    owed = list(duties)

    def listed() -> Mapping[str, NodeState]:
        return {node["metadata"]["name"]: NodeState.of(node) for node in plane.admin.items(NODES)}

    def settled() -> Mapping[str, NodeState] | None:
        owed[:] = [(n, duty) for n, duty in owed if not duty(NodeState.of(plane.admin.get(f"{NODES}/{n}")))]
        for node in (node for node, duty in owed if duty is is_reopened):
            renew_heartbeat(node)
        if owed:
            return None
        # A lift ends a node's wait for its vGPU change, and so can bring back a duty that seemed done.
        fleet = listed()
        owed[:] = [(node, duty) for node, duty in duties if not duty(fleet[node])]
        return None if owed else fleet

    with suppress(TimeoutError):
        return wait_until(settled, "the controller", _PATIENCE, interval=1)
    return listed()
