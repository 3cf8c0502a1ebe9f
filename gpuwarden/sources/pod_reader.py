"""Reads one pod, and then what its reader may see of its surroundings."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from gpulabels.resources import DRA_DRIVER
from gpuwarden.fleet.cures import Cures
from gpuwarden.fleet.fleet import NotChecked
from gpuwarden.fleet.stuck_pod.case import Claim, PodCase
from gpuwarden.objects import kinds
from gpuwarden.objects.kinds import NODES, PODS, Resource
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod_messages import event_quotes
from gpuwarden.objects.scheduling.dra_devices import ListedDevice, devices_held, devices_in, requests_in
from gpuwarden.objects.scheduling.gpu_requests import GpuHolder
from gpuwarden.sources.cluster import ClusterSource
from gpuwarden.sources.jobs import MOST_NODES_ASKED_SINGLY
from gpuwarden.sources.reader import FleetReader, NoSuchNodeError
from gpuwarden.sources.snapshot.replay import SnapshotSource
from kubeio.errors import ApiError
from kubeio.logs import named, shorten
from kubeio.objects import Json, dig, listed


class NoSuchPodError(LookupError):
    pass


class PodReader:
    def __init__(self, fleet_reader: FleetReader, cures: Cures) -> None:
        self._fleet_reader, self._source, self._cures = fleet_reader, fleet_reader.source, cures
        self._unread: list[NotChecked] = []

    def case(self, name: str, namespace: str | None) -> PodCase:
        """Only files can do without a namespace."""
        if isinstance(self._source, SnapshotSource):
            raise NoSuchPodError(
                "a snapshot holds too little of a pod to explain it; run `gpuwarden explain pod/NAME` on the "
                "cluster, or explain the pod's node"
            )
        pod = self._pod(name, namespace)
        namespace = str(dig(pod, "metadata", "namespace") or namespace or "default")
        case = PodCase(pod, namespace, name, self._cures, self._source.is_live)
        fields = f"involvedObject.kind=Pod,involvedObject.name={name}" * self._source.is_live
        events = self._list(kinds.EVENTS, "the pod's Events", namespace, fields)
        case = replace(case, events=event_quotes(pod, events or ()))
        if case.node_name:
            case = self._with_own_node(case)
        elif case.resources or listed(pod, "spec", "resourceClaims"):
            case = self._with_nodes(replace(case, claims=list(self._claims(case))))
        return replace(case, unread=list(dict.fromkeys(self._unread)))

    def _pod(self, name: str, namespace: str | None) -> Json:
        found = self._named(PODS, namespace, name)
        if len(found) > 1:
            places = sorted(shorten(str(dig(each, "metadata", "namespace") or "default")) for each in found)
            raise NoSuchPodError(f'there is a pod "{shorten(name)}" in {named(places)}; choose with -n')
        if not found:
            where = f"the namespace {namespace}" if namespace else "the input"
            raise NoSuchPodError(f'there is no pod "{shorten(name)}" in {where}')
        return found[0]

    def _named(self, resource: Resource, namespace: str | None, name: str) -> list[Json]:
        """From a cluster it takes the right to get, as `kubectl describe` does, and not the right to list."""
        if not isinstance(source := self._source, ClusterSource):
            return [
                each for each in source.items(resource, namespace) if dig(each, "metadata", "name") == name
            ]
        for version in resource.versions if name.strip(".") and "/" not in name else ():
            if found := source.client.find(f"{resource.path(version, namespace)}/{quote(name, safe='')}"):
                return [found]
        return []

    def _note(self, what: str, error: ApiError | None = None) -> None:
        if error and error.status == 401:
            raise error
        why = (
            "not in the input" if error is None else "you may not read that" if error.status == 403 else error
        )
        self._unread.append(NotChecked(what, str(why)))

    def _list(
        self, resource: Resource, what: str, namespace: str | None = None, fields: str = ""
    ) -> list[Json] | None:
        """None if they are not known. Without `what`, that goes unsaid."""
        failure = None
        try:
            if self._source.holds_all(resource):
                return list(self._source.items(resource, namespace, fields=fields))
        except ApiError as error:
            failure = error
        if what:
            self._note(what, failure)
        return None

    def _with_own_node(self, case: PodCase) -> PodCase:
        try:
            fleet = self._fleet_reader.node(case.node_name)
            views = {view.name: view for view in fleet.views if view.node.should_have_gpus}
            return replace(case, nodes=fleet.nodes, views=views)
        except ApiError as error:
            self._note("its node", error)
        except NoSuchNodeError:
            if case.is_live:
                return replace(case, nodes=())
            self._note("its node")
        return case

    def _with_nodes(self, case: PodCase) -> PodCase:
        # A class can stand behind a plain resource too, but most clusters have none.
        classes = self._list(kinds.DEVICE_CLASSES, "the DeviceClasses" if case.requests else "")
        if classes is not None:
            case = replace(case, classes={str(dig(each, "metadata", "name")): each for each in classes})
        if not self._source.holds_all(NODES):
            self._note("the nodes")
            return case
        try:
            # The scheduler counts the nodes without GPUs too, which a fleet leaves out.
            nodes = list(map(Node.of, self._fleet_reader.lists.items(NODES)))
            fleet = self._fleet_reader.fleet()
        except ApiError as error:
            self._note("the nodes", error)
            return case
        views = {node.name: fleet.of(node) for node in (*fleet.nodes, *fleet.held_before_discovery)}
        case = replace(case, nodes=nodes, views=views, taint_rules=fleet.cluster.taint_rules)
        return self._with_devices(replace(case, holders=self._holders(case, nodes)))

    def _holders(self, case: PodCase, nodes: list[Node]) -> dict[str, list[GpuHolder]] | None:
        names = [node.name for node in nodes if any(map((node.allocatable or {}).get, case.resources))]
        is_singly = case.is_live and len(names) <= MOST_NODES_ASKED_SINGLY
        holders = defaultdict(list)
        try:
            for fields in [f"spec.nodeName={name}" for name in names] if is_singly else [""]:
                for holder in filter(
                    None, map(GpuHolder.of, self._fleet_reader.lists.items(PODS, fields=fields))
                ):
                    holders[holder.node].append(holder)
        except ApiError as error:
            self._note("the pods of other namespaces", error)
            return None
        return holders

    def _with_devices(self, case: PodCase) -> PodCase:
        is_needed = any(ask.device_type is not None for ask in case.asks)
        fields = f"spec.driver={DRA_DRIVER}" * case.is_live
        if (slices := self._list(kinds.SLICES, "the ResourceSlices" * is_needed, None, fields)) is None:
            return case
        devices: dict[str, list[ListedDevice]] = defaultdict(list)
        for device in devices_in(slices):
            devices[device.node].append(device)
        claims = self._list(kinds.CLAIMS, "the ResourceClaims of other namespaces") if is_needed else None
        held = {
            device: f"the claim {dig(claim, 'metadata', 'namespace')}/{dig(claim, 'metadata', 'name')}"
            for claim in claims or ()
            for device in devices_held(claim)
        }
        return replace(case, devices=devices, device_holders=None if claims is None else held)

    def _claims(self, case: PodCase) -> Iterator[Claim]:
        made = {
            str(dig(each, "name")): dig(each, "resourceClaimName")
            for each in listed(case.pod, "status", "resourceClaimStatuses")
        }
        seen = set()
        for entry in listed(case.pod, "spec", "resourceClaims"):
            # Up to 1.30 the names are under `source`.
            source = dig(entry, "source") or entry
            if name := dig(source, "resourceClaimName") or made.get(str(dig(entry, "name"))):
                if str(name) not in seen:
                    yield self._claim(kinds.CLAIMS, case.namespace, str(name))
                seen.add(str(name))
            else:
                template = str(dig(source, "resourceClaimTemplateName"))
                yield self._claim(kinds.CLAIM_TEMPLATES, case.namespace, template)

    def _claim(self, resource: Resource, namespace: str, name: str) -> Claim:
        claim = Claim(resource.kind, shorten(name, 253), None)
        try:
            found: Any = next(iter(self._named(resource, namespace, name)), None)
        except ApiError as error:
            self._note(f"the {claim.kind} {claim.name}", error)
            return claim
        if found is None and not self._source.holds_all(resource):
            self._note(f"the {claim.kind} {claim.name}")
            return claim
        if allocation := dig(found, "status", "allocation"):
            return claim._replace(
                exists=True, node_terms=listed(allocation, "nodeSelector", "nodeSelectorTerms")
            )
        spec = dig(found, "spec") if resource is kinds.CLAIMS else dig(found, "spec", "spec")
        return claim._replace(exists=found is not None, requests=list(requests_in(spec)))
