"""Plans which pauses to lift from a node, and lifts them under its version lock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpulabels.deploy import UNPAUSE_MANAGER
from gpulabels.managers import Pause
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.lift_proofs import Scene, proof_of
from gpuwarden.fleet.pauses import Hold, holds_on, lifted, stuck_pauses
from gpuwarden.objects.kinds import NODES
from gpuwarden.objects.node import Node
from kubeio.client import Client
from kubeio.errors import KubeError
from kubeio.objects import Json
from kubeio.updates import update_locked


class OvertakenError(KubeError):
    """What was agreed to is no longer what would be written."""


@dataclass(frozen=True)
class UnpausePlan:
    node: Node
    holds: Sequence[Hold]
    force: bool
    unproven: Mapping[Pause, str] = field(default_factory=dict)
    """Why the controller would not lift these by itself."""

    @property
    def lifting(self) -> list[Hold]:
        return [hold for hold in self.holds if self.force or hold.is_abandoned]

    @property
    def changes(self) -> dict[str, tuple[str, str]]:
        """Each label that changes, before and after."""
        labels = self.node.labels
        return {key: (labels[key], value) for key, value in lifted(labels, self.lifting).items()}

    @property
    def leaves_cordon(self) -> bool:
        """A driver manager that is removed in mid-change leaves its cordon, which looks like an admin's."""
        return self.node.is_cordoned and any(hold.pause is Pause.DRIVER for hold in self.lifting)


def plans_for(fleet: Fleet, force: bool) -> list[UnpausePlan]:
    """One for each node that has a pause."""
    return [
        UnpausePlan(node, holds, force, _unproven(node, holds, fleet))
        for node in fleet.nodes
        if (holds := fleet.holds.get(node.name))
    ]


def _unproven(node: Node, holds: Sequence[Hold], fleet: Fleet) -> dict[Pause, str]:
    if (pods := fleet.operand_pods[0]) is None:
        return {hold.pause: "the node's pods are not known" for hold in holds}
    scene, doubts = Scene(node, pods[node.name], fleet.catalog.policy), {}
    for hold in holds:
        if not (proof := proof_of(hold.pause, scene)).keys:
            doubts[hold.pause] = proof.words
        elif len(proof.keys) < len(hold.keys):
            doubts[hold.pause] = "only sandbox-validator has to start for the manager to repeat its change"
    return doubts


def lift(client: Client, agreed: UnpausePlan, fleet: Fleet) -> None:
    """`fleet` must read pods anew when asked: an owner may have come back since the plan was made.

    The node is read before its pods, so the lock on its version covers the verdict on the owners too.
    """
    overtaken = OvertakenError(
        "the pauses or their owners have changed, so nothing was written; run it again"
    )

    def patch_for(current: Json) -> Json:
        node = Node.of(current)
        pods, why_unknown = fleet.pods_on({node.name})
        its_pods = None if pods is None else pods[node.name]
        holds = holds_on(node.labels, its_pods, why_unknown, stuck_pauses(node, fleet.clock))
        if (changes := UnpausePlan(node, holds, agreed.force).changes) != agreed.changes:
            raise overtaken
        return {"metadata": {"labels": {key: after for key, (_, after) in changes.items()}}}

    path = f"{NODES.path('v1')}/{agreed.node.name}"
    if update_locked(client, path, patch_for, params={"fieldManager": UNPAUSE_MANAGER}) is None:
        raise overtaken
