"""A Job of 24 pods on two nodes of 8 GPUs, under the real scheduler, Job controller, webhook and agent."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from dev.agent import LocalAgent, agent_account
from dev.control_plane import NODES
from dev.controller import LocalController, enforcing
from dev.nvml import h100s
from dev.operand_pods import gpu_pod
from dev.operator_objects import CONTAINER_NODE
from dev.processes import wait_until
from dev.verdicts import answering, verdict
from dev.webhook import guarded
from tests.support.charts import webhooks_rights
from tests.support.children import children_run_first
from tests.support.controller import DAEMON_SETS, TOLERANT, daemon_set
from tests.support.fleet import gpuwarden
from tests.support.job_kubelet import JobKubelet
from tests.support.operands import PATIENT_PREFLIGHT
from tests.support.pod_admission import opted_in
from tests.support.pod_resources import kubelet
from tests.support.scheduler import running, schedulable_node

ONE_GPU = "NVRM: Xid (PCI:0000:13:00): 48, pid=1, name=python"
WHOLE_NODE = "nvidia-nvswitch0: SXid (PCI:0000:c3:00.0): 20034, Fatal, Link 30 LTSSM Fault Up"


@pytest.fixture(scope="module")
def plane(own_plane):
    own_plane.ensure_account("gpu-operator")
    own_plane.admin.create(DAEMON_SETS, daemon_set("driver", TOLERANT[:1]))
    with (
        guarded(own_plane, {}, kubeconfig=webhooks_rights(own_plane)),
        running(own_plane, "kube-scheduler"),
        running(own_plane, "kube-controller-manager", "--controllers=job"),
    ):
        yield own_plane


@pytest.mark.parametrize("is_enforced", [False, True], ids=["default", "enforce"])
@pytest.mark.parametrize(("fault", "held_up"), [(ONE_GPU, 1), (WHOLE_NODE, 8)], ids=["one GPU", "whole node"])
def test_the_job_loses_no_pod(plane, fault, held_up, is_enforced):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        agent = stack.enter_context(LocalAgent(plane, agent_account(plane), folder, CONTAINER_NODE))
        failed, sound = schedulable_node(plane, name=agent.node_name), schedulable_node(plane)
        stack.callback(plane.admin.delete, f"{NODES}/{sound}")
        agent.nvml.write(h100s(8))
        agent.start("--interval=5")
        agent.wait_for("True")
        agent.nvml.log(fault)
        agent.wait_for("False")

        team = opted_in(plane)
        urls = {failed: agent.url, sound: stack.enter_context(answering(verdict("healthy", node=sound)))}
        stack.enter_context(children_run_first(PATIENT_PREFLIGHT))
        nodes = stack.enter_context(JobKubelet(plane, team, urls, h100s(8)))
        stack.enter_context(kubelet(agent.kubelet_socket, nodes.listed))
        template = {"spec": gpu_pod({"limits": {"nvidia.com/gpu": 1}}, restartPolicy="Never")["spec"]}
        spec = {"completions": 24, "parallelism": 24, "template": template}
        jobs = f"/apis/batch/v1/namespaces/{team}/jobs"
        plane.admin.create(jobs, {"metadata": {"name": "train"}, "spec": spec})

        def counts():
            nodes.step()
            status = plane.admin.get(f"{jobs}/train")["status"]
            assert not status.get("failed")
            return status.get("succeeded", 0), status.get("active", 0)

        nodes.lets_pods_end = False
        wait_until(lambda: counts() and len(nodes.landed_on) == 16, "both nodes to be full", timeout=180)
        if is_enforced:
            stack.enter_context(LocalController(plane, enforcing(quarantine={"afterSeconds": 0})))
            wait_until(lambda: agent.node()["spec"].get("unschedulable"), "the node to be closed")
        nodes.lets_pods_end = True
        wait_until(lambda: counts() == (24 - held_up, held_up), "every other pod to end", timeout=180)
        if is_enforced:
            assert nodes.landed_on.count(failed) == 8

        assert gpuwarden("release", failed, "--wait=120", kubeconfig=plane.kubeconfig).exit_code == 0
        wait_until(lambda: counts() == (24, 0), "the waiting pods to run", timeout=180)
        assert len(nodes.landed_on) == 24 and not agent.node()["spec"].get("unschedulable")
