"""Where the real scheduler puts the chart's pods."""

from dev.chart import render
from dev.control_plane import NODES
from tests.support.charts import one
from tests.support.scheduler import placed, running, schedulable_node


def test_an_upgraded_controller_stays_off_the_gpu_node_whose_repair_would_wait_for_it(own_plane):
    template = one(render(), "Deployment", "gpuwarden-controller")["spec"]["template"]
    own_plane.ensure_account("gpuwarden", "gpuwarden-controller")
    own_plane.create_node({"kubernetes.io/hostname": "cpu"}, "cpu")
    own_plane.create_node({"kubernetes.io/hostname": "gpu", "nvidia.com/gpu.present": "true"}, "gpu")
    schedulable_node(own_plane, name="cpu", gpus=0)
    schedulable_node(own_plane, name="gpu")
    small = {"cpu": "2", "memory": "4Gi"}
    own_plane.admin.patch(f"{NODES}/cpu/status", {"status": {"capacity": small, "allocatable": small}})

    def node_of(revision):
        labels = template["metadata"]["labels"] | {"pod-template-hash": revision}
        pod = {"metadata": {"name": revision, "labels": labels}, "spec": template["spec"]}
        return placed(own_plane, "gpuwarden", pod)["spec"]["nodeName"]

    with running(own_plane, "kube-scheduler"):
        assert [node_of(revision) for revision in ("first", "second", "third")] == ["cpu", "cpu", "cpu"]
