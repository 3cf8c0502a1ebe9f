"""Plans which pauses to lift from a node, and lifts them under its version lock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from gpulabels.deploy import UNPAUSE_MANAGER
from gpulabels.managers import Pause
from gpuwarden.fleet.clock import Clock
from gpuwarden.fleet.fleet import Fleet, NodeView
from gpuwarden.fleet.lift_proofs import Scene, proof_of
from gpuwarden.fleet.pauses import Hold, holds_on, lifted, stuck_pauses
from gpuwarden.fleet.quarantine import has_our_cordon
from gpuwarden.objects.node import Node, node_path
from gpuwarden.sources.reader import FleetReader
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
        is_cordoned = self.node.is_cordoned and not has_our_cordon(self.node)
        return is_cordoned and any(hold.pause is Pause.DRIVER for hold in self.lifting)


def plans_for(fleet: Fleet, force: bool) -> list[UnpausePlan]:
    """One for each node that has a pause."""
    return [UnpausePlan(view.node, view.holds, force, _unproven(view)) for view in fleet.views if view.holds]


def _unproven(view: NodeView) -> dict[Pause, str]:
    if view.known_pods is None:
        return {hold.pause: "the node's pods are not known" for hold in view.holds}
    scene, doubts = Scene(view.node, view.pods, view.policy), {}
    for hold in view.holds:
        if not (proof := proof_of(hold.pause, scene)).keys:
            doubts[hold.pause] = proof.words
        elif len(proof.keys) < len(hold.keys):
            doubts[hold.pause] = "only sandbox-validator has to start for the manager to repeat its change"
    return doubts


def lift(client: Client, agreed: UnpausePlan, reader: FleetReader) -> None:
    """It reads the pods anew: an owner may have come back since the plan was made.

    The node is read before its pods, so the lock on its version covers the verdict on the owners too.
    """
    overtaken = OvertakenError(
        "the pauses or their owners have changed, so nothing was written; run it again"
    )

    def patch_for(current: Json) -> Json:
        node = Node.of(current)
        pods, why_unknown = reader.pods_on([node.name], singly=True)
        its_pods = None if pods is None else pods[node.name]
        holds = holds_on(node.labels, its_pods, why_unknown, stuck_pauses(node, Clock(datetime.now(UTC))))
        if (changes := UnpausePlan(node, holds, agreed.force).changes) != agreed.changes:
            raise overtaken
        return {"metadata": {"labels": {key: after for key, (_, after) in changes.items()}}}

    if (
        update_locked(
            client, node_path(agreed.node.name), patch_for, params={"fieldManager": UNPAUSE_MANAGER}
        )
        is None
    ):
        raise overtaken
