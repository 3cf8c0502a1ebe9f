"""Where objects come from: a cluster, or the files that kubectl saved."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import quote

from kubeio.client import Client
from kubeio.errors import ApiError, UnreachableError
from kubeio.objects import Json


@dataclass(frozen=True)
class Resource:
    kind: str
    plural: str
    group: str = ""
    versions: tuple[str, ...] = ("v1",)

    def path(self, version: str, namespace: str | None = None) -> str:
        root = f"/apis/{self.group}/{version}" if self.group else f"/api/{version}"
        return (
            f"{root}/namespaces/{quote(namespace, safe='')}/{self.plural}"
            if namespace
            else f"{root}/{self.plural}"
        )


NODES = Resource("Node", "nodes")
PODS = Resource("Pod", "pods")
NAMESPACES = Resource("Namespace", "namespaces")
CONFIG_MAPS = Resource("ConfigMap", "configmaps")
ACCOUNTS = Resource("ServiceAccount", "serviceaccounts")
DEPLOYMENTS = Resource("Deployment", "deployments", "apps")
DAEMON_SETS = Resource("DaemonSet", "daemonsets", "apps")
POLICIES = Resource("ClusterPolicy", "clusterpolicies", "nvidia.com")
NODE_POOLS = Resource("NodePool", "nodepools", "karpenter.sh", ("v1", "v1beta1"))
RESOURCES = (NODES, PODS, NAMESPACES, CONFIG_MAPS, ACCOUNTS, DEPLOYMENTS, DAEMON_SETS, POLICIES, NODE_POOLS)


class Source(Protocol):
    is_live: bool

    def items(
        self, resource: Resource, namespace: str | None = None, *, labels: str = "", fields: str = ""
    ) -> Iterator[Json]:
        """One at a time, so keep only what you need. `labels` and `fields` are selectors.

        A resource that the cluster does not have is empty. One that may not be read is an `ApiError`.
        """

    def named(self, resource: Resource, name: str) -> Json | None:
        """One object of a cluster-wide resource."""


class ClusterSource:
    is_live = True

    def __init__(self, client: Client) -> None:
        self.client = client

    def items(
        self, resource: Resource, namespace: str | None = None, *, labels: str = "", fields: str = ""
    ) -> Iterator[Json]:
        selectors = {
            name: each for name, each in (("labelSelector", labels), ("fieldSelector", fields)) if each
        }
        for version in resource.versions:
            try:
                for page in self.client.pages(resource.path(version, namespace), selectors):
                    if "items" not in page:
                        raise UnreachableError(f"{self.client.host} sent no list; is it an API server?")
                    yield from page.pop("items") or ()
                return
            except ApiError as error:
                if error.status != 404 or not resource.group:
                    raise

    def named(self, resource: Resource, name: str) -> Json | None:
        return self.client.find(f"{resource.path(resource.versions[0])}/{quote(name, safe='')}")
