"""Users' GPU pods on a node with a failed GPU."""

from dev.nvml import h100s
from tests.support.live_cluster import eventually
from tests.support.live_jobs import REQUIRED
from tests.support.live_release import LOST, one_lost


def test_a_pod_outlives_a_failure_and_a_kubelet_restart(cluster, gpu_node, jobs, restart_kubelet):
    jobs.create("job", 1)
    # A required affinity. Its pod's end shows that the kubelet has judged its pods again.
    released = {"key": "gpuwarden.dev/healthy", "operator": "NotIn", "values": ["false"]}
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [released]}]}}}
    jobs.create("old", 0, affinity=affinity, nodeName=gpu_node.name)
    before = jobs.running("job")
    assert "the GPUs are healthy" in cluster.log(before, "gpuwarden-preflight")
    jobs.running("old")

    gpu_node.set_gpus(one_lost())
    gpu_node.wait_for_health("False")
    restart_kubelet()

    eventually(lambda: jobs.get("old")["status"]["phase"] == "Failed", "the kubelet to end the old pod")
    jobs.create("later", 0, nodeName=gpu_node.name)
    jobs.running("later")
    after = jobs.running("job")
    (was,), (now,) = (pod["status"]["containerStatuses"] for pod in (before, after))
    assert (now["containerID"], now["restartCount"]) == (was["containerID"], 0)
    assert cluster.shell(after, "echo alive") == "alive\n"

    gpu_node.wait_for_offer()


def test_the_pod_on_the_failed_gpu_waits_until_release_and_its_neighbour_runs(cluster, gpu_node, jobs):
    """Between them they get every GPU."""
    names = ("first", "second")
    gpu_node.log_xid(h100s(8)[3], 48)
    gpu_node.wait_for_health("False")
    for name in names:
        jobs.create(name, 4)

    def saying(words):
        return eventually(
            lambda: next((name for name in names if words in jobs.preflight_log(name)), None), words
        )

    def gpus_of(name):
        return cluster.shell(jobs.running(name), "echo $NVIDIA_VISIBLE_DEVICES").strip().split(",")

    neighbour, waiting = saying("the failure is elsewhere"), saying("This pod waits")
    assert len(gpus := gpus_of(neighbour)) == 4 and LOST not in gpus
    assert jobs.get(waiting)["status"]["phase"] == "Pending"

    cluster.gpuwarden("release", gpu_node.name, "--yes")
    assert LOST in gpus_of(waiting)
    (check,) = jobs.get(waiting)["status"]["initContainerStatuses"]
    assert (check["restartCount"], check["state"]["terminated"]["exitCode"]) == (0, 0)


def test_a_pod_on_the_hosts_network_is_checked(cluster, gpu_node, jobs):
    cluster.kubectl("label", "namespace", "gpuwarden-e2e-jobs", "pod-security.kubernetes.io/enforce-")
    jobs.create("on-host", 1, hostNetwork=True)
    jobs.running("on-host")
    assert "the GPUs are healthy" in jobs.preflight_log("on-host")
