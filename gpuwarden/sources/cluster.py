"""A cluster as a source of objects."""

from collections.abc import Iterator
from urllib.parse import quote

from gpuwarden.objects.kinds import PODS, Resource, Source
from kubeio.client import Client, Params
from kubeio.errors import ApiError, UnreachableError
from kubeio.objects import Json

LOG_LINES = 200
_MOST_LOG_BYTES = 256 * 2**10
_LOG_SECONDS = 5


class ClusterSource(Source):
    is_live = True

    def __init__(self, client: Client, *, may_lag: bool = False) -> None:
        """With `may_lag`, a list of one node's objects comes from the API server's cache.

        Without that, the server may read every pod of the cluster from etcd to find a dozen.
        """
        self.client = client
        self._may_lag = may_lag

    def items(
        self, resource: Resource, namespace: str | None = None, *, labels: str = "", fields: str = ""
    ) -> Iterator[Json]:
        query = {name: each for name, each in (("labelSelector", labels), ("fieldSelector", fields)) if each}
        for version in resource.versions:
            path = resource.path(version, namespace)
            try:
                is_cached = self._may_lag and "spec.nodeName=" in fields
                pages = [self.client.get(path, query | {"resourceVersion": "0"})] if is_cached else None
                for page in pages or self.client.pages(path, query):
                    if "items" not in page:
                        raise UnreachableError(f"{self.client.host} sent no list; is it an API server?")
                    yield from page.pop("items") or ()
                return
            except ApiError as error:
                if error.status != 404 or not resource.group:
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
