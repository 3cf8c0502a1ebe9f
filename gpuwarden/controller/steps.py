"""What a plan is made of: acts, which are written, and notes, which are only told."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime

from gpulabels.controller import COMPONENT
from gpuwarden.objects.node import Node, node_path
from gpuwarden.objects.occupant import Occupant
from gpuwarden.objects.pod import OperandPod
from kubeio.objects import Json, mapping


@dataclass(frozen=True)
class ActKind:
    label: str
    """Its name in metrics."""
    reason: str
    """Of its Event. An act without one is told nowhere."""
    would: str
    """The reason of its Event under `report`."""
    urgency: int
    """Of two acts on one object, the lower is written first."""
    is_warning: bool = False
    waits_for_fragile_change: bool = True


@dataclass(frozen=True)
class Wait:
    """Why a node waits: its name in metrics, and the reason of the Event that says so, if one does."""

    label: str
    reason: str = ""


@dataclass(frozen=True)
class Note:
    wait: Wait
    node: Node
    message: str = ""
    topic: str = ""
    """Tells apart several notes of one kind on one node."""


@dataclass(frozen=True)
class Target:
    path: str
    version: str
    """As it was judged. The write is locked to it."""


@dataclass(frozen=True)
class Act:
    kind: ActKind
    node: Node
    """What it is about, and where its Event goes."""
    patch: Json
    what: str
    """The act, as in "close the node"."""
    why: str
    topic: str = ""
    elsewhere: Target | None = None
    """The object to patch, if that is not the node."""
    field_manager: str = COMPONENT
    is_apply: bool = False
    """A server-side apply, which also takes a share in fields that have these values already."""
    holds_with: Callable[[Sequence[OperandPod]], bool] | None = None
    """If it rests on the node's operands: whether it still stands with these, read just before the write."""
    if_over_budget: Note | None = None
    is_delete: bool = False
    """The object `elsewhere` is deleted, and not patched."""
    is_status: bool = False
    """A strategic merge patch of the node's status."""
    holds_among: Callable[[Sequence[Occupant]], bool] | None = None
    """If it rests on all the node's pods: whether it still stands with these, read just before the write."""
    evictions: Sequence[Occupant] = ()
    """Sent once the patch is stored, which shows that the node was still as it was judged."""

    @property
    def target(self) -> Target:
        return self.elsewhere or Target(node_path(self.node.name), self.node.version)

    def shows_in(self, node: Node) -> bool:
        """Whether this later state of its node is what the patch asked for."""
        held = {
            **node.all_labels,
            **node.annotations,
            "taints": list(node.stored_taints) or None,
            "unschedulable": node.is_cordoned or None,
        }
        parts = (("metadata", "labels"), ("metadata", "annotations"), ("spec",))
        return all(
            held.get(key) == value for part in parts for key, value in mapping(self.patch, *part).items()
        )


Step = Act | Note


@dataclass(frozen=True)
class Now:
    wall: datetime
    """For what is stored, or compared with what others stored."""
    steady: float
    """Monotonic seconds, for how long something has been seen."""
