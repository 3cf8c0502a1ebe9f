"""Reads a fleet from a source: first the nodes, then only what the checks will need for those nodes."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cached_property

from gpuconfig.catalog import Catalog
from gpuconfig.cluster_policy import DEFAULT_MAPS, ClusterPolicy
from gpuconfig.settings.config import Config
from gpuconfig.settings.controller import Mode
from gpulabels.agent import HEALTHY_LABEL
from gpulabels.controller import STARTUP_TAINT
from gpulabels.keys import ALLOCATION_MODE
from gpulabels.resources import DRA_DRIVER
from gpuwarden.fleet.budgets import Budgets
from gpuwarden.fleet.clock import Clock
from gpuwarden.fleet.cluster import Cluster, OperatorPlace, by_node
from gpuwarden.fleet.cures import Cures
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.quarantine import seems_closed_by
from gpuwarden.objects import kinds
from gpuwarden.objects.kinds import CONFIG_MAPS, DAEMON_SETS, NODES, PODS, Source
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import AGENT_SELECTOR, OperandPod, Workload
from gpuwarden.objects.pool_template import Template
from gpuwarden.objects.records import DaemonSet, HeldClaim, Slice
from gpuwarden.objects.selectors import parse_selector
from gpuwarden.sources.find_controller import installed_controllers
from gpuwarden.sources.find_installation import Installation
from gpuwarden.sources.find_operator import find_operator
from gpuwarden.sources.injection_facts import read_injection_facts
from gpuwarden.sources.lists import Lists
from kubeio.errors import ApiError
from kubeio.objects import Json, dig, listed, moment

# Past this, one list of everything is cheaper than a request for each node.
MOST_NODES_ASKED_SINGLY = 25
# A kubelet writes its node's status at least every five minutes, give or take.
_BETWEEN_HEARTBEATS = timedelta(minutes=8)


class NoSuchNodeError(LookupError):
    pass


class FleetReader:
    def __init__(
        self,
        source: Source,
        config: Config,
        given_namespace: str | None = None,
        flags: Sequence[str] = (),
        own_namespace: str | None = None,
    ) -> None:
        """`flags` point a cure at the same cluster."""
        self.source, self.lists, self._config, self._flags = source, Lists(source, config), config, flags
        self.installation = Installation(source, own_namespace)
        configured = config.operator_namespace if "operator_namespace" in config.model_fields_set else None
        self._given_namespace = given_namespace or configured

    def fleet(self, selector: str = "", *, for_audit: bool = True) -> Fleet:
        """Without `for_audit` it holds only what pauses are judged by."""
        nodes = map(Node.of, self.lists.items(NODES, labels=selector))
        kept = [node for node in nodes if node.is_gpu_node or node.has_startup_taint]
        gpu_nodes = [node for node in kept if node.is_gpu_node]
        held = [node for node in kept if not node.is_gpu_node]
        is_whole = not selector and self.source.holds_all(NODES)
        fleet = Fleet(self._cluster(gpu_nodes, singly=False), gpu_nodes, held, is_whole, selector)
        if for_audit:
            facts = read_injection_facts(self.lists, self.installation, self._config, self.operator.namespace)
            fleet = self._with_evidence(replace(fleet, templates=self.templates(selector), injections=facts))
        return self._looked_again(fleet)

    def node(self, name: str, *, for_audit: bool = True) -> Fleet:
        if not name.strip(".") or (found := self.source.named(NODES, name)) is None:
            raise NoSuchNodeError(f'there is no node "{name}"')
        nodes = [Node.of(found)]
        fleet = Fleet(self._cluster(nodes, singly=self.source.is_live), nodes, is_whole=False)
        return self._looked_again(self._with_evidence(fleet) if for_audit else fleet)

    def completed(self, watched: Fleet, settled: Collection[str] = ()) -> Fleet:
        """Adds what the controller does not watch. It never lists every pod of the cluster.

        `settled` are nodes on DRA that are known to have no pod of the device plugin's left.
        """
        fleet = self._with_jobs(
            replace(watched, templates=self.templates()), MOST_NODES_ASKED_SINGLY, settled
        )
        return replace(fleet, unread=list(self.lists.unread))

    @cached_property
    def operator(self) -> OperatorPlace:
        return find_operator(self.source, self._given_namespace, self._config.writer_table)

    def daemon_sets(self) -> list[DaemonSet] | None:
        if (namespace := self.operator.namespace) is None and self.source.is_live:
            return None
        found = self.lists.records(DAEMON_SETS, "the operator's DaemonSets", namespace)
        return found if self.source.is_live else found or None

    def templates(self, selector: str = "") -> list[Template]:
        selected = parse_selector(selector)
        return [
            replace(template, label_sets=label_sets)
            for resource, what in kinds.TEMPLATES.items()
            for template in self.lists.records(resource, what) or ()
            if (label_sets := tuple(filter(selected, template.label_sets)))
        ]

    def pods_on(
        self, names: Sequence[str], *, singly: bool
    ) -> tuple[dict[str, list[OperandPod]] | None, str]:
        """The operator's pods on each of these nodes, or None and the reason. `singly` reads them anew."""
        if (namespace := self.operator.namespace) is None:
            return None, self.operator.problem
        # A pod that cannot be scheduled has no node yet.
        fields = [f"spec.nodeName={name}" for name in (*names, "")] if singly else []
        pods = self.lists.records(PODS, "the operator's pods", namespace, *fields)
        if self.source.is_live and pods is None:
            return None, "the operator's pods could not be read"
        # A file with other people's pods says nothing of the operator's.
        if not self.source.is_live and not pods:
            return None, "the input does not hold the operator's pods"
        return by_node(pods or (), names), ""

    def _cluster(self, nodes: Sequence[Node], singly: bool) -> Cluster:
        namespace = self.operator.namespace or self._given_namespace
        cures = Cures(namespace or self._config.operator_namespace, self._flags, self._given_namespace)
        catalog = self._catalog(namespace, nodes[0].name if singly else "")
        pods = self.pods_on([node.name for node in nodes], singly=singly)
        return Cluster(self._config, self._clock(), self.operator, cures, catalog, *pods)

    def _clock(self) -> Clock:
        """A file is judged as of when it was saved, which the kubelets' heartbeats tell."""
        saved = () if self.source.is_live else self.source.items(NODES)
        conditions = (each for node in saved for each in listed(node, "status", "conditions"))
        # The last heartbeat of a node that has fallen silent tells only when it died.
        alive = (
            each for each in conditions if dig(each, "type") == "Ready" and dig(each, "status") != "Unknown"
        )
        beats = sorted(filter(None, (moment(each, "lastHeartbeatTime") for each in alive)))
        if not beats:
            return Clock(datetime.now(UTC))
        # Any that is further ahead of the others comes from a clock that is wrong.
        latest = beats[(len(beats) - 1) // 2] + _BETWEEN_HEARTBEATS
        return Clock(max(beat for beat in beats if beat <= latest))

    def _catalog(self, namespace: str | None, only_node: str) -> Catalog:
        policies = self.lists.records(kinds.POLICIES, "ClusterPolicy")
        policy, is_live = ClusterPolicy.active(policies or ()), self.source.is_live
        if is_live and namespace is None:
            return Catalog(policy, lambda _name: None, self.operator.problem, has_all_maps=False)
        # Each node may have a ConfigMap of its own, so for one node they are asked for by name.
        names = {
            f"{only_node}-mig-config",
            *DEFAULT_MAPS.values(),
            *(policy.config_maps.values() if policy else ()),
        }
        fields = [f"metadata.name={name}" for name in sorted(names)] if only_node else []
        maps = self.lists.records(CONFIG_MAPS, "the operator's ConfigMaps", namespace, *fields)
        unread = "the operator's ConfigMaps" if maps is None else "ClusterPolicy" if policies is None else ""
        doubt = f"{unread} could not be read" if unread and is_live else ""
        return Catalog(policy, dict(maps or ()).get, doubt, maps is not None)

    def _with_evidence(self, fleet: Fleet) -> Fleet:
        nodes, cluster = (*fleet.nodes, *fleet.held_before_discovery), fleet.cluster
        cluster = replace(
            cluster,
            daemon_sets=self.daemon_sets(),
            has_agents=self._has_agents(fleet),
            slices=self._slices(fleet),
        )
        taints = [taint for each in (nodes, fleet.templates) for holder in each for taint in holder.taints]
        if any(taint.key == STARTUP_TAINT for taint in taints) or any(map(seems_closed_by, nodes)):
            cluster = replace(cluster, enforced=self._enforced(), agents=self._agents())
        return self._with_jobs(replace(fleet, cluster=cluster))

    def _slices(self, fleet: Fleet) -> dict[str, list[Slice]] | None:
        names = [node.name for node in fleet.nodes]
        fields = f"spec.driver={DRA_DRIVER}" + (f",spec.nodeName={names[0]}" if len(names) == 1 else "")
        is_needed = any(view.needs_slices for view in fleet.views)
        with self.lists.if_allowed("the ResourceSlices") if is_needed else suppress(ApiError):
            if names and self.source.holds_all(kinds.SLICES):
                items = self.lists.items(kinds.SLICES, fields=fields * self.source.is_live)
                return by_node(filter(None, map(Slice.of, items)), names)
        return None

    def _with_jobs(self, fleet: Fleet, most_nodes: int | None = None, settled: Collection[str] = ()) -> Fleet:
        cluster, policy = fleet.cluster, fleet.cluster.policy
        if any(node.is_managed for node in fleet.nodes) and (policy is None or policy.uses_driver_objects):
            cluster = replace(cluster, drivers=self.lists.records(kinds.DRIVERS, "the NVIDIADrivers"))
        emptying = [view.name for view in fleet.views if view.is_slow_to_empty]
        failed = [
            node.name
            for node in fleet.nodes
            if node.has_failed or node.all_labels.get(HEALTHY_LABEL) == "false"
        ]
        moved = [view.name for view in fleet.views if view.has_moved_to_dra and view.name not in settled]
        names = list(dict.fromkeys([*emptying, *failed, *moved]))
        if most_nodes and len(names) > most_nodes:
            self.lists.give_up("the jobs on some nodes", f"{len(names)} nodes are too many to ask about")
        workloads = self._workloads_on(names[:most_nodes]) if names else {}
        workloads |= {name: [] for name in settled if name not in names}
        is_blocked = any(map(workloads.get, emptying))
        budgets = self.lists.records(kinds.BUDGETS, "the PodDisruptionBudgets") if is_blocked else ()
        cluster = replace(cluster, workloads=workloads, budgets=Budgets(budgets or ()))
        return replace(fleet, cluster=replace(cluster, claims=self._claims_beside_plugins(fleet)))

    def _claims_beside_plugins(self, fleet: Fleet) -> dict[str, list[HeldClaim]]:
        names = [view.name for view in fleet.views if not view.needs_slices]
        labels = (key for node in fleet.nodes for key in node.labels)
        # Most clusters have no DRA, and whoever audits one needs no right to its claims.
        has_dra = any(key == ALLOCATION_MODE or "dra-" in key for key in labels)
        with self.lists.if_allowed("the ResourceClaims") if has_dra else suppress(ApiError):
            claims = map(HeldClaim.of, self.lists.items(kinds.CLAIMS) if names else ())
            return {name: each for name, each in by_node(filter(None, claims), names).items() if each}
        return {}

    def _workloads_on(self, names: Sequence[str]) -> dict[str, list[Workload]]:
        selectors = [f"spec.nodeName={name}" for name in names] if self._asks_singly(names) else [""]
        with self.lists.if_allowed("the pods of other namespaces"):
            if self.source.holds_all(PODS):
                items = (item for fields in selectors for item in self.lists.items(PODS, fields=fields))
                return by_node(filter(None, map(Workload.of, items)), names)
        return {}

    def _asks_singly(self, names: Sequence[str]) -> bool:
        return self.source.is_live and len(names) <= MOST_NODES_ASKED_SINGLY

    def _agents(self) -> list[DaemonSet]:
        with suppress(ApiError):
            return list(map(DaemonSet.of, self.installation.items(DAEMON_SETS, AGENT_SELECTOR)))
        return []

    def _has_agents(self, fleet: Fleet) -> bool:
        if any(node.conditions for node in fleet.nodes) or self._agents():
            return True
        with suppress(ApiError):
            return not fleet.is_whole and bool(next(self.source.items(NODES, labels=HEALTHY_LABEL), None))
        return False

    def _enforced(self) -> set[str] | None:
        with self.lists.if_allowed(what := "whether a controller looks after our taints and cordons"):
            found = list(installed_controllers(self.installation))
            if not found and self.installation.is_hidden:
                self.lists.give_up(what, "you may not search for gpuwarden; pass its --namespace")
                return None
            if found or self.source.is_live:
                modes = (item for each in found if each.is_available for item in each.modes.items())
                return {feature for feature, mode in modes if mode == Mode.ENFORCE}
            self.lists.give_up(what, "the input does not hold the controller's Deployment")
        return None

    def _looked_again(self, fleet: Fleet) -> Fleet:
        """The nodes are read before their pods, and a manager may pause or resume between the two."""
        fleet = replace(fleet, unread=list(self.lists.unread))
        before = {
            view.name: view.labels
            for view in (fleet.views if self.source.is_live else ())
            if any(hold.is_abandoned for hold in view.holds)
            or any(not link.pod for link in view.chain.broken)
        }
        if self._asks_singly(list(before)) or not before:
            items: Iterator[Json] = filter(None, (self.source.named(NODES, name) for name in before))
        else:
            items = self.lists.items(NODES, labels=fleet.selector)
        again = {
            item["metadata"]["name"]: Node.of(item) for item in items if item["metadata"]["name"] in before
        }
        changed = {
            name: again.get(name)
            for name in before
            if name not in again or again[name].labels != before[name]
        }
        return replace(fleet, cluster=replace(fleet.cluster, reread=changed)) if changed else fleet
