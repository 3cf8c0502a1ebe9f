"""What this leader has seen of one node, and since when. It lives in memory only. No I/O.

Labels carry no time, and a node's clock may be wrong, so every wait is counted from our own first sight.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpuconfig.cluster_policy import ClusterPolicy
from gpulabels.agent import HEALTHY_CONDITION, HEARTBEAT_SECONDS
from gpulabels.deploy import at_work, paused_keys
from gpulabels.keys import CC_MODE, CC_MODE_STATE, is_deploy_key
from gpulabels.managers import MANAGERS, Pause
from gpuwarden.controller.steps import Now
from gpuwarden.fleet.lift_proofs import Proof, Scene, proof_of
from gpuwarden.objects.controller_record import record_on
from gpuwarden.objects.node import SILENT_AFTER, Node
from gpuwarden.objects.pod import OperandPod

_OF_MANAGERS = {key for each in MANAGERS.values() for key in (each.config_key, each.state_key)}


@dataclass(frozen=True, slots=True)
class Spell:
    """A fact, and since when it has been the same."""

    fact: Hashable = None
    since: float = 0.0

    def then(self, fact: Hashable, now: Now) -> "Spell":
        return self if fact == self.fact else Spell(fact, now.steady)

    def age(self, now: Now) -> float:
        return now.steady - self.since


@dataclass(frozen=True, slots=True)
class SeenPause:
    since: float
    proof: Proof
    unchanged: Spell
    """The proof and all that it rests on."""


@dataclass(frozen=True, slots=True)
class ObservedNode:
    node: Node
    status: str = ""
    """Of `GPUHealthy`. Empty where no agent vouches for it now."""
    health: Spell = Spell()
    heartbeat: Spell = Spell()
    has_seen_heartbeat_change: bool = False
    fragile_change: Spell = Spell()
    """Its fact is None unless a vGPU or CC change is under way."""
    pauses: Mapping[Pause, SeenPause] = field(default_factory=dict)
    has_seen_cc_end: bool = False
    has_cc_mode_moved: bool = False
    """Under the present pause. The manager may then have another reset queued behind this one."""

    def is_vouched_for(self, now: Now) -> bool:
        """By an agent that lives. One that died just after it said "healthy" must not reopen its node."""
        is_alive = self.has_seen_heartbeat_change and self.heartbeat.age(now) < 1.5 * HEARTBEAT_SECONDS
        return self.status == "True" and (is_alive or self.heartbeat.fact is None)

    def has_failed_for(self, seconds: float, now: Now) -> bool:
        return self.status == "False" and self.health.age(now) >= seconds


def sight(
    before: ObservedNode | None,
    node: Node,
    pods: Sequence[OperandPod] | None,
    policy: ClusterPolicy | None,
    now: Now,
) -> ObservedNode:
    """Call it for every version of the node, and whenever its pods change. `pods` is None if not known."""
    health = node.conditions.get(HEALTHY_CONDITION)
    beat = health.heartbeat if health else None
    if before is None or before.node.uid != node.uid:
        before = ObservedNode(node, heartbeat=Spell(beat, now.steady))
    heartbeat = before.heartbeat.then(beat, now)
    is_silent = beat is not None and heartbeat.age(now) > SILENT_AFTER.total_seconds()
    is_void = is_silent or (beat is not None and beat == record_on(node).overruled and node.has_failed)
    status = (
        "" if health is None or is_void or (health.status == "True" and not node.is_ready) else health.status
    )
    fragile = tuple(
        (pause, node.labels.get(MANAGERS[pause].config_key))
        for pause in sorted(at_work(node.labels))
        if MANAGERS[pause].is_fragile
    )
    seen = ObservedNode(
        node,
        status,
        before.health.then((status, health.since if health else None), now),
        heartbeat,
        before.has_seen_heartbeat_change or beat != before.heartbeat.fact,
        before.fragile_change.then(fragile or None, now),
        {},
        *_cc_change(before, node),
    )
    scene = None if pods is None else Scene(node, pods, policy, seen.has_seen_cc_end)
    pauses = {each: _pause(before.pauses.get(each), each, scene, now) for each in paused_keys(node.labels)}
    return replace(seen, pauses=pauses)


def _cc_change(before: ObservedNode, node: Node) -> tuple[bool, bool]:
    if Pause.CC not in before.pauses or Pause.CC not in paused_keys(node.labels):
        return False, False
    old, new = before.node.labels, node.labels
    if before.has_cc_mode_moved or old.get(CC_MODE) != new.get(CC_MODE):
        return False, True
    if before.node.started != node.started:
        return False, False
    return before.has_seen_cc_end or old.get(CC_MODE_STATE) != new.get(CC_MODE_STATE), False


def _pause(before: SeenPause | None, pause: Pause, scene: Scene | None, now: Now) -> SeenPause:
    since, unchanged = (before.since, before.unchanged) if before else (now.steady, Spell())
    if scene is None:
        return SeenPause(since, Proof((), "the node's pods are not known"), Spell())
    return SeenPause(since, proof_of(pause, scene), unchanged.then(grounds(pause, scene), now))


def grounds(pause: Pause, scene: Scene) -> Hashable:
    """Equal for two looks between which nothing happened that bears on this pause."""
    labels = scene.node.labels
    return (
        proof_of(pause, scene),
        frozenset(each for each in labels.items() if is_deploy_key(each[0]) or each[0] in _OF_MANAGERS),
        frozenset((pod.name, pod.created) for pod in scene.pods if pod.pause and not pod.has_ended),
        scene.node.started,
    )
