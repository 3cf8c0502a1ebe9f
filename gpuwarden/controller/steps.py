"""What a plan is made of: acts, which are written, and notes, which are only told."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime

from gpulabels.controller import COMPONENT
from gpuwarden.objects.node import Node, node_path
from gpuwarden.objects.pod import OperandPod
from kubeio.objects import Json


@dataclass(frozen=True)
class ActKind:
    label: str
    """Its name in metrics."""
    reason: str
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
    holds_with: Callable[[Sequence[OperandPod]], bool] | None = None
    """If it rests on the node's operands: whether it still stands with these, read just before the write."""
    if_over_budget: Note | None = None

    @property
    def target(self) -> Target:
        return self.elsewhere or Target(node_path(self.node.name), self.node.version)


Step = Act | Note


@dataclass(frozen=True)
class Now:
    wall: datetime
    """For what is stored, or compared with what others stored."""
    steady: float
    """Monotonic seconds, for how long something has been seen."""
