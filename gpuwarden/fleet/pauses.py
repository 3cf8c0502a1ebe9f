"""Whether the manager that laid a pause will still lift it. No I/O."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum

from gpulabels.agent import STUCK_CONDITION, STUCK_PAUSES_ANNOTATION
from gpulabels.deploy import DeployValue, paused_keys
from gpulabels.faults import STUCK_PAUSES_VERSION, StuckPauses
from gpulabels.keys import CC_MODE, CC_MODE_STATE, DEPLOY_PREFIX, Labels, deploy_key
from gpulabels.managers import MANAGERS, Pause
from gpuwarden.fleet.clock import Clock
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import OperandPod
from kubeio.stored import UnreadableError, read_stored


class Owner(StrEnum):
    GONE = "is gone"
    FINISHED = "has finished"
    DEADLOCKED = "cannot start again"
    STUCK = "is stuck"
    IN_DOUBT = "may have finished"
    WORKING = "may still be at work"
    UNKNOWN = "is in an unknown state"


@dataclass(frozen=True)
class Hold:
    pause: Pause
    keys: Sequence[str]
    owner: Owner
    evidence: str

    @property
    def is_abandoned(self) -> bool:
        return self.owner in (Owner.GONE, Owner.FINISHED, Owner.DEADLOCKED, Owner.STUCK)

    @property
    def operands(self) -> str:
        return ", ".join(key.removeprefix(DEPLOY_PREFIX) for key in self.keys)

    def __str__(self) -> str:
        owner = f"Its owner, the {self.pause.owner}, {self.owner}"
        return f"{self.pause} holds {self.operands}. {owner}: {self.evidence}"


def holds_on(
    labels: Labels, pods: Sequence[OperandPod] | None, why_unknown: str = "", stuck: Collection[Pause] = ()
) -> list[Hold]:
    """`pods` are the operator's on this node, read after the labels, or None if they are not known.

    `stuck` are the pauses that the node's agent has watched for too long.
    """
    holds = []
    for pause, keys in paused_keys(labels).items():
        owner, evidence = (Owner.UNKNOWN, why_unknown) if pods is None else _owner(pause, labels, pods)
        if owner is Owner.IN_DOUBT and pause in stuck:
            owner, evidence = Owner.STUCK, "the node's agent has seen this pause last far longer than a reset"
        holds.append(Hold(pause, keys, owner, evidence))
    return holds


def _owner(pause: Pause, labels: Labels, pods: Sequence[OperandPod]) -> tuple[Owner, str]:
    own = [pod for pod in pods if pod.pause is pause and not pod.has_ended]
    if not own:
        if pause is Pause.MIG and _stopped_for_driver(labels, pods):
            return Owner.WORKING, "it is stopped for a driver upgrade, and resumes when it starts again"
        return Owner.GONE, "it has no pod on the node"
    if pause is Pause.DRIVER:
        if all(pod.driver_manager_done for pod in own):
            return Owner.FINISHED, "its init container has completed"
        return Owner.WORKING, "its init container has not completed"
    if pause is Pause.CC:
        # It has no `pending`, so its state may be from the change before this one.
        if (mode := labels.get(CC_MODE)) and mode != labels.get(CC_MODE_STATE):
            return Owner.WORKING, f"its pod is there, and {CC_MODE_STATE} is not the desired mode"
        return Owner.IN_DOUBT, "its pod is there, and its labels look the same in mid-reset as after it"
    key = MANAGERS[pause].state_key
    if (state := labels.get(key)) in MANAGERS[pause].final_states:
        return Owner.FINISHED, f"{key} is {state}"
    validator = DeployValue.parse(labels.get(deploy_key("sandbox-validator"), ""))
    if pause in validator.pauses and all(pod.awaits_validator for pod in own):
        return Owner.DEADLOCKED, "its new pod waits for sandbox-validator, which this pause holds"
    return Owner.WORKING, f"its pod is there, and {key} is {state or 'unset'}"


def _stopped_for_driver(labels: Labels, pods: Sequence[OperandPod]) -> bool:
    value = DeployValue.parse(labels.get(deploy_key("mig-manager"), ""))
    return Pause.DRIVER in value.pauses and _owner(Pause.DRIVER, labels, pods)[0] is Owner.WORKING


def lifted(labels: Labels, holds: Sequence[Hold]) -> dict[str, str]:
    """The labels that change when these pauses go. Settings and other pauses stay."""
    changes: dict[str, str] = {}
    for hold in holds:
        for key in hold.keys:
            changes[key] = str(DeployValue.parse(changes.get(key, labels[key])).without_pause(hold.pause))
    return dict(sorted(changes.items()))


def stuck_pauses(node: Node, clock: Clock) -> list[Pause]:
    """By the word of the node's agent, unless that has fallen silent."""
    stuck = node.conditions.get(STUCK_CONDITION)
    if stuck is None or stuck.status != "True" or node.is_silent(stuck, clock.now):
        return []
    try:
        record = read_stored(
            node.annotations.get(STUCK_PAUSES_ANNOTATION, ""), StuckPauses, STUCK_PAUSES_VERSION
        )
    except UnreadableError:  # The condition can then only mean a pause that stands alone.
        held = list(paused_keys(node.labels))
        return held if len(held) == 1 else []
    return [pause for pause in Pause if pause in record.pauses]
