"""Reads a fleet from a source: first the nodes, then only what the checks will need for those nodes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cached_property

from gpuconfig.catalog import Catalog
from gpuconfig.cluster_policy import DEFAULT_MAPS, ClusterPolicy
from gpuconfig.settings.config import Config
from gpuconfig.settings.controller import Mode
from gpuconfig.settings.pools import DeclaredPool
from gpulabels.agent import HEALTHY_LABEL
from gpulabels.controller import STARTUP_TAINT
from gpulabels.resources import DRA_DRIVER
from gpuwarden.fleet.clock import Clock
from gpuwarden.fleet.cluster import Cluster, OperatorPlace, by_node
from gpuwarden.fleet.cures import Cures
from gpuwarden.fleet.fleet import Doubts, Fleet
from gpuwarden.fleet.quarantine import seems_closed_by
from gpuwarden.fleet.stack import Stack
from gpuwarden.objects import kinds
from gpuwarden.objects.kinds import CONFIG_MAPS, DAEMON_SETS, NODES, PODS, Source
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import AGENT_SELECTOR, OperandPod
from gpuwarden.objects.pool_template import Template
from gpuwarden.objects.records import DaemonSet
from gpuwarden.objects.selectors import parse_selector
from gpuwarden.objects.slices import Slice
from gpuwarden.repair.record import is_kept_for_repair
from gpuwarden.sources.card_facts import with_card_facts
from gpuwarden.sources.find_controller import installed_controllers
from gpuwarden.sources.find_installation import Installation
from gpuwarden.sources.find_operator import find_operator
from gpuwarden.sources.find_stack import StackFinder
from gpuwarden.sources.gather import gather
from gpuwarden.sources.injection_facts import read_injection_facts
from gpuwarden.sources.jobs import JobReader
from gpuwarden.sources.lists import Lists
from gpuwarden.sources.pod_sketches import sketch_pods
from gpuwarden.sources.snapshot.replay import SnapshotSource
from kubeio.errors import ApiError
from kubeio.objects import Json, dig, listed, moment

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
        *,
        reads_logs: bool = False,
    ) -> None:
        """`flags` point a cure at the same cluster."""
        if isinstance(source, SnapshotSource):
            given_namespace = given_namespace or source.snapshot.operator_namespace
            own_namespace = own_namespace or source.snapshot.own_namespace
            reads_logs = reads_logs and source.snapshot.logs is not None
        self.source, self.lists, self._config, self._flags = source, Lists(source, config), config, flags
        self._reads_logs, self._jobs = reads_logs, JobReader(self.lists)
        self.installation = Installation(source, own_namespace)
        configured = config.operator_namespace if "operator_namespace" in config.model_fields_set else None
        self._given_namespace = given_namespace or configured

    def fleet(
        self, selector: str = "", *, for_audit: bool = True, doubts: Callable[[Fleet], Doubts] | None = None
    ) -> Fleet:
        """Without `for_audit` it holds only what pauses are judged by.

        With `doubts`, a large cluster's pods are only sketched, except for those that it names.
        """
        nodes = map(Node.of, self.lists.items(NODES, labels=selector))
        plugins = Stack(daemon_sets=self._stack_finder.daemon_sets if for_audit else ())
        gpu_nodes, held, unexamined = [], [], set()
        for node in nodes:
            if node.should_have_gpus or plugins.chooses(node):
                gpu_nodes.append(node)
            elif node.has_startup_taint:
                held.append(node)
            elif node.is_ready and not any(key.startswith("feature.node.") for key in node.all_labels):
                unexamined.add(node.name)
        is_whole = not selector and self.source.holds_all(NODES)
        settle = sketch_pods(self.lists, self.operator.namespace, doubts) if doubts else None
        fleet = Fleet(
            self._cluster(gpu_nodes, singly=False), gpu_nodes, held, is_whole, selector, unexamined=unexamined
        )
        if for_audit:
            fleet = with_card_facts(fleet, self.lists, self.installation)
            facts = read_injection_facts(self.lists, self.installation, self._config, self.operator.namespace)
            fleet = replace(fleet, cluster=replace(fleet.cluster, pools=self._pools(facts.config)))
            return self._diagnosed(
                replace(fleet, templates=self.templates(selector), injections=facts), settle=settle
            )
        return self._looked_again(fleet)

    def node(self, name: str, *, for_audit: bool = True) -> Fleet:
        if not name.strip(".") or (found := self.source.named(NODES, name)) is None:
            raise NoSuchNodeError(f'there is no node "{name}"')
        nodes = [Node.of(found)]
        fleet = Fleet(self._cluster(nodes, singly=self.source.is_live), nodes, is_whole=False)
        if for_audit:
            fleet = with_card_facts(fleet, self.lists, self.installation, with_impacts=True)
        return (
            self._diagnosed(fleet, name if self.source.is_live else "")
            if for_audit
            else self._looked_again(fleet)
        )

    def completed(self, watched: Fleet, settled: Collection[str] = ()) -> Fleet:
        """Adds what the controller does not watch. It never lists every pod of the cluster.

        `settled` are nodes on DRA that are known to have no pod of the device plugin's left.
        """
        fleet = self._jobs.for_controller(
            self._with_drivers(replace(watched, templates=self.templates())), settled
        )
        return replace(fleet, unread=list(self.lists.unread))

    @cached_property
    def operator(self) -> OperatorPlace:
        return find_operator(self.source, self._given_namespace, self._config.writer_table)

    @cached_property
    def _stack_finder(self) -> StackFinder:
        return StackFinder(self.lists, self._config, self.operator.namespace)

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
        return Cluster(
            self._config, self._clock(), self.operator, cures, catalog, *pods, pools=self._config.pools
        )

    def _pools(self, of_webhook: Config | None) -> Sequence[DeclaredPool]:
        if "pools" in self._config.model_fields_set:
            return self._config.pools
        if of_webhook and of_webhook is not self._config:
            return of_webhook.pools
        with suppress(ApiError):
            return [pool for each in installed_controllers(self.installation) for pool in each.pools]
        return ()

    def _clock(self) -> Clock:
        """A file is judged as of when it was saved, which the kubelets' heartbeats tell."""
        if isinstance(self.source, SnapshotSource):
            return Clock(self.source.snapshot.taken_at)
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
        offers = dict(maps or ())
        return Catalog(policy, offers.get, doubt, maps is not None, offers)

    def _diagnosed(
        self, fleet: Fleet, only_node: str = "", settle: Callable[[Fleet], Fleet] | None = None
    ) -> Fleet:
        fleet = self._with_drivers(self._with_surroundings(fleet, only_node))
        fleet = self._with_gaps(self._jobs.added_to(fleet))
        fleet = self._looked_again(settle(fleet) if settle else fleet)
        if evidence := gather(fleet, self.lists, with_logs=self._reads_logs):
            return replace(
                fleet, cluster=replace(fleet.cluster, evidence=evidence), unread=list(self.lists.unread)
            )
        return fleet

    def _with_surroundings(self, fleet: Fleet, only_node: str) -> Fleet:
        nodes, cluster, namespace = (
            (*fleet.nodes, *fleet.held_before_discovery),
            fleet.cluster,
            self.operator.namespace,
        )
        if only_node or namespace is None:
            read = [pod for pods in (cluster.pods or {}).values() for pod in pods]
        else:
            read = self.lists.records(PODS, "the operator's pods", namespace) or []
        cluster = replace(
            cluster,
            daemon_sets=self.daemon_sets(),
            has_agents=self._has_agents(fleet),
            stack=self._stack_finder.stack(read, only_node),
        )
        slices = self._slices(replace(fleet, cluster=cluster))
        has_devices = any((slices or {}).values())
        rules = self.lists.records(kinds.TAINT_RULES, "the DeviceTaintRules") if has_devices else ()
        cluster = replace(cluster, slices=slices, taint_rules=rules or ())
        taints = [taint for each in (nodes, fleet.templates) for holder in each for taint in holder.taints]
        if any(taint.key == STARTUP_TAINT for taint in taints) or any(
            seems_closed_by(each) or is_kept_for_repair(each) for each in nodes
        ):
            enforced, meant = self._enforced()
            cluster = replace(cluster, enforced=enforced, meant_to_be_enforced=meant, agents=self._agents())
        return replace(fleet, cluster=cluster)

    def _slices(self, fleet: Fleet) -> dict[str, list[Slice]] | None:
        names = [node.name for node in fleet.nodes]
        fields = f"spec.driver={DRA_DRIVER}" + (f",spec.nodeName={names[0]}" if len(names) == 1 else "")
        is_needed = any(view.needs_slices for view in fleet.views)
        with self.lists.if_allowed("the ResourceSlices") if is_needed else suppress(ApiError):
            if names and self.source.holds_all(kinds.SLICES):
                items = self.lists.items(kinds.SLICES, fields=fields * self.source.is_live)
                return by_node(filter(None, map(Slice.of, items)), names)
        return None

    def _with_drivers(self, fleet: Fleet) -> Fleet:
        policy = fleet.cluster.policy
        if any(node.is_managed for node in fleet.nodes) and (policy is None or policy.uses_driver_objects):
            drivers = self.lists.records(kinds.DRIVERS, "the NVIDIADrivers")
            return replace(fleet, cluster=replace(fleet.cluster, drivers=drivers))
        return fleet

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

    def _enforced(self) -> tuple[set[str] | None, set[str]]:
        """The features that a running controller enforces, and those that any is set to."""
        with self.lists.if_allowed(what := "whether a controller looks after our taints and cordons"):
            found = list(installed_controllers(self.installation))
            if not found and self.installation.is_hidden:
                self.lists.give_up(what, "you may not search for gpuwarden; pass its --namespace")
                return None, set()
            if found or self.source.is_live:
                features = [
                    (feature, each.is_available)
                    for each in found
                    for feature, mode in each.modes.items()
                    if mode == Mode.ENFORCE
                ]
                return {name for name, runs in features if runs}, {name for name, _ in features}
            self.lists.give_up(what, "the input does not hold the controller's Deployment")
        return None, set()

    def _with_gaps(self, fleet: Fleet) -> Fleet:
        """A copy works out every node anew, so none is made without need."""
        unread = list(self.lists.unread)
        return fleet if list(fleet.unread) == unread else replace(fleet, unread=unread)

    def _looked_again(self, fleet: Fleet) -> Fleet:
        """The nodes are read before their pods, and a manager may pause or resume between the two."""
        fleet = self._with_gaps(fleet)
        before = {
            view.name: view.labels
            for view in (fleet.views if self.source.is_live else ())
            if any(hold.is_abandoned for hold in view.holds)
            or any(not link.pod for link in view.chain.broken)
        }
        if isinstance(self.source, SnapshotSource):
            items: Iterator[Json] = filter(None, map(self.source.node_later, before))
        elif self._jobs.asks_singly(list(before)) or not before:
            items = filter(None, (self.source.named(NODES, name) for name in before))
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
