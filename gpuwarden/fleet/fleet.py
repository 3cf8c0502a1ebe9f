"""A fleet: one moment's nodes with all that the checks need. It never changes, and reads nothing."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from gpuconfig.catalog import Catalog
from gpuconfig.cluster_policy import ClusterPolicy
from gpuconfig.settings.config import Config
from gpuwarden.fleet.clock import Clock
from gpuwarden.fleet.cluster import Cluster, OperatorPlace, by_node
from gpuwarden.fleet.cures import Cures
from gpuwarden.fleet.node_facts import NodeFacts
from gpuwarden.fleet.node_state import Service, service_of
from gpuwarden.fleet.readiness import missing_on
from gpuwarden.fleet.stack import Stack
from gpuwarden.objects import kinds
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import OperandPod
from gpuwarden.objects.pool_template import Template
from gpuwarden.objects.roles import Role
from webhook.inject.bounds import Bounds
from webhook.inject.claims import Find, finder_among

Records = Mapping[kinds.Resource, Sequence[Any]]


class NotChecked(NamedTuple):
    what: str
    why: str

    def __str__(self) -> str:
        return f"{self.what}: {self.why}"


class Doubts(NamedTuple):
    """The nodes and the operands whose pods must be read whole, where some are only sketched."""

    nodes: Collection[str]
    operands: Collection[str]


class NodeView(NodeFacts):
    """The one answer to "does this node work?", for every command and for the controller."""

    @cached_property
    def service(self) -> Service:
        return service_of(self)

    @cached_property
    def missing(self) -> list[str]:
        """What it lacks before it should take work."""
        return missing_on(self)

    @property
    def missing_or_unjudged(self) -> list[str]:
        """The tests read people's ConfigMaps. An odd one must not take down the part that closes nodes."""
        try:
            return self.missing
        except Exception as error:
            return [f"its configs could not be judged: {error!r}"]


@dataclass(frozen=True)
class InjectionFacts:
    """What the webhook knows when it injects, as far as an audit can find it out."""

    config: Config | None = None
    """The webhook's, or None if it was not found."""
    pods: Sequence[OperandPod] = ()
    """Of each namespace in which the webhook injects."""
    opted_in: Collection[str] = ()
    """The namespaces that ask for preflight."""
    limit_ranges: dict[str, list[Bounds]] = field(default_factory=dict)
    find: Find = field(default_factory=lambda: finder_among(()))

    def bounds(self, namespace: str) -> Bounds:
        return Bounds.strictest(self.limit_ranges.get(namespace, ()))


@dataclass(frozen=True)
class Fleet:
    cluster: Cluster
    nodes: Sequence[Node]
    held_before_discovery: Sequence[Node] = ()
    """They have the start-up taint, which may be what keeps Node Feature Discovery from finding GPUs."""
    is_whole: bool = True
    """False if only some of the nodes were asked for."""
    selector: str = ""
    templates: Sequence[Template] = ()
    """With only the label sets that the selector selects."""
    injections: InjectionFacts = field(default_factory=InjectionFacts)
    unread: Sequence[NotChecked] = ()
    """What its source could not give."""
    unexamined: Collection[str] = ()
    """Ready nodes that are not known to have GPUs, and that Node Feature Discovery has never labelled."""

    @cached_property
    def _views(self) -> dict[str, NodeView]:
        return {
            node.name: NodeView(node, self.cluster) for node in (*self.nodes, *self.held_before_discovery)
        }

    def of(self, node: Node) -> NodeView:
        return self._views.get(node.name) or NodeView(node, self.cluster)

    @property
    def blind_spots(self) -> list[OperandPod]:
        """The broken workers of Node Feature Discovery on nodes whose GPUs, if any, nobody has found."""
        return [
            pod
            for pod in (self.cluster.stack.pods if self.cluster.policy else ())
            if pod.role is Role.NFD_WORKER and pod.node in self.unexamined
            if pod.trouble and not self.cluster.clock.is_recent(pod.trouble.since)
        ]

    @cached_property
    def views(self) -> Sequence[NodeView]:
        return list(map(self.of, self.nodes))


def fleet_of(records: Records, config: Config, now: datetime) -> Fleet:
    """`records` holds all of each kind that it has, and of a namespaced kind those of the operator."""
    nodes, names = records[kinds.NODES], [node.name for node in records[kinds.NODES]]
    policies, maps, pods, slices = map(
        records.get, (kinds.POLICIES, kinds.CONFIG_MAPS, kinds.PODS, kinds.SLICES)
    )
    unread = "ClusterPolicy" if policies is None else "the operator's ConfigMaps" if maps is None else ""
    doubt = unread and f"{unread} could not be read"
    offers = dict(maps or ())
    cluster = Cluster(
        config,
        Clock(now),
        OperatorPlace(config.operator_namespace),
        Cures(config.operator_namespace),
        Catalog(ClusterPolicy.active(policies or ()), offers.get, doubt, maps is not None, offers),
        None if pods is None else by_node(pods, names),
        "the operator's pods are not known",
        records.get(kinds.DAEMON_SETS),
        slices=None if slices is None else by_node(slices, names),
        agents=records.get(kinds.AGENTS, ()),
        pools=config.pools,
        has_agents=bool(records.get(kinds.AGENTS)) or any(node.conditions for node in nodes),
        stack=Stack(
            [pod for pod in pods or () if pod.role],
            [each for each in records.get(kinds.DAEMON_SETS, ()) if each.role and pods is not None],
        ),
    )
    return Fleet(
        cluster,
        [node for node in nodes if node.should_have_gpus],
        [node for node in nodes if node.has_startup_taint and not node.should_have_gpus],
        injections=InjectionFacts(config if "injection" in config.model_fields_set else None, pods or ()),
    )
