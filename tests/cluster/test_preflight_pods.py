"""On a failed node, the real check and the real agent stop only the pods that hold a failed GPU."""

import json
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from dev.agent import LocalAgent, agent_account
from dev.nvml import GPU_IS_LOST, Mig, h100s
from dev.tools import own_command
from dev.verdicts import answering, verdict
from tests.support.gpu_agent import wait_for_verdict
from tests.support.pod_resources import claimed_device, kubelet, listed_pod, plugin_devices

GPU = "GPU-5a7d0000-0000-4000-8000-00000000000"
MIG = "MIG-5a7d0000-0000-4000-8000-000000000"
# GPU 1 has an Xid, GPU 2 is lost, and the device files of GPUs 3 and 4 are numbered 7 and 1.
PODS = {
    "neighbour": (True, plugin_devices("nvidia.com/gpu", GPU + "0")),
    "on-the-xid": (False, plugin_devices("nvidia.com/gpu", GPU + "0", GPU + "1")),
    "on-the-lost-one": (False, plugin_devices("nvidia.com/gpu", GPU + "2")),
    "share": (True, plugin_devices("nvidia.com/gpu.shared", GPU + "0::3")),
    "share-of-the-xid": (False, plugin_devices("volcano.sh/vgpu-number", GPU + "1-3")),
    "share-that-a-scheduler-may-have-moved": (False, plugin_devices("volcano.sh/vgpu-number", GPU + "0-3")),
    "mig": (True, plugin_devices("nvidia.com/mig-1g.10gb", MIG + "401")),
    "mig-of-the-xid": (False, plugin_devices("nvidia.com/mig-1g.10gb", MIG + "201")),
    "unknown-mig": (False, plugin_devices("nvidia.com/mig-1g.10gb", MIG + "999")),
    "gke": (True, plugin_devices("nvidia.com/gpu", "nvidia7/vgpu0")),
    "gke-on-the-xid": (False, plugin_devices("nvidia.com/gpu", "nvidia4")),
    "dra": (True, claimed_device("gpu.nvidia.com", "gpu-7-mig-19-0-1")),
    "dra-on-the-xid": (False, claimed_device("gpu.nvidia.com", "gpu-4")),
    "dra-whose-number-is-the-xids-index": (True, claimed_device("gpu.nvidia.com", "gpu-1")),
    "with-a-nic": (
        True,
        plugin_devices("nvidia.com/gpu", GPU + "0") + plugin_devices("nvidia.com/hostdev", "x"),
    ),
    "odd-id": (False, plugin_devices("nvidia.com/gpu", GPU + "0", "seven")),
    "no-gpu": (False, plugin_devices("rdma/ib", "0")),
}
LIST = b"".join(listed_pod("jobs", name, b"", devices) for name, (_, devices) in PODS.items())


@pytest.fixture(scope="module")
def agent(plane):
    # Not pytest's folder, whose path may be too long for a socket.
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalAgent(plane, agent_account(plane), Path(folder)) as agent,
    ):
        gpus = h100s(5, mig=1, instances=[Mig()])
        gpus[1].minor, gpus[3].minor, gpus[4].minor = 4, 7, 1
        agent.nvml.write(gpus)
        agent.start("--interval=1")
        agent.wait_for("True")
        agent.nvml.xid(gpus[1], 48)
        gpus[2].handle = GPU_IS_LOST
        agent.nvml.write(gpus)
        agent.wait_for("False", "GPULost")
        yield agent
        assert "Traceback" not in agent.process.output()


def ask_once(agent, name, namespace="jobs"):
    answer = json.loads(agent.get(f"/verdict?namespace={namespace}&pod={name}"))
    assert answer["verdict"] == "failed", "which is all that an older check reads"
    return answer["pod"]


def ask(agent, *pod):
    """Again if the kubelet was too slow, as on a busy machine."""

    def answered():
        answer = ask_once(agent, *pod)
        return None if "nothing within" in answer["message"] else answer

    return agent.process.wait_until(answered, "an answer in time")


def preflight(url, tmp_path, **pod):
    env = {"GPUWARDEN_AGENT_URL": url, "GPUWARDEN_TERMINATION_LOG": str(tmp_path / "message"), **pod}
    code = subprocess.run(
        [own_command("gpuwarden-agent"), "preflight"], env=env, capture_output=True
    ).returncode
    return code, (tmp_path / "message").read_text()


def test_each_kind_of_device_is_traced_to_its_gpu(agent):
    with kubelet(agent.kubelet_socket, lambda _: LIST):
        assert {name: ask(agent, name)["mayStart"] for name in PODS} == {n: p[0] for n, p in PODS.items()}
        assert not ask(agent, "neighbour", "elsewhere")["mayStart"]


def test_the_check_stops_one_pod_and_passes_its_neighbour(agent, tmp_path):
    def check(name):
        def answered():
            result = preflight(agent.url, tmp_path, POD_NAMESPACE="jobs", POD_NAME=name)
            return result if "it holds" in result[1] else None

        return agent.process.wait_until(answered, "an answer in time")

    with kubelet(agent.kubelet_socket, lambda _: LIST):
        code, message = check("on-the-xid")
        assert code == 42 and "Xid 48" in message and "stopped because it holds GPU 1 (" in message
        code, message = check("neighbour")
        assert code == 0 and message.startswith("passing on a failed node, as it holds only GPU 0,")
        assert preflight(agent.url, tmp_path)[0] == 42, "a check that does not name its pod"


def test_without_an_answer_from_the_kubelet_every_pod_is_stopped(agent):
    def refused():
        pod = ask_once(agent, "neighbour")
        return not pod["mayStart"] and "the kubelet did not say" in pod["message"]

    done = threading.Event()
    assert refused()
    for answer in (
        lambda context: context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rate limit"),
        lambda _: b"\xff\xff",
        lambda _: done.wait(60) and LIST,
    ):
        with kubelet(agent.kubelet_socket, answer):
            assert refused()
    done.set()


def test_a_crowd_of_checks_shares_the_kubelets_answers(agent):
    calls = []
    with kubelet(agent.kubelet_socket, lambda _: calls.append(1) or LIST), ThreadPoolExecutor(40) as pool:
        assert all(pod["mayStart"] for pod in list(pool.map(lambda _: ask(agent, "neighbour"), range(80))))
    assert len(calls) < 60


def test_an_agent_that_knows_no_pods_or_fails_the_second_request_still_stops_the_pod(tmp_path):
    for second in (verdict("failed", "lost"), b"<html>"):
        with answering(verdict("failed", "lost"), second) as url:
            assert preflight(url, tmp_path, POD_NAMESPACE="jobs", POD_NAME="neighbour")[0] == 42


def test_a_fault_of_the_whole_node_stops_every_pod(agent):
    agent.nvml.log("nvidia-nvswitch1: SXid (PCI:0000:0c:00.0): 20034, Fatal, Link 21 LTSSM Fault Up")
    wait_for_verdict(agent, "failed", "SXid 20034")
    with kubelet(agent.kubelet_socket, lambda _: LIST):
        assert ask(agent, "neighbour")["message"] == "no GPU of the node is known to be sound"
