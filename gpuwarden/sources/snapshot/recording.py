"""Takes a snapshot, by running the fleet's own reader against a source that keeps what it is asked for."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version

from gpuconfig.cluster_policy import ClusterPolicy
from gpuconfig.settings.config import Config
from gpuwarden.evidence.log_lines import line_that_matters
from gpuwarden.evidence.masking import masked
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.leads import leads_on
from gpuwarden.objects.kinds import EVENTS, NODES, PODS, POLICIES, Resource, Source
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import node_of
from gpuwarden.objects.warning_event import WarningEvent
from gpuwarden.sources.find_installation import Installation
from gpuwarden.sources.injection_facts import webhooks_config
from gpuwarden.sources.reader import FleetReader
from gpuwarden.sources.snapshot.allow_list import AllowList
from gpuwarden.sources.snapshot.contents import contents_of
from gpuwarden.sources.snapshot.format import ListQuery, SavedFailure, SavedList, SavedLog, Snapshot, name_of
from gpuwarden.sources.snapshot.pods import has_events_read
from gpuwarden.sources.snapshot.replay import SnapshotSource
from kubeio.errors import ApiError, KubeError
from kubeio.objects import Json, dig

# `explain` reads more of a node than `audit` does, such as its own logs. So this bounds the requests.
MOST_NODES_EXPLAINED = 200

Progress = Callable[[str, int, str], None]


def take_snapshot(
    cluster: Source,
    config: Config,
    operator_namespace: str | None,
    own_namespace: str | None,
    *,
    with_logs: bool,
    progress: Progress,
) -> Snapshot:
    logs: list[SavedLog] | None = [] if with_logs else None
    snapshot = Snapshot(
        datetime.now(UTC), version("gpuwarden"), [], operator_namespace, own_namespace, logs, {}, []
    )
    allowed = _allow_list(cluster, config, own_namespace, with_logs)
    recorder = _Recorder(snapshot, cluster, allowed, config, progress)
    reader = FleetReader(recorder, config, reads_logs=with_logs)
    fleet = reader.fleet()
    names = _neediest_first(fleet, recorder)
    recorder.look_again()
    for count, name in enumerate(names[:MOST_NODES_EXPLAINED], 1):
        progress("Explained", count, "nodes")
        reader.node(name)
    snapshot.holds.extend(contents_of(snapshot, max(0, len(names) - MOST_NODES_EXPLAINED)))
    return snapshot


def _allow_list(cluster: Source, config: Config, own_namespace: str | None, with_logs: bool) -> AllowList:
    policy = None
    with suppress(ApiError):
        policy = ClusterPolicy.active(cluster.items(POLICIES))
    of_webhook = webhooks_config(Installation(cluster, own_namespace), config)
    return AllowList(policy, of_webhook or config, config.writer_table, with_logs=with_logs)


def _neediest_first(fleet: Fleet, recorder: "_Recorder") -> list[str]:
    """Every node, since `explain` takes one without GPUs too."""
    with suppress(ApiError):
        next(recorder.items(PODS), None)
    ranks = {node["metadata"]["name"]: 3 for node in recorder.items(NODES)}
    for view in fleet.views:
        is_broken = view.node.has_failed or not view.service.serves or any(leads_on(view))
        ranks[view.name] = 0 if is_broken else 1 if view.name in recorder.with_stuck_pods else 2
    return sorted(ranks, key=ranks.__getitem__)


class _Recorder(SnapshotSource):
    """The reader gets the objects as they are saved, so it asks for just what it will ask of the file."""

    def __init__(
        self, snapshot: Snapshot, cluster: Source, allowed: AllowList, config: Config, progress: Progress
    ) -> None:
        super().__init__(snapshot)
        self._cluster, self._allowed, self._writers = cluster, allowed, config.writer_table
        self._progress = progress
        self._stuck_pods: set[tuple[str, str]] = set()
        self.with_stuck_pods: set[str] = set()

    def look_again(self) -> None:
        """A manager may have paused or resumed between the read of the nodes and that of their pods."""
        before = {node.name: node.labels for node in map(Node.of, self.items(NODES))}
        for item in self._cluster.items(NODES):
            node = Node.of(item)
            if before.pop(node.name, node.labels) != node.labels:
                self.snapshot.relabelled[node.name] = self._allowed.kept(NODES, item)
        self.snapshot.relabelled.update(dict.fromkeys(before))

    def _list(self, resource: Resource, query: ListQuery) -> SavedList:
        if (saved := super()._list(resource, query)) is None:
            try:
                saved = SavedList(query, items=list(self._read(resource, query)))
            except ApiError as error:
                if error.status == 401:
                    raise
                saved = SavedList(query, _failure(error))
            self.snapshot.lists.append(saved)
        return saved

    def _read(self, resource: Resource, query: ListQuery) -> Iterator[Json]:
        items = self._cluster.items(resource, query.namespace, labels=query.labels, fields=query.fields)
        for count, item in enumerate(items, 1):
            self._progress("Read", count, name_of(resource))
            if resource == PODS and has_events_read(item, self._writers):
                self._stuck_pods.add((dig(item, "metadata", "namespace"), dig(item, "metadata", "name")))
                self.with_stuck_pods.add(node_of(item.get("spec")))
            if resource != EVENTS or self._is_read(WarningEvent.of(item)):
                yield self._allowed.kept(resource, item)

    def _is_read(self, event: WarningEvent | None) -> bool:
        """Events are listed for a whole namespace, and those of most of its pods are none of our business."""
        return event is not None and (event.subject.kind != "Pod" or event.subject[1:] in self._stuck_pods)

    def _log(self, namespace: str, pod: str, container: str, previous: bool) -> SavedLog | None:
        saved = super()._log(namespace, pod, container, previous)
        if saved is None and self.snapshot.logs is not None:
            try:
                tail = self._cluster.log_tail(namespace, pod, container, previous=previous)
                saved = SavedLog(namespace, pod, container, previous, masked(line_that_matters(tail)))
            except KubeError as error:
                saved = SavedLog(namespace, pod, container, previous, failure=_failure(error))
            self.snapshot.logs.append(saved)
        return saved


def _failure(error: KubeError) -> SavedFailure:
    return SavedFailure(error.status if isinstance(error, ApiError) else 0, masked(str(error)))
