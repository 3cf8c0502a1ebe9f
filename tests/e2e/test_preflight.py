"""Users' GPU pods on a node with a failed GPU."""

import pytest

from dev.control_plane import NODES
from dev.nvml import h100s
from tests.support.live_cluster import eventually, is_ready
from tests.support.live_release import LOST, one_lost

FAILURE = "gpuwarden.dev/failure"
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


@pytest.fixture
def jobs(cluster, gpu_node, stand_in_image):
    gpu_node.load_driver(h100s(8))
    gpu_node.wait_for_health("True")
    labels = {"gpuwarden.dev/preflight": "enabled", "pod-security.kubernetes.io/enforce": "restricted"}
    with cluster.namespace("gpuwarden-e2e-jobs", labels) as namespace:
        account = f"/api/v1/namespaces/{namespace}/serviceaccounts/default"
        eventually(lambda: cluster.admin.find(account), "the default account")
        yield Jobs(cluster, namespace, stand_in_image)


def test_a_pod_outlives_a_failure_and_a_kubelet_restart_and_a_new_one_stays_away(
    cluster, gpu_node, jobs, restart_kubelet
):
    other = {"metadata": {"name": "gpuwarden-e2e-failed", "labels": {FAILURE: "elsewhere"}}}
    with cluster.created(NODES, other):
        jobs.await_avoided("elsewhere")
        assert avoided(jobs.create("job", 1)) == {"elsewhere"}
    # The affinity of release 0.1.0. Its pod's end shows that the kubelet has judged its pods again.
    released = {"key": "gpuwarden.dev/healthy", "operator": "NotIn", "values": ["false"]}
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [released]}]}}}
    jobs.create("old", 0, affinity=affinity, nodeName=gpu_node.name)
    before = jobs.running("job")
    assert "the GPUs are healthy" in cluster.log(before, "gpuwarden-preflight")
    jobs.running("old")

    gpu_node.set_gpus(one_lost())
    gpu_node.wait_for_health("False")
    failure = cluster.labels(gpu_node.name)[FAILURE]
    restart_kubelet()

    eventually(lambda: jobs.get("old")["status"]["phase"] == "Failed", "the kubelet to end the old pod")
    jobs.create("later", 0, nodeName=gpu_node.name)
    jobs.running("later")
    after = jobs.running("job")
    (was,), (now,) = (pod["status"]["containerStatuses"] for pod in (before, after))
    assert (now["containerID"], now["restartCount"]) == (was["containerID"], 0)
    assert cluster.shell(after, "echo alive") == "alive\n"

    gpu_node.wait_for_offer()
    jobs.await_avoided(failure)
    jobs.create("new", 1)
    (scheduled,) = eventually(lambda: jobs.get("new")["status"].get("conditions"), "the scheduler")
    assert scheduled["reason"] == "Unschedulable" and "affinity" in scheduled["message"]

    gpu_node.set_gpus(h100s(8))
    assert jobs.running("new")["spec"]["nodeName"] == gpu_node.name


def test_the_pod_on_the_failed_gpu_is_stopped_and_its_neighbour_runs(cluster, gpu_node, jobs):
    """They wait from before the failure, so no affinity keeps them away. Between them they get every GPU."""
    names = ("first", "second")
    jobs.await_avoided()
    for name in names:
        jobs.create(name, 4, schedulingGates=[{"name": "example.com/queue"}])
    gpu_node.set_gpus(one_lost())
    gpu_node.wait_for_health("False")
    for name in names:
        jobs.ungate(name)

    ends = {name: jobs.preflight(name) for name in names}
    neighbour, stopped = sorted(names, key=lambda name: ends[name]["exitCode"])
    assert [ends[name]["exitCode"] for name in (neighbour, stopped)] == [0, 42], ends
    assert LOST in ends[stopped]["message"]

    def gpus_of(name):
        return cluster.shell(jobs.running(name), "echo $NVIDIA_VISIBLE_DEVICES").strip().split(",")

    assert len(gpus := gpus_of(neighbour)) == 4 and LOST not in gpus
    assert "the failure is elsewhere" in cluster.log(jobs.get(neighbour), "gpuwarden-preflight")
    assert jobs.get(stopped)["status"]["phase"] == "Pending"

    gpu_node.set_gpus(h100s(8))
    assert LOST in gpus_of(stopped)
