"""The records that the watches have brought, and the sightings made of them. No I/O, and one thread."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from gpuconfig.cluster_policy import ClusterPolicy
from gpuconfig.settings.config import Config
from gpulabels.controller import OWN_TAINTS, RECORD_ANNOTATION, STARTUP_TAINT
from gpulabels.deploy import is_in_fragile_change
from gpulabels.managers import Pause
from gpuwarden.controller.observed import ObservedNode, grounds, sight
from gpuwarden.controller.plan import Situation
from gpuwarden.controller.steps import Act, ActKind, Now
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.lift_proofs import Scene
from gpuwarden.fleet.quarantine import effects_of
from gpuwarden.objects.controller_record import record_on, why_unreadable
from gpuwarden.objects.kinds import NODES, PODS, POLICIES, SLICES, Resource
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import OperandPod
from gpuwarden.objects.records import DaemonSet

# The agent's own DaemonSet, apart from those of the operator's namespace.
AGENTS = Resource("DaemonSet of the agent", "daemonsets", "apps")
_MINUTE = 60


class Cache:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._records: dict[Resource, dict[str, Any]] = {}
        self._pods_on: dict[str, dict[str, OperandPod]] = {}
        self._own_writes: dict[str, str] = {}
        self._unanswered: dict[str, str] = {}
        self._lifted_at: list[float] = []
        self._with_ledger: set[str] = set()
        self._gpu_nodes: set[str] = set()
        self._troubled: set[str] = set()
        self.sightings: dict[str, ObservedNode] = {}
        self.policy: ClusterPolicy | None = None
        self.changes = 0
        """Grows with every change."""

    def knows(self, resources: Iterable[Resource]) -> bool:
        return all(resource in self._records for resource in resources)

    def forget(self, resource: Resource) -> None:
        """Its watch has a gap, in which anything may have happened."""
        self._records.pop(resource, None)
        if resource is NODES:
            self.sightings, self._own_writes = {}, {}
            self._with_ledger, self._gpu_nodes, self._troubled = set(), set(), set()
        elif resource is PODS:
            self._pods_on = {}

    def replace(self, resource: Resource, records: Mapping[str, Any], now: Now) -> None:
        if not records and self._records.get(resource) == {}:
            return
        self.forget(resource)
        self._look_again(self.sightings, now)
        self._records[resource] = {}
        for name, record in records.items():
            self.put(resource, name, record, now)
        if resource is POLICIES and not records:
            self.policy = None

    def put(self, resource: Resource, name: str, record: Any, now: Now) -> None:
        """A record of None removes the object."""
        if (records := self._records.get(resource)) is None:
            return
        if resource is NODES and name in self._own_writes:
            # Until the watch brings our own write, what it brings is older than what we hold.
            if record is not None and record.version != self._own_writes[name]:
                return
            del self._own_writes[name]
        self.changes += 1
        old = records.pop(name, None)
        if record is not None and (resource is not NODES or record.is_gpu_node or _has_our_mark(record)):
            records[name] = record
        if resource is NODES:
            self._index_node(name, records.get(name), now)
        elif resource is PODS:
            self._index_pod(name, old, record, now)
        elif resource is POLICIES:
            self.policy = ClusterPolicy.active(records.values())

    def note_write(self, act: Act, stored: Node | None, now: Now) -> None:
        """`stored` is None for a write that got no answer."""
        if act.action is ActKind.LIFT and stored is None:
            self._lifted_at.append(now.steady)
        if act.action is ActKind.CLOSE:
            # Also for one that was answered: a list that is on its way may be older than the write.
            self._unanswered[act.node.name] = act.node.version
        if stored and stored.version != act.node.version and NODES in self._records:
            self._own_writes.pop(stored.name, None)
            self.put(NODES, stored.name, stored, now)
            self._own_writes[stored.name] = stored.version

    def _index_node(self, name: str, node: Node | None, now: Now) -> None:
        (self._gpu_nodes.add if node and node.is_gpu_node else self._gpu_nodes.discard)(name)
        has_ledger = node and RECORD_ANNOTATION in node.annotations
        (self._with_ledger.add if has_ledger else self._with_ledger.discard)(name)
        (self._troubled.add if node and _is_troubled(node) else self._troubled.discard)(name)
        # A change's 30 minutes count from its start, and not from a failure that comes later.
        if node and (name in self._troubled or is_in_fragile_change(node.labels)):
            self.sightings[name] = sight(self.sightings.get(name), node, self._pods(name), self.policy, now)
        else:
            self.sightings.pop(name, None)

    def _index_pod(self, name: str, old: OperandPod | None, new: OperandPod | None, now: Now) -> None:
        if old:
            del self._pods_on[old.node][name]
            if not self._pods_on[old.node]:
                del self._pods_on[old.node]
        if new:
            self._pods_on.setdefault(new.node, {})[name] = new
        self._look_again({pod.node for pod in (old, new) if pod} & self.sightings.keys(), now)

    def _pods(self, node: str) -> list[OperandPod] | None:
        return list(self._pods_on.get(node, {}).values()) if PODS in self._records else None

    def _look_again(self, names: Iterable[str], now: Now) -> None:
        for name in list(names):
            seen = self.sightings[name]
            self.sightings[name] = sight(seen, seen.node, self._pods(name), self.policy, now)

    def still_proves(self, node: Node, pause: Pause, pods: Sequence[OperandPod]) -> bool:
        """Whether these pods, read afresh, are what the proof has rested on."""
        seen = self.sightings[node.name]
        scene = Scene(node, pods, self.policy, seen.has_seen_cc_end)
        return grounds(pause, scene) == seen.pauses[pause].unchanged.fact

    def snapshot(self) -> dict[Resource, Sequence[Any]]:
        """Records are frozen, so another thread may read this."""
        return {resource: list(records.values()) for resource, records in self._records.items()}

    def situation(self, now: Now) -> Situation:
        """Its cost follows the number of nodes in trouble, and not the size of the fleet."""
        names, nodes = sorted(self._troubled), self._records[NODES]
        self._look_again(names, now)
        sightings = [self.sightings[name] for name in names]
        records = {
            resource: list(each.values())
            for resource, each in self._records.items()
            if resource not in (NODES, PODS, SLICES)
        }
        records[NODES] = [nodes[name] for name in names]
        records[PODS] = [pod for name in names for pod in self._pods(name) or ()]
        new = [node for node in records[NODES] if effects_of(node, STARTUP_TAINT)]
        records[SLICES] = list(self._records.get(SLICES, {}).values()) if new else []
        # A locked write cannot land on any later version.
        self._unanswered = {
            name: version
            for name, version in self._unanswered.items()
            if name in nodes and nodes[name].version == version
        }
        return Situation(
            Fleet(records, self._config, now.wall),
            sightings,
            len(self._gpu_nodes),
            self._recent_lifts(now) if any(seen.pauses for seen in sightings) else 0,
            set(self._unanswered),
            {node.name for node in new if any(_gets_pod(node, each) for each in records.get(AGENTS, ()))},
        )

    def _recent_lifts(self, now: Now) -> int:
        self._lifted_at = [each for each in self._lifted_at if now.steady - each < _MINUTE]
        # Stored times are cut to the second. One far ahead is a wrong clock's, and must not stop all lifts.
        span = timedelta(seconds=_MINUTE + 1)
        lifts = (lift for name in self._with_ledger for lift in record_on(self._records[NODES][name]).lifts)
        return len(self._lifted_at) + sum(abs(now.wall - lift.at) < span for lift in lifts)


def _has_our_mark(node: Node) -> bool:
    return RECORD_ANNOTATION in node.annotations or any(taint.key in OWN_TAINTS for taint in node.taints)


def _is_troubled(node: Node) -> bool:
    return (
        node.has_failed
        or any(taint.key in OWN_TAINTS for taint in node.taints)
        or any("paused" in value for value in node.labels.values())
        or record_on(node).closed is not None
        or bool(why_unreadable(node))
    )


def _gets_pod(node: Node, agents: DaemonSet) -> bool:
    held_by = (taint for taint in node.taints if taint.key == STARTUP_TAINT and taint.effect == "NoSchedule")
    return agents.selects(node) and all(taint.is_tolerated_by(agents.tolerations) for taint in held_by)
