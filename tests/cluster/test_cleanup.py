"""`gpuwarden cleanup`, on what a real agent wrote."""

import io
import subprocess

import pytest
from rich.console import Console

from dev.agent import LocalAgent, agent_account
from dev.control_plane import NODES
from dev.demo import gpu_failure
from dev.nvml import Mig, h100s
from dev.operator_objects import existing
from dev.tools import own_command
from gpuwarden.actions.cleanup import clean, remaining_agent
from gpuwarden.sources.cluster import ClusterSource
from gpuwarden.sources.find_installation import Installation
from kubeio.client import Client
from tests.support.gpu_agent import FAST, labels, patch_metadata, patch_status, set_labels

OTHERS = {
    "nvidia.com/gpu.deploy.driver": "true",
    "nvidia.com/mig.config": "all-1g.10gb",
    "gpuwarden.dev/pool": "a",
}
HERE = "--namespace=gpuwarden-dev"
NFD = "nfd.node.kubernetes.io/feature-labels"
READ = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list"]}
WRITE = {"apiGroups": [""], "resources": ["nodes/status"], "verbs": ["patch"]}


@pytest.fixture(scope="module")
def account(own_plane):
    return agent_account(own_plane)


@pytest.fixture
def agent(own_plane, account, tmp_path):
    with LocalAgent(own_plane, account, tmp_path, OTHERS) as agent:
        patch_status(agent, conditions=[{"type": "Ready", "status": "True"}])
        agent.nvml.write(h100s(2, mig=1, instances=[Mig()]))
        agent.start(*FAST, "--publish-gfd-labels", "--mig-strategy=mixed")
        agent.wait_for("True")
        agent.stop()
        yield agent


def cleanup(kubeconfig, *flags):
    command = [own_command("gpuwarden"), "cleanup", f"--kubeconfig={kubeconfig}", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done


def test_it_removes_all_that_the_agent_wrote_and_nothing_else(agent):
    plane = agent.plane
    plane.create_node({"cpu": "only"})
    listed = agent.node()["metadata"]["annotations"]["gpuwarden.dev/owned-labels"]
    kept = {NFD: "nvidia.com/gpu.count", "note": "kept"}
    tampered = {"gpuwarden.dev/owned-labels": ",".join([listed, *OTHERS])}
    patch_metadata(agent, annotations=kept | tampered)
    before = agent.node()

    dry = cleanup(plane.kubeconfig, "--dry-run")
    assert (dry.returncode, agent.node()) == (0, before)
    assert dry.stdout.startswith(f"{agent.node_name}: labels gpuwarden.dev/gpu.count, ")
    assert dry.stdout.endswith("conditions GPUHealthy, GPUOperandsStuck\nWould clean 1 node.\n")

    done = cleanup(plane.service_account("gpuwarden-dev", "cleaner", [READ, WRITE]))
    assert (done.returncode, done.stdout) == (0, dry.stdout.replace("Would clean", "Cleaned"))
    after = agent.node()
    assert after["metadata"]["labels"] == {**OTHERS, "nvidia.com/gpu.count": "2"}
    assert after["metadata"]["annotations"] == kept
    assert [condition["type"] for condition in after["status"]["conditions"]] == ["Ready"]
    assert cleanup(plane.kubeconfig).stdout == "Cleaned 0 nodes.\n"


def test_a_label_that_nfd_adopts_after_the_list_stays(agent):
    listed = agent.plane.admin.get(f"{NODES}/{agent.node_name}")
    patch_metadata(agent, annotations={NFD: "nvidia.com/gpu.count"})
    clean(Client(str(agent.plane.kubeconfig)), listed, False, False)
    assert labels(agent) == {**OTHERS, "nvidia.com/gpu.count": "2"}


def test_a_label_that_an_admin_has_edited_stays(agent):
    set_labels(agent, {"nvidia.com/gpu.count": "1"})
    assert cleanup(agent.plane.kubeconfig).returncode == 0
    assert labels(agent) == {**OTHERS, "nvidia.com/gpu.count": "1"}


def test_it_waits_for_agents_to_be_gone_and_for_a_vgpu_change_to_end(agent):
    plane, pods = agent.plane, "/api/v1/namespaces/gpuwarden-dev/pods"
    marks = {"app.kubernetes.io/name": "gpuwarden", "app.kubernetes.io/component": "agent"}
    spec = {"serviceAccountName": "agent", "containers": [{"name": "agent", "image": "gpuwarden"}]}
    plane.admin.create(pods, {"metadata": {"name": "agent-x", "labels": marks}, "spec": spec})
    refused = cleanup(plane.kubeconfig, HERE)
    plane.admin.delete(f"{pods}/agent-x")
    assert refused.returncode == 1 and "gpuwarden-dev/agent-x" in refused.stderr

    set_labels(agent, {"nvidia.com/vgpu.config.state": "pending"})
    skipped = cleanup(plane.kubeconfig)
    assert skipped.returncode == 1 and f"{agent.node_name}: not cleaned" in skipped.stderr
    assert agent.condition()
    assert (cleanup(plane.kubeconfig, "--force").returncode, agent.condition()) == (0, {})


@pytest.mark.parametrize("is_marked", [True, False], ids=["terminating", "orphaned"])
def test_it_waits_for_an_agent_that_is_on_its_way_out(own_plane, account, is_marked):
    path = "/api/v1/namespaces/gpuwarden-dev/pods"
    marks = {"app.kubernetes.io/name": "gpuwarden", "app.kubernetes.io/component": "agent"}
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "uninstalled", "uid": "1"}
    metadata = {"name": "agent-y", "labels": marks, "ownerReferences": [] if is_marked else [owner]}
    spec = {
        "serviceAccountName": "agent",
        "nodeName": "any",
        "containers": [{"name": "agent", "image": "gpuwarden"}],
    }
    own_plane.admin.create(path, {"metadata": metadata, "spec": spec})
    if is_marked:
        own_plane.admin.delete(f"{path}/agent-y")
    assert "gpuwarden-dev/agent-y" in cleanup(own_plane.kubeconfig, "--wait=0", HERE).stderr

    def kubelet_ends_it(_count):
        own_plane.admin.delete(f"{path}/agent-y", {"gracePeriodSeconds": 0})

    installation = Installation(ClusterSource(own_plane.admin), "gpuwarden-dev")
    assert remaining_agent(own_plane.admin, installation, 600, kubelet_ends_it) is None


@pytest.mark.parametrize(
    "state",
    [
        {"nvidia.com/cc.mode": "on", "nvidia.com/cc.mode.state": "off"},
        {"nvidia.com/vgpu.config.state": "rebooting"},
    ],
)
def test_it_holds_back_whenever_the_agent_would(own_plane, state):
    with existing(
        own_plane,
        NODES,
        {"metadata": {"name": "changing", "labels": {"gpuwarden.dev/healthy": "true", **state}}},
    ):
        assert "changing: not cleaned" in cleanup(own_plane.kubeconfig).stderr
        assert "gpuwarden.dev/healthy" in own_plane.labels("changing")


def test_missing_rights_or_a_missing_kubeconfig_are_one_line(agent):
    denied = cleanup(agent.plane.service_account("gpuwarden-dev", "reader", [READ]), "--force")
    assert (denied.returncode, denied.stderr.count("\n")) == (2, 2)
    assert denied.stderr.startswith("Context local, at https://")
    assert "nodes/status" in denied.stderr
    missing = cleanup(agent.folder / "none")
    assert (missing.returncode, missing.stderr.count("\n")) == (2, 1)


def test_the_demo_scene_owns_up_to_the_stand_in_and_leaves_nothing(own_plane):
    output = io.StringIO()
    gpu_failure.play(own_plane, Console(file=output, width=200))
    assert "stand-ins" in output.getvalue() and "GPUHealthy=False" in output.getvalue()
    assert cleanup(own_plane.kubeconfig, "--dry-run").stdout == "Would clean 0 nodes.\n"
