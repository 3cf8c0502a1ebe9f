"""The pod that proves that a container can get a GPU from the plugin and compute on it.

It has the name, label and shape of NVIDIA's, so that either validator replaces the other's.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from kubeio.client import Client
from kubeio.errors import ApiError
from kubeio.objects import Json

log = logging.getLogger(__name__)

_APP = "nvidia-device-plugin-validator"
_VALIDATOR = "nvidia-operator-validator"
# With these the validator's DaemonSet would take the pod for one of its own.
_SELECTOR_LABELS = ("app", "app.kubernetes.io/part-of")
_GPU_TOLERATION = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}


@dataclass(frozen=True)
class ValidationPod:
    namespace: str
    node: str
    image: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: Sequence[str] = ()
    runtime_class: str | None = None

    @property
    def pods(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/pods"

    def start(self, client: Client, resource: str) -> str:
        """Replaces this node's earlier pods by a new one, and returns its name."""
        daemon_set = client.find(f"/apis/apps/v1/namespaces/{self.namespace}/daemonsets/{_VALIDATOR}")
        if daemon_set is None:
            log.warning(f"there is no DaemonSet {_VALIDATOR}, so the workload gets no owner")
        self.remove(client)
        return str(client.create(self.pods, self._manifest(resource, daemon_set or {}))["metadata"]["name"])

    def remove(self, client: Client) -> None:
        # One by one, because the validator's account may lack `deletecollection`.
        selectors = {"labelSelector": f"app={_APP}", "fieldSelector": f"spec.nodeName={self.node}"}
        for pod in client.items(self.pods, selectors):
            try:
                client.delete(f"{self.pods}/{pod['metadata']['name']}", {"gracePeriodSeconds": 0})
            except ApiError as error:
                if error.status != 404:
                    raise

    def _manifest(self, resource: str, daemon_set: Json) -> Json:
        template = daemon_set.get("spec", {}).get("template", {})
        inherited = template.get("metadata", {})
        labels = {
            key: value for key, value in inherited.get("labels", {}).items() if key not in _SELECTOR_LABELS
        }
        one_gpu = {resource: "1"}
        compute = self._container("plugin-validation", "vectorAdd")
        compute["resources"] = {"limits": one_gpu, "requests": one_gpu}
        finish = self._container(_APP, "echo the GPU workload has passed")
        finish["securityContext"]["readOnlyRootFilesystem"] = True
        return {
            "metadata": {
                "generateName": f"{_APP}-",
                "labels": {**labels, "app": _APP},
                "annotations": inherited.get("annotations"),
                "ownerReferences": daemon_set.get("metadata", {}).get("ownerReferences"),
            },
            "spec": {
                "nodeName": self.node,
                "restartPolicy": "OnFailure",
                "serviceAccountName": _VALIDATOR,
                "runtimeClassName": self.runtime_class,
                "imagePullSecrets": [{"name": name} for name in self.pull_secrets],
                "tolerations": template.get("spec", {}).get("tolerations", [_GPU_TOLERATION]),
                "initContainers": [compute],
                "containers": [finish],
            },
        }

    def _container(self, name: str, script: str) -> Json:
        return {
            "name": name,
            "image": self.image,
            "imagePullPolicy": self.pull_policy,
            "command": ["sh", "-c"],
            "args": [script],
            "securityContext": {"allowPrivilegeEscalation": False},
        }


def describe(pod: Json) -> str:
    """The pod's phase, with whatever the kubelet has said about why it is not further."""
    status = pod.get("status", {})
    causes = [status.get("reason"), status.get("message")]
    for container in status.get("initContainerStatuses", ()):
        state = container.get("state", {})
        causes.append(state.get("waiting", {}).get("reason"))
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated") or {}
        if ended.get("exitCode"):
            causes.append(f"vectorAdd exited with {ended['exitCode']}")
    why = "; ".join(filter(None, causes))
    phase = f"the pod {pod['metadata']['name']} is {status.get('phase', 'Pending')}"
    return f"{phase} ({why})" if why else phase
