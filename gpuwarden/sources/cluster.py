"""A cluster as a source of objects."""

from collections.abc import Iterator
from urllib.parse import quote

from gpuwarden.objects.kinds import PODS, Resource, Source
from gpuwarden.objects.lean_kinds import LEAN_DECODERS
from gpuwarden.objects.pod_row import PodRow, rows_in
from kubeio.client import TABLE, Client, Params
from kubeio.errors import ApiError, UnreachableError
from kubeio.objects import Json

LOG_LINES = 200
_MOST_LOG_BYTES = 256 * 2**10
_LOG_SECONDS = 5
# One on each node of the largest cluster, which is some 60 MiB.
_MOST_PODS_IN_ONE_ANSWER = 5000


class ClusterSource(Source):
    is_live = True

    def __init__(self, client: Client, *, may_lag: bool = False) -> None:
        """With `may_lag`, a short list of pods or of one node's objects comes from the API server's cache.

        Without that, the server may read every pod of the cluster from etcd to find a dozen.
        """
        self.client = client
        self._may_lag = may_lag

    def items(
        self, resource: Resource, namespace: str | None = None, *, labels: str = "", fields: str = ""
    ) -> Iterator[Json]:
        query, lean = _query(labels, fields), LEAN_DECODERS.get(resource)
        for version in resource.versions:
            path = resource.path(version, namespace)
            try:
                is_cached = self._may_lag and self._is_short(resource, namespace, labels, fields)
                pages = [self.client.cached_list(path, query, lean=lean)] if is_cached else None
                for page in pages or self.client.pages(path, query, lean=lean):
                    if "items" not in page:
                        raise UnreachableError(f"{self.client.host} sent no list; is it an API server?")
                    yield from page.pop("items") or ()
                return
            except ApiError as error:
                if error.status != 404 or not resource.group:
                    raise

    def _is_short(self, resource: Resource, namespace: str | None, labels: str, fields: str) -> bool:
        if "spec.nodeName=" in fields:
            return True
        is_selection = resource is PODS and bool(labels or fields)
        rows = self.pod_rows(namespace, labels=labels, fields=fields) if is_selection else None
        return rows is not None and len(rows) <= _MOST_PODS_IN_ONE_ANSWER

    def pod_rows(self, namespace: str | None, *, labels: str = "", fields: str = "") -> list[PodRow] | None:
        """From the cache, at a hundredth of the pods' size. None if the server has no such table."""
        query = {**_query(labels, fields), "includeObject": "None"}
        try:
            return rows_in(self.client.cached_list(PODS.path("v1", namespace), query, accept=TABLE))
        except ApiError as error:
            if error.status == 406:
                return None
            raise

    def named(self, resource: Resource, name: str) -> Json | None:
        return self.client.find(f"{resource.path(resource.versions[0])}/{quote(name, safe='')}")

    def log_tail(self, namespace: str, pod: str, container: str, *, previous: bool) -> str:
        query: Params = {
            "container": container,
            "previous": str(previous).lower(),
            "tailLines": LOG_LINES,
            "limitBytes": _MOST_LOG_BYTES,
        }
        path = f"{PODS.path('v1', namespace)}/{quote(pod, safe='')}/log"
        return self.client.request("GET", path, params=query, timeout=_LOG_SECONDS).data.decode(
            errors="replace"
        )


def _query(labels: str, fields: str) -> Params:
    return {name: each for name, each in (("labelSelector", labels), ("fieldSelector", fields)) if each}
