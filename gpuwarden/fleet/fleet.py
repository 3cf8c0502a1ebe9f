"""The fleet: its nodes, and what follows from the objects around them. No I/O.

It is built from records, which `record_of` cuts from objects, whether a file, a list or a watch gave those.
It is one moment's view, and works each fact out once.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, TypeVar

from gpuconfig.catalog import Catalog
from gpuconfig.cluster_policy import SECTION_OF, ClusterPolicy, runs, workload_of
from gpuconfig.mig_layouts import Entries, variants_for
from gpuconfig.settings.config import Config
from gpulabels.keys import MIG_CONFIG, deploy_key
from gpulabels.managers import Pause, announced_changes
from gpulabels.mig import Model
from gpulabels.operands import OPERANDS_OF, WAITERS_OF, is_on
from gpuwarden.fleet.clock import Clock
from gpuwarden.fleet.cures import Cures
from gpuwarden.fleet.gpu_counts import Supply, supply_of
from gpuwarden.fleet.operand_chain import NEEDS, Chain, trace
from gpuwarden.fleet.pauses import Hold, holds_on, stuck_pauses
from gpuwarden.objects import kinds
from gpuwarden.objects.kinds import Resource
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import OperandPod, Workload
from gpuwarden.objects.records import DaemonSet, Driver, Slice
from gpuwarden.objects.selectors import has_labels
from gpuwarden.sources.find_operator import OperatorPlace
from gpuwarden.sources.injection_facts import InjectionFacts
from kubeio.objects import dig
from webhook.policy.flaws import Flaw
from webhook.policy.judge import flaws_of

T = TypeVar("T", OperandPod, Workload, Slice)

_OPERAND_OF = {Pause.MIG: "mig-manager", Pause.VGPU: "vgpu-device-manager", Pause.CC: "cc-manager"}
# Whether these have a DaemonSet depends on the operator's release, so only a pod on another node shows it.
_RUN_BY_SOME_RELEASES = ("kata-manager", "kata-sandbox-device-plugin")
# The label by which NVIDIA's guide has the DRA driver's own chart select its nodes.
_DRA_OF_ITS_OWN_CHART = "nvidia.com/dra-kubelet-plugin"


class Fleet:
    is_whole = True
    """False if only some of the nodes were asked for."""
    selector = ""

    def __init__(
        self,
        records: Mapping[Resource, Sequence[Any]],
        config: Config | None = None,
        now: datetime | None = None,
    ) -> None:
        """`records` holds all of each kind that it has, and of a namespaced kind those of the operator."""
        self._records = records
        self._now = now
        self.config = config or Config()
        self.nodes: list[Node] = [node for node in records.get(kinds.NODES, ()) if node.is_gpu_node]
        self.held_before_discovery: list[Node] = [
            node for node in records.get(kinds.NODES, ()) if node.has_startup_taint and not node.is_gpu_node
        ]
        """They have the start-up taint, which may be what keeps Node Feature Discovery from finding GPUs."""
        self.pools = 0
        """How many templates were checked."""
        self.unchecked: dict[str, None] = {}
        """What could not be checked and why, as an ordered set."""

    def could_not_check(self, what: str, why: object) -> None:
        self.unchecked[f"{what}: {why}"] = None

    def records(self, resource: Resource) -> Sequence[Any] | None:
        """None if they are not known."""
        return self._records.get(resource)

    def pods_on(self, names: set[str]) -> tuple[dict[str, list[OperandPod]] | None, str]:
        """The operator's pods on each of these nodes, or None and the reason."""
        if (pods := self.records(kinds.PODS)) is None:
            return None, self.operator.problem or "the operator's pods are not known"
        return by_node(pods, names), ""

    def pods_in(self, namespace: str) -> Sequence[OperandPod]:
        return (self.records(kinds.PODS) or ()) if namespace == self.operator.namespace else ()

    def workloads_on(self, names: set[str]) -> dict[str, list[Workload]] | None:
        """The pods of every namespace on these nodes, or None if they are not known."""
        return None

    @cached_property
    def clock(self) -> Clock:
        return Clock(self._now or datetime.now(UTC))

    @cached_property
    def operator(self) -> OperatorPlace:
        return OperatorPlace(self.config.operator_namespace)

    @cached_property
    def cures(self) -> Cures:
        return Cures(self.config.operator_namespace)

    @cached_property
    def catalog(self) -> Catalog:
        policies, maps = self.records(kinds.POLICIES), self.records(kinds.CONFIG_MAPS)
        doubt = "ClusterPolicy could not be read" if policies is None else ""
        return Catalog(ClusterPolicy.active(policies or ()), dict(maps or ()).get, doubt, maps is not None)

    @cached_property
    def injection_facts(self) -> InjectionFacts:
        return InjectionFacts(self.config)

    @cached_property
    def has_agents(self) -> bool:
        return any(node.conditions for node in self.nodes)

    @cached_property
    def opens_new_nodes(self) -> bool | None:
        """Whether a controller removes start-up taints. None if that is not known."""
        return None

    @cached_property
    def operand_pods(self) -> tuple[dict[str, list[OperandPod]] | None, str]:
        return self.pods_on({node.name for node in self.nodes})

    @cached_property
    def flaws(self) -> dict[str, list[Flaw]]:
        """What the policy's rules find in each node's labels."""
        return {node.name: flaws_of(node.labels, node.name, self.catalog) for node in self.nodes}

    @cached_property
    def holds(self) -> dict[str, list[Hold]]:
        """By node, for those that have a pause."""
        paused = [node for node in self.nodes if any("paused" in value for value in node.labels.values())]
        return {node.name: self.holds_of(node) for node in paused}

    def holds_of(self, node: Node) -> list[Hold]:
        pods, why_unknown = self.operand_pods
        its_pods = None if pods is None else pods[node.name]
        return holds_on(node.labels, its_pods, why_unknown, stuck_pauses(node, self.clock))

    def managers_at_work(self, node: Node) -> list[Pause]:
        """Without those that have abandoned their pause, or were switched off in mid-change."""
        holding = [hold.pause for hold in self.holds.get(node.name, ()) if not hold.is_abandoned]
        announced = [each for each in announced_changes(node.labels) if is_on(node.labels, _OPERAND_OF[each])]
        return list(dict.fromkeys([*holding, *announced]))

    @cached_property
    def chains(self) -> dict[str, Chain]:
        """By node. A node that is not Ready has none, because the status of its pods is out of date."""
        if not self.nodes or (pods := self.operand_pods[0]) is None:
            return {}
        seen = {pod.operand for each in pods.values() for pod in each}
        return {
            node.name: trace(
                node,
                pods[node.name],
                self._must_run(node, pods[node.name], seen),
                bool(self.managers_at_work(node)),
                self.clock,
            )
            for node in self.nodes
            if node.is_ready
        }

    def _must_run(self, node: Node, pods: Sequence[OperandPod], seen: Collection[str | None]) -> list[str]:
        """Of the operands that are on and have no pod, those that a DaemonSet should have given one."""
        policy, present = self.catalog.policy, {pod.operand for pod in pods if not pod.is_mps_daemon}
        wanted = OPERANDS_OF[workload_of(node.labels, policy)] if policy else NEEDS
        return [
            operand
            for operand in wanted
            if operand not in present
            and node.labels.get(deploy_key(operand)) == "true"
            and runs(operand, node.labels, policy)
            and (operand in seen or (policy is not None and _always_runs(operand)))
            and self._is_meant_for(operand, node)
        ]

    def _is_meant_for(self, operand: str, node: Node) -> bool:
        """A driver's DaemonSet that does not select the node is a fault, such as a kernel without a build."""
        if operand == "driver":
            # A node that serves without an NVIDIADriver has a driver on its host.
            return not (self.lacks_driver_object(node) and self.supplies[node.name].resources)
        own = [each for each in self.daemon_sets if each.operand == operand]
        return not own or any(has_labels(each.selector, node.all_labels) for each in own)

    @property
    def daemon_sets(self) -> Sequence[DaemonSet]:
        return self.records(kinds.DAEMON_SETS) or ()

    def drivers_of(self, node: Node) -> list[Driver]:
        drivers: Sequence[Driver] = self.records(kinds.DRIVERS) or ()
        return [
            each for each in drivers if not each.is_fallback and has_labels(each.selector, node.all_labels)
        ]

    def lacks_driver_object(self, node: Node) -> bool:
        """NVIDIADrivers install the cluster's drivers, and none of them selects this node."""
        policy = self.catalog.policy
        if policy is None or dig(policy.spec, "driver", "useNvidiaDriverCRD") is not True:
            return False
        drivers: Sequence[Driver] | None = self.records(kinds.DRIVERS)
        return drivers is not None and not any(has_labels(each.selector, node.all_labels) for each in drivers)

    def layouts_of(self, node: Node) -> list[Entries]:
        """The variants of the MIG layout that the node's label names and its GPUs can take."""
        if not (name := node.labels.get(MIG_CONFIG)):
            return []
        entries = self.catalog.names(MIG_CONFIG, node.name).entries.get(name)
        return variants_for(Model.of(node.labels), entries) if entries else []

    @cached_property
    def supplies(self) -> dict[str, Supply]:
        # Under DRA a node has no resource of its own.
        bare = {node.name for node in self.nodes if not any((node.allocatable or {}).values())}
        slices = self.records(kinds.SLICES) if bare else ()
        slices_of = by_node(slices or (), bare)
        supplies = {}
        for node in self.nodes:
            layout = tuple(entry for variant in self.layouts_of(node) for entry in variant)
            supplies[node.name] = supply = supply_of(node, slices_of.get(node.name, ()), layout)
            if slices is None and node.name in bare and _uses_dra(node):
                self.could_not_check("the GPUs of nodes that use DRA", "their ResourceSlices are not known")
                supplies[node.name] = replace(supply, resources=None)
            elif slices is not None and supply.resources is None and _uses_dra(node):
                supplies[node.name] = replace(supply, resources={})
        return supplies


def _uses_dra(node: Node) -> bool:
    return is_on(node.labels, "dra-driver") or node.labels.get(_DRA_OF_ITS_OWN_CHART) == "true"


def _always_runs(operand: str) -> bool:
    return (operand in SECTION_OF or operand in WAITERS_OF) and operand not in _RUN_BY_SOME_RELEASES


def by_node(records: Iterable[T], names: Iterable[str]) -> dict[str, list[T]]:
    groups: dict[str, list[T]] = {name: [] for name in names}
    for record in records:
        if record.node in groups:
            groups[record.node].append(record)
    return groups
