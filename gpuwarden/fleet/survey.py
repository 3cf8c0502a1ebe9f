"""The nodes under a check, and the facts around them. Each fact is read once, and only if it is asked for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

from gpuwarden.fleet.cures import Cures
from gpuwarden.fleet.nodes import Node, OperandPod
from gpuwarden.fleet.operator import OperatorPlace, find_operator
from gpuwarden.fleet.pauses import Hold, holds_on
from gpuwarden.fleet.source import CONFIG_MAPS, NODES, PODS, POLICIES, Source
from gpuwarden.fleet.target import Target
from kubeio.errors import ApiError
from kubeio.objects import dig
from webhook.config import Config
from webhook.policy.catalog import Catalog, ClusterPolicy
from webhook.policy.configmaps import offer_of

# Past this, one list of the namespace's pods is cheaper than one for each node.
_MOST_NODES_ASKED_SINGLY = 25


class NoSuchNodeError(LookupError):
    pass


@dataclass
class Survey:
    source: Source
    config: Config = field(default_factory=Config)
    given_namespace: str | None = None
    target: Target = field(default_factory=Target)
    selector: str = ""
    nodes: list[Node] = field(default_factory=list)
    pools: int = 0
    """How many NodePools were checked."""
    unchecked: dict[str, None] = field(default_factory=dict)
    """What could not be checked and why, as an ordered set."""

    def read_fleet(self, progress: Callable[[int], None] = lambda _count: None) -> None:
        for count, each in enumerate(self.source.items(NODES, labels=self.selector), 1):
            if (node := Node.of(each)).labels or node.conditions:
                self.nodes.append(node)
            progress(count)

    def read_node(self, name: str) -> Node:
        if not name.strip(".") or (found := self.source.named(NODES, name)) is None:
            raise NoSuchNodeError(f'there is no node "{name}"')
        self.nodes = [Node.of(found)]
        return self.nodes[0]

    def could_not_check(self, what: str, why: object) -> None:
        self.unchecked[f"{what}: {why}"] = None

    @contextmanager
    def if_allowed(self, what: str) -> Iterator[None]:
        """A 403 in the block ends only the block, and is reported as not checked."""
        try:
            yield
        except ApiError as error:
            if error.status != 403:
                raise
            self.could_not_check(what, error)

    @cached_property
    def operator(self) -> OperatorPlace:
        return find_operator(self.source, self.given_namespace, self.config.writer_table)

    @cached_property
    def cures(self) -> Cures:
        namespace = self.operator.namespace or self.given_namespace or self.config.operator_namespace
        return Cures(namespace, self.target, self.given_namespace)

    @cached_property
    def catalog(self) -> Catalog:
        catalog = Catalog.unknown("ClusterPolicy may not be read")
        with self.if_allowed("ClusterPolicy"):
            catalog = replace(catalog, policy=ClusterPolicy.active(self.source.items(POLICIES)), doubt="")
        namespace = self.operator.namespace or self.given_namespace
        if namespace is None and self.source.is_live:
            return replace(catalog, doubt=self.operator.problem)
        with self.if_allowed("the operator's ConfigMaps"):
            maps = self.source.items(CONFIG_MAPS, namespace)
            offers = {str(dig(each, "metadata", "name")): offer_of(each) for each in maps}
            return replace(catalog, offer=offers.get)
        return replace(catalog, doubt="the operator's ConfigMaps may not be read")

    def pods_on(self, names: set[str]) -> tuple[dict[str, list[OperandPod]] | None, str]:
        """The operator's pods on each of these nodes, or None and the reason."""
        if (namespace := self.operator.namespace) is None:
            return None, self.operator.problem
        if not self.source.is_live and next(self.source.items(PODS, namespace), None) is None:
            return None, "the input holds none of the operator's pods"
        few = self.source.is_live and len(names) <= _MOST_NODES_ASKED_SINGLY
        pods: dict[str, list[OperandPod]] = {name: [] for name in names}
        with self.if_allowed("the operator's pods"):
            for fields in [f"spec.nodeName={name}" for name in names] if few else [""]:
                for pod in self.source.items(PODS, namespace, fields=fields):
                    if (name := str(dig(pod, "spec", "nodeName"))) in names:
                        pods[name].append(OperandPod.of(pod, self.config.writer_table))
            return pods, ""
        return None, "the operator's pods may not be read"

    @cached_property
    def holds(self) -> dict[str, list[Hold]]:
        """By node, for those that have a pause."""
        paused = [node for node in self.nodes if any("paused" in value for value in node.labels.values())]
        if not paused:
            return {}
        pods, why_unknown = self.pods_on({node.name for node in paused})
        holds = {}
        for node in paused:
            its_pods = None if pods is None else pods[node.name]
            holds[node.name] = holds_on(node.labels, its_pods, why_unknown)
            if self.source.is_live and any(hold.is_abandoned for hold in holds[node.name]):
                # A manager that resumed and ended between the two reads has abandoned nothing.
                again = self.source.named(NODES, node.name)
                still = holds_on(Node.of(again).labels, its_pods) if again else []
                verdicts = {(hold.pause, hold.owner) for hold in holds[node.name]}
                holds[node.name] = [hold for hold in still if (hold.pause, hold.owner) in verdicts]
        return holds
