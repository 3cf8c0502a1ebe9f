"""Users' GPU pods on a real kubelet."""

from tests.support.live_cluster import eventually, is_ready

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class Jobs:
    """Pods that pass Pod Security `restricted`, in a namespace that has opted in."""

    def __init__(self, cluster, namespace, image):
        self._cluster = cluster
        self._pods = f"/api/v1/namespaces/{namespace}/pods"
        self._image = image

    def create(self, name, gpus, params=None, **more):
        container = {
            "name": "train",
            "image": self._image,
            "command": ["sleep", "infinity"],
            "resources": {"limits": {"nvidia.com/gpu": gpus} if gpus else {}},
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
        security = {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}}
        spec = {"containers": [container], "terminationGracePeriodSeconds": 1, "securityContext": security}
        return self._cluster.admin.create(
            self._pods, {"metadata": {"name": name}, "spec": spec | more}, params
        )

    def get(self, name):
        return self._cluster.admin.get(f"{self._pods}/{name}")

    def ungate(self, name):
        self._cluster.admin.patch(f"{self._pods}/{name}", {"spec": {"schedulingGates": None}})

    def running(self, name):
        return eventually(lambda: is_ready(pod := self.get(name)) and pod, f"the pod {name} to run")

    def preflight(self, name):
        """How the pod's check ended."""

        def ended():
            for status in self.get(name)["status"].get("initContainerStatuses", ()):
                return status["state"].get("terminated") or status["lastState"].get("terminated")
            return None

        return eventually(ended, f"the preflight of {name} to end")

    def await_avoided(self, *ids):
        """Until several new pods in a row, and so most likely every replica's, avoid just these failures."""
        eventually(
            lambda: all(avoided(self.create("dry", 1, {"dryRun": "All"})) == set(ids) for _ in range(10)),
            "the webhook to see the failures",
        )


def avoided(pod):
    required = pod["spec"].get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED, {})
    terms = required.get("nodeSelectorTerms", ())
    return {value for term in terms for each in term["matchExpressions"] for value in each["values"]}
