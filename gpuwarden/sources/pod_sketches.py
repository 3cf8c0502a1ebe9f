"""The quick way to the operator's pods in a large cluster: a table of them all, and only a few whole.

A row that shows nothing wrong becomes a sketch: a copy of a pod of the same template that was read whole.
A sketch lacks the pod's times, and whatever admission did to that one pod. So nothing is written on its
word, and `audit/doubts.py` says where it will not do.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from gpuwarden.fleet.cluster import by_node
from gpuwarden.fleet.fleet import Doubts, Fleet
from gpuwarden.objects.kinds import PODS
from gpuwarden.objects.pod import OperandPod
from gpuwarden.objects.pod_row import PodRow, RowLook
from gpuwarden.objects.roles import Role
from gpuwarden.sources.cluster import ClusterSource
from gpuwarden.sources.lists import Lists
from kubeio.errors import ApiError
from kubeio.objects import Json, dig

# Fewer pods than this are read whole in well under a second.
FEWEST_SKETCHED = 1000
# Past this share of the nodes, one list of all the pods is quicker than a request for each node.
MOST_NODES_READ_SINGLY = 0.2
_AT_ONCE = 4
_MOST_SAMPLED_NODES = 50
# A DaemonSet gives it to each of its pods.
_TEMPLATE_HASH = "controller-revision-hash"
_TESTS = (Role.CUDA_TEST, Role.PLUGIN_TEST)


def sketch_pods(
    lists: Lists, namespace: str | None, doubts: Callable[[Fleet], Doubts]
) -> Callable[[Fleet], Fleet] | None:
    """Gives `lists` the namespace's pods, and returns what settles the doubts. None if it did not."""
    if namespace and isinstance(lists.source, ClusterSource):
        sketches = _PodSketches(lists.source, lists, namespace)
        with suppress(ApiError):  # The full read says what went wrong.
            if (pods := sketches.read()) is not None:
                lists.take(PODS, namespace, pods)
                return lambda fleet: sketches.filled_in(fleet, *doubts(fleet))
    return None


class _PodSketches:
    def __init__(self, source: ClusterSource, lists: Lists, namespace: str) -> None:
        self._source, self._lists, self._namespace = source, lists, namespace
        self._pods: dict[str, OperandPod] = {}
        self._selectors: dict[str, str | None] = {}
        """Of each template that has sketches, with its operand."""
        self._nodes = 0

    def read(self) -> list[OperandPod] | None:
        """None where the full read is as quick."""
        rows = self._source.pod_rows(self._namespace)
        if rows is None or len(rows) < FEWEST_SKETCHED:
            return None
        self._nodes = len({row.node for row in rows})
        if self._are_many({row.node for row in rows if not _is_plain(row)}):
            return None
        left = {row.name: row for row in rows}
        for _ in range(_MOST_SAMPLED_NODES):
            if (row := next(filter(_is_plain, left.values()), None)) is None:
                break
            self._sample(row.node, left)
        if self._are_many(odd := {row.node for row in left.values()}):
            return None
        self._read_nodes(odd)
        return self._sorted()

    def filled_in(self, fleet: Fleet, nodes: Collection[str], operands: Collection[str]) -> Fleet:
        """With every pod of these nodes, and of these operands, whole."""
        nodes = {pod.node for pod in self._pods.values() if pod.is_sketch and pod.node in nodes}
        selectors = [selector for selector, operand in self._selectors.items() if operand in operands]
        if not nodes and not selectors:
            return fleet
        if self._are_many(nodes):
            self._pods = {
                pod.name: pod for pod in map(self._record, self._lists.items(PODS, self._namespace))
            }
        else:
            for selector in selectors:
                self._keep(self._lists.items(PODS, self._namespace, labels=selector))
            self._read_nodes(nodes)
        pods, cluster = self._sorted(), fleet.cluster
        of_stack = [*(pod for pod in pods if pod.role), *self._others(cluster.stack.pods)]
        return replace(
            fleet,
            cluster=replace(
                cluster, pods=by_node(pods, cluster.pods or ()), stack=replace(cluster.stack, pods=of_stack)
            ),
            injections=replace(fleet.injections, pods=[*pods, *self._others(fleet.injections.pods)]),
        )

    def _sample(self, node: str, left: dict[str, PodRow]) -> None:
        """Reads this node's pods, and sketches their twins. Both leave `left`."""
        own = {name: left.pop(name) for name, row in list(left.items()) if row.node == node}
        models: dict[RowLook, OperandPod] = {}
        hashes, looks = [], Counter(row.look for row in own.values())
        for item in self._items_on(node):
            pod = self._record(item)
            self._pods[pod.name] = pod
            # Two pods of one look are of two templates, which the rows of their twins cannot tell apart.
            if (row := own.get(pod.name)) is None or looks[row.look] > 1:
                continue
            if row.has_succeeded and pod.phase == "Succeeded" and pod.role in _TESTS:
                models[row.look] = pod
            elif row.is_running_well and _runs_well(pod) and (hash_ := _hash_of(item)):
                self._selectors[f"{_TEMPLATE_HASH}={hash_}"], models[row.look] = pod.operand, pod
                hashes.append(hash_)
        # Asking for the few pods of other templates is quicker than asking for the many of these.
        selector = f"{_TEMPLATE_HASH} notin ({','.join(hashes)})"
        others = self._source.pod_rows(self._namespace, labels=selector) if hashes else None
        strangers = left.keys() if others is None else {row.name for row in others}
        for name, row in list(left.items()):
            if (model := models.get(row.look)) and (row.has_succeeded or name not in strangers):
                self._pods[name] = model.as_sketch_of(name, left.pop(name).node)

    def _read_nodes(self, nodes: Collection[str]) -> None:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            answers = pool.map(self._items_on, sorted(nodes))
            self._pods = {
                name: pod for name, pod in self._pods.items() if not (pod.is_sketch and pod.node in nodes)
            }
            for items in answers:
                self._keep(items)

    def _items_on(self, node: str) -> list[Json]:
        return list(self._source.items(PODS, self._namespace, fields=f"spec.nodeName={node}"))

    def _keep(self, items: Iterable[Json]) -> None:
        self._pods.update((pod.name, pod) for pod in map(self._record, items))

    def _record(self, item: Json) -> OperandPod:
        return OperandPod.of(item, self._lists.config.writer_table)

    def _are_many(self, nodes: Collection[str]) -> bool:
        return len(nodes) > MOST_NODES_READ_SINGLY * self._nodes

    def _sorted(self) -> list[OperandPod]:
        """As a list has them."""
        return [self._pods[name] for name in sorted(self._pods)]

    def _others(self, pods: Sequence[OperandPod]) -> list[OperandPod]:
        return [pod for pod in pods if pod.namespace != self._namespace]


def _is_plain(row: PodRow) -> bool:
    return row.is_running_well or row.has_succeeded


def _runs_well(pod: OperandPod) -> bool:
    """It may have changed since its row was read."""
    return pod.phase == "Running" and pod.trouble is None and not pod.pull_failures


def _hash_of(item: Json) -> str:
    return str(dig(item, "metadata", "labels", _TEMPLATE_HASH) or "")
