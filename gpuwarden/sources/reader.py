"""A fleet that reads its objects from a source. Each kind is read once, and only if a check asks for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache, cached_property
from typing import Any

from gpuconfig.catalog import Catalog
from gpuconfig.cluster_policy import ClusterPolicy
from gpuconfig.configmaps import Offer
from gpuconfig.settings.config import Config
from gpulabels.agent import HEALTHY_LABEL
from gpulabels.resources import DRA_DRIVER
from gpuwarden.fleet.clock import Clock
from gpuwarden.fleet.cures import Cures
from gpuwarden.fleet.fleet import Fleet, by_node
from gpuwarden.fleet.operand_chain import Chain
from gpuwarden.fleet.pauses import Hold
from gpuwarden.objects import kinds
from gpuwarden.objects.kinds import CONFIG_MAPS, DAEMON_SETS, NODES, PODS, Resource, Source
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import AGENT_SELECTOR, OperandPod, Workload
from gpuwarden.objects.records import record_of
from gpuwarden.sources.files import SavedSource
from gpuwarden.sources.find_controller import installed_controllers
from gpuwarden.sources.find_operator import OperatorPlace, find_operator
from gpuwarden.sources.injection_facts import InjectionFacts, read_injection_facts
from gpuwarden.sources.target import ClusterTarget
from kubeio.errors import ApiError
from kubeio.logs import shorten
from kubeio.objects import Json, dig, listed, moment

Progress = Callable[[str, int], None]
"""Told the plural of a kind, and how many of it have been read."""

# Past this, one list of everything is cheaper than a request for each node.
MOST_NODES_ASKED_SINGLY = 25

_OF_THE_OPERATOR = {
    PODS: "the operator's pods",
    CONFIG_MAPS: "the operator's ConfigMaps",
    DAEMON_SETS: "the operator's DaemonSets",
}
_CALLED = {kinds.POLICIES: "ClusterPolicy", **_OF_THE_OPERATOR, **kinds.TEMPLATES}


class NoSuchNodeError(LookupError):
    pass


class Survey(Fleet):
    def __init__(
        self,
        source: Source,
        config: Config | None = None,
        given_namespace: str | None = None,
        target: ClusterTarget | None = None,
        selector: str = "",
        nodes: list[Node] | None = None,
        pools: int = 0,
        unchecked: dict[str, None] | None = None,
    ) -> None:
        super().__init__({}, config)
        self.is_whole = self._has_read_fleet = False
        self.source, self.given_namespace, self.target = source, given_namespace, target or ClusterTarget()
        self.selector, self.nodes, self.pools, self.unchecked = selector, nodes or [], pools, unchecked or {}
        self.progress: Progress = lambda _kind, _count: None
        self._read: dict[tuple[Resource, str | None], list[Any] | None] = {}
        if isinstance(source, SavedSource):
            if kinds := source.unread_kinds:
                self.could_not_check(
                    f"objects of the kinds {shorten(', '.join(kinds), 200)}", "no rule reads them"
                )
            for kind in sorted(source.cut_short):
                self.could_not_check(
                    f"the rest of the {shorten(kind)}s", "the input holds only the first page of their list"
                )

    def read_fleet(self, progress: Callable[[int], None] = lambda _count: None) -> None:
        for count, each in enumerate(self._counted(NODES, self.source.items(NODES, labels=self.selector)), 1):
            if (node := Node.of(each)).is_gpu_node:
                self.nodes.append(node)
            elif node.has_startup_taint:
                self.held_before_discovery.append(node)
            progress(count)
        self.is_whole, self._has_read_fleet = not self.selector and self._knows(NODES), True

    def read_node(self, name: str) -> Node:
        if not name.strip(".") or (found := self.source.named(NODES, name)) is None:
            raise NoSuchNodeError(f'there is no node "{name}"')
        self.nodes, self.is_whole = [Node.of(found)], False
        return self.nodes[0]

    @contextmanager
    def if_allowed(self, what: str) -> Iterator[None]:
        """A request that fails in the block ends only the block, and is reported as not checked."""
        try:
            yield
        except ApiError as error:
            if error.status == 401:
                raise
            self.could_not_check(what, error)

    def records(self, resource: Resource) -> Sequence[Any] | None:
        if resource not in _OF_THE_OPERATOR:
            return self.records_in(resource, None)
        namespace = self.operator.namespace or (self.given_namespace if resource is CONFIG_MAPS else None)
        if namespace is None and (self.source.is_live or resource is PODS):
            return None
        records = self.records_in(resource, namespace)
        # A file with other people's pods says nothing of the operator's.
        return records if records or self.source.is_live or resource is CONFIG_MAPS else None

    def records_in(self, resource: Resource, namespace: str | None) -> list[Any] | None:
        if (resource, namespace) not in self._read:
            self._read[resource, namespace] = None
            what = _CALLED.get(resource, f"the {resource.kind}s")
            with self.if_allowed(
                what
                if namespace in (None, self.operator.namespace)
                else f"the {resource.plural} of {namespace}"
            ):
                if self._knows(resource):
                    self._read[resource, namespace] = self._cut(
                        resource, namespace, self._narrowing(resource)
                    )
        return self._read[resource, namespace]

    def _narrowing(self, resource: Resource) -> str:
        if resource is not kinds.SLICES or not self.source.is_live:
            return ""
        return f"spec.driver={DRA_DRIVER}" + (
            f",spec.nodeName={self.nodes[0].name}" if len(self.nodes) == 1 else ""
        )

    def _cut(self, resource: Resource, namespace: str | None, fields: str) -> list[Any]:
        items = self._counted(resource, self.source.items(resource, namespace, fields=fields))
        return [record for item in items if (record := record_of(resource, item, self.config)) is not None]

    def _counted(self, resource: Resource, items: Iterator[Json]) -> Iterator[Json]:
        for count, item in enumerate(items, 1):
            self.progress(resource.plural, count)
            yield item

    def _knows(self, resource: Resource) -> bool:
        return not isinstance(self.source, SavedSource) or self.source.holds_all(resource)

    def _asks_singly(self, count: int) -> bool:
        return self.source.is_live and count <= MOST_NODES_ASKED_SINGLY

    def pods_on(self, names: set[str]) -> tuple[dict[str, list[OperandPod]] | None, str]:
        if (namespace := self.operator.namespace) is None:
            return None, self.operator.problem
        pods: Sequence[OperandPod] | None = None
        if self._has_read_fleet or not self._asks_singly(len(names)):
            pods = self.records(PODS)
        else:
            with self.if_allowed(_CALLED[PODS]):
                # A pod that cannot be scheduled has no node yet.
                pods = [
                    pod
                    for name in (*names, "")
                    for pod in self._cut(PODS, namespace, f"spec.nodeName={name}")
                ]
        if pods is not None:
            return by_node(pods, names), ""
        return (
            None,
            "the operator's pods could not be read"
            if self.source.is_live
            else "the input does not hold the operator's pods",
        )

    def pods_in(self, namespace: str) -> Sequence[OperandPod]:
        return self.records_in(PODS, namespace) or ()

    def workloads_on(self, names: set[str]) -> dict[str, list[Workload]] | None:
        selectors = [f"spec.nodeName={name}" for name in names] if self._asks_singly(len(names)) else [""]
        with self.if_allowed("the pods of other namespaces"):
            if self._knows(PODS):
                items = (item for fields in selectors for item in self.source.items(PODS, fields=fields))
                return by_node(filter(None, map(Workload.of, self._counted(PODS, items))), names)
        return None

    @cached_property
    def clock(self) -> Clock:
        """A file is judged as of when it was saved, which the kubelets' heartbeats tell."""
        saved = () if self.source.is_live else self.source.items(NODES)
        conditions = (each for node in saved for each in listed(node, "status", "conditions"))
        # The last heartbeat of a node that has fallen silent tells only when it died.
        alive = (
            each for each in conditions if dig(each, "type") == "Ready" and dig(each, "status") != "Unknown"
        )
        beats = (moment(each, "lastHeartbeatTime") for each in alive)
        return Clock(max(filter(None, beats), default=datetime.now(UTC)))

    @cached_property
    def operator(self) -> OperatorPlace:
        return find_operator(self.source, self.given_namespace, self.config.writer_table)

    @cached_property
    def cures(self) -> Cures:
        namespace = self.operator.namespace or self.given_namespace or self.config.operator_namespace
        return Cures(namespace, self.target, self.given_namespace)

    @cached_property
    def catalog(self) -> Catalog:
        policies = self.records(kinds.POLICIES)
        catalog = Catalog(ClusterPolicy.active(policies or ()), lambda _name: None, has_all_maps=False)
        namespace = self.operator.namespace or self.given_namespace
        if not self.source.is_live:
            maps = self.records(CONFIG_MAPS)
            return replace(catalog, offer=dict(maps or ()).get, has_all_maps=maps is not None)
        if namespace is None:
            return replace(catalog, doubt=self.operator.problem)
        doubt = "ClusterPolicy could not be read" if policies is None else ""
        with self.if_allowed(_CALLED[CONFIG_MAPS]):
            return Catalog(catalog.policy, self._offers(namespace), doubt)
        return replace(catalog, doubt="the operator's ConfigMaps could not be read")

    def _offers(self, namespace: str) -> Callable[[str], Offer | None]:
        if len(self.nodes) != 1:
            return dict(self._cut(CONFIG_MAPS, namespace, "")).get

        # Each node may have a ConfigMap of its own, so for one node they are asked for by name.
        @cache
        def offer(name: str) -> Offer | None:
            return dict(self._cut(CONFIG_MAPS, namespace, f"metadata.name={name}")).get(name)

        offer(f"{self.nodes[0].name}-mig-config")  # So that a missing right shows now.
        return offer

    @cached_property
    def injection_facts(self) -> InjectionFacts:
        return read_injection_facts(self.source, self.config, self.if_allowed)

    @cached_property
    def has_agents(self) -> bool:
        if any(node.conditions for node in self.nodes):
            return True
        clues = [(DAEMON_SETS, AGENT_SELECTOR), *([] if self.is_whole else [(NODES, HEALTHY_LABEL)])]
        for resource, selector in clues:
            with suppress(ApiError):
                if next(self.source.items(resource, labels=selector), None):
                    return True
        return False

    @cached_property
    def opens_new_nodes(self) -> bool | None:
        with self.if_allowed(what := "whether a controller removes start-up taints"):
            if (found := list(installed_controllers(self.source))) or self.source.is_live:
                return any(each.opens and each.is_available for each in found)
            self.could_not_check(what, "the input does not hold the controller's Deployment")
        return None

    # The nodes are read before their pods, and a manager may pause or resume between the two.

    @cached_property
    def holds(self) -> dict[str, list[Hold]]:
        holds = super().holds
        suspects = {name for name, each in holds.items() if any(hold.is_abandoned for hold in each)}
        for name, again in self._changed(suspects).items():
            verdicts = {(hold.pause, hold.owner) for hold in holds[name]}
            still = self.holds_of(again) if again else []
            holds[name] = [hold for hold in still if (hold.pause, hold.owner) in verdicts]
        return holds

    @cached_property
    def chains(self) -> dict[str, Chain]:
        chains = super().chains
        suspects = {name for name, chain in chains.items() if any(link.pod is None for link in chain.broken)}
        return chains | dict.fromkeys(self._changed(suspects), Chain(is_settling=True))

    def _changed(self, names: set[str]) -> dict[str, Node | None]:
        """Those of these nodes whose labels have changed since they were read. None for one that is gone."""
        if not self.source.is_live or not names:
            return {}
        if self._asks_singly(len(names)):
            items: Iterator[Json] = filter(None, (self.source.named(NODES, name) for name in names))
        else:
            items = self._counted(NODES, self.source.items(NODES, labels=self.selector))
        before = {node.name: node.labels for node in self.nodes if node.name in names}
        changed: dict[str, Node | None] = dict.fromkeys(names)
        for again in (Node.of(item) for item in items if item["metadata"]["name"] in names):
            changed[again.name] = again
            if again.labels == before[again.name]:
                del changed[again.name]
        return changed
