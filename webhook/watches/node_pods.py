"""Reads which GPU pods run on a node, within a deadline. They are too many to watch."""

from functools import partial

from gpuconfig.gpu_pods import Allocator, allocator_of, is_operands
from kubeio.client import Client
from kubeio.errors import ApiError, KubeError
from kubeio.objects import listed
from webhook.watches.following import OBJECT_NAME, TimedReads, client_or_none


class NodePods:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._client: Client | None = None
        self._readers = TimedReads("node-pods")

    def start(self) -> None:
        """Call it after the fork."""
        self._client = client_or_none("changes under running GPU pods draw no warning", self._seconds)

    def gpu_pods_on(self, node: str, spent: float = 0) -> tuple[dict[str, Allocator], str]:
        """By name, and why they are not known if they are not. `spent` comes off the deadline."""
        if self._client is None or not OBJECT_NAME.fullmatch(node):
            return {}, ""
        try:
            return self._readers.within(self._seconds - spent, partial(_read, self._client, node)), ""
        except TimeoutError:
            return {}, f"its pods could not be listed within {self._seconds:g} s"
        except KubeError as error:
            is_forbidden = isinstance(error, ApiError) and error.status == 403
            return (
                {},
                "gpuwarden may not list pods" if is_forbidden else f"its pods could not be listed: {error}",
            )


def _read(client: Client, node: str) -> dict[str, Allocator]:
    # From the API server's cache, which has an index by node. From etcd it would read every pod.
    answer = client.get("/api/v1/pods", {"fieldSelector": f"spec.nodeName={node}", "resourceVersion": "0"})
    return {
        f"{pod['metadata']['namespace']}/{pod['metadata']['name']}": allocator
        for pod in listed(answer, "items")
        if (allocator := allocator_of(pod)) and not is_operands(pod)
    }
