"""Users' GPU pods on a node with a failed GPU."""

from dev.control_plane import NODES
from dev.nvml import h100s
from tests.support.live_cluster import eventually
from tests.support.live_jobs import REQUIRED, avoided
from tests.support.live_release import LOST, one_lost

FAILURE = "gpuwarden.dev/failure"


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
