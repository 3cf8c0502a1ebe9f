from dev.control_plane import NODES
from dev.nvml import h100s
from dev.writes import write_labels
from tests.support.live_cluster import eventually
from tests.support.live_release import one_lost


def test_it_starts_without_a_driver_and_lets_go_of_one_that_leaves(cluster, release, gpu_node):
    agent = release.agent()
    assert "libnvidia-ml.so.1" in gpu_node.wait_for_health("Unknown")["message"]

    gpu_node.load_driver(h100s(8))
    gpu_node.wait_for_health("True")
    assert cluster.labels(gpu_node.name)["gpuwarden.dev/gpu.count"] == "8"
    assert "/run/nvidia/driver" in cluster.shell(agent, "cat /proc/mounts")

    # A probe may have the library open for a moment, and the driver container tries again as well.
    gpu_node.shell(
        "for try in 1 2 3 4 5 6 7 8; do umount /run/nvidia/driver && exit; sleep 0.7; done; exit 1"
    )
    assert "/run/nvidia/driver" not in cluster.shell(agent, "cat /proc/mounts")
    gpu_node.wait_for_health("Unknown")
    assert release.agent()["status"]["containerStatuses"][0]["restartCount"] == 0


def test_the_condition_follows_a_fault(cluster, gpu_node):
    gpu_node.load_driver(h100s(8))
    gpu_node.wait_for_health("True")

    gpu_node.set_gpus(one_lost())
    assert "GPU-5a7d0000-0000-4000-8000-000000000003" in gpu_node.wait_for_health("False")["message"]
    assert cluster.labels(gpu_node.name)["gpuwarden.dev/healthy"] == "false"
    assert cluster.condition(gpu_node.name, "Ready")["status"] == "True"
    events = ("get", "events", "-n", "default", f"--field-selector=involvedObject.name={gpu_node.name}")
    eventually(lambda: "GPUHealthy is False" in cluster.kubectl(*events), "the Event")

    gpu_node.set_gpus(h100s(8))
    gpu_node.wait_for_health("True")
    assert cluster.labels(gpu_node.name)["gpuwarden.dev/healthy"] == "true"


def test_an_xid_fails_the_node_until_it_is_released(cluster, gpu_node):
    gpus = h100s(8)
    gpu_node.load_driver(gpus)
    gpu_node.wait_for_health("True")

    gpu_node.log_xid(gpus[0], 31)
    gpu_node.log_xid(gpus[1], 48)
    message = gpu_node.wait_for_health("False")["message"]
    assert message.startswith("GPU 1 ") and "Xid 48" in message and "Xid 31" not in message

    cluster.gpuwarden("release", gpu_node.name, "--yes")
    gpu_node.wait_for_health("True")
    assert "gpuwarden.dev/failure" not in cluster.labels(gpu_node.name)


def test_an_agents_token_is_refused_on_another_node(cluster, release, node):
    token = cluster.shell(release.agent(), "cat /var/run/secrets/kubernetes.io/serviceaccount/token")
    agent = cluster.client_with(token)
    change = {"gpuwarden.dev/gpu.memory": "1"}
    with cluster.created(NODES, {"metadata": {"name": "gpuwarden-e2e-other"}}) as other:
        refused = write_labels(agent, other, change, subresource="status")
    assert refused.status == 403
    assert f"an agent may write only its own node, and this token is bound to {node}" in refused.message
    assert write_labels(agent, node, change, subresource="status").status == 200
