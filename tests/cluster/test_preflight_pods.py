"""On a failed node, the real check and the real agent stop only the pods that hold a failed GPU."""

import asyncio
import json
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import grpc
import pytest

from dev.agent import LocalAgent, agent_account
from dev.nvml import GPU_IS_LOST, Mig, h100s
from dev.processes import wait_until
from dev.tools import own_command
from dev.verdicts import answering, verdict
from nodeagent.monitor.pod_resources import PodResources
from tests.support.gpu_agent import samples, wait_for_verdict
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
        assert code == 42 and "Xid 48" in message and "this pod because it holds GPU 1 (" in message
        code, message = check("neighbour")
        assert code == 0 and message.startswith("passing on a failed node, as it holds only GPU 0,")
        wait_until(lambda: preflight(agent.url, tmp_path)[0] == 42, "a check without a pod's name to stop")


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


def test_a_crowd_of_checks_shares_the_kubelets_answer(agent, monkeypatch):
    async def crowd():
        client = PodResources(str(agent.kubelet_socket))
        return await asyncio.gather(*(client.devices(("jobs", "gke")) for _ in range(80)))

    calls = []
    monkeypatch.setattr("nodeagent.monitor.pod_resources._ANSWER_SECONDS", 600)
    with kubelet(agent.kubelet_socket, lambda _: calls.append(1) or LIST):
        assert {devices[0].id for devices in asyncio.run(crowd())} == {"nvidia7/vgpu0"}
    assert len(calls) == 1


def waits(agent, name):
    return ask_once(agent, name + "&waiting=1")


def test_pods_that_wait_are_counted_once_each_until_they_may_start(agent):
    def counted(*names):
        for name in names:
            waits(agent, name)
        return samples(agent, "gpuwarden_agent_preflight_waiting_pods")

    pods = [LIST]
    with kubelet(agent.kubelet_socket, lambda _: pods[0]):
        assert not ask(agent, "on-the-xid")["mayStart"]
        assert counted() == [0]
        wait_until(
            lambda: counted("on-the-xid", "neighbour", "mig-of-the-xid", "on-the-xid") == [2], "two pods"
        )
        pods[0] = listed_pod("jobs", "on-the-xid", PODS["neighbour"][1])
        ask(agent, "another")
        wait_until(lambda: waits(agent, "on-the-xid")["mayStart"], "the pod to be let go")
        assert counted("mig-of-the-xid") == [1]


@pytest.mark.parametrize("is_refusing", [False, True])
def test_pods_that_wait_ask_the_kubelet_once_in_10_s_between_them(agent, is_refusing):
    def answer(context):
        calls.append(1)
        return context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rate limit") if is_refusing else LIST

    calls, names = [], ["on-the-xid", "gke-on-the-xid", "not-listed"]
    with kubelet(agent.kubelet_socket, answer):
        began = time.monotonic()
        for name in names:
            waits(agent, name)
        assert not any(waits(agent, name)["mayStart"] for name in names * 10)
        assert len(calls) <= 3 + (time.monotonic() - began) // 10 * 3


def test_an_earlier_answer_of_the_kubelet_starts_no_namesake(agent):
    on_the_xid = listed_pod("jobs", "train-0", PODS["on-the-xid"][1])
    pods = [on_the_xid]
    with kubelet(agent.kubelet_socket, lambda _: pods[0]):
        assert not waits(agent, "train-0")["mayStart"]
        pods[0] = listed_pod("jobs", "train-0", PODS["neighbour"][1])
        assert ask(agent, "train-0")["mayStart"]
        pods[0] = on_the_xid
        assert not waits(agent, "train-0")["mayStart"]


def test_a_restarted_agent_lets_no_waiting_pod_onto_a_failed_gpu(agent):
    def answered():
        answer = json.loads(agent.get("/verdict?namespace=jobs&pod=on-the-xid&waiting=1"))
        assert answer["verdict"] == "not-ready" or not answer["pod"]["mayStart"]
        return "it holds GPU 1" in answer.get("pod", {}).get("message", "")

    agent.stop()
    (agent.folder / "state/xids.json").unlink()
    agent.nvml.kmsg.write_text("")
    with kubelet(agent.kubelet_socket, lambda _: LIST):
        agent.start("--interval=1")
        agent.process.wait_until(answered, "the first probe")


def test_an_agent_that_knows_no_pods_or_fails_the_second_request_still_stops_the_pod(tmp_path):
    def is_stopped(second):
        with answering(verdict("failed", "lost"), second) as url:
            return preflight(url, tmp_path, POD_NAMESPACE="jobs", POD_NAME="neighbour")[0] == 42

    wait_until(lambda: is_stopped(verdict("failed", "lost")) and is_stopped(b"<html>"), "answers in time")


def test_a_fault_of_the_whole_node_stops_every_pod(agent):
    agent.nvml.log("nvidia-nvswitch1: SXid (PCI:0000:0c:00.0): 20034, Fatal, Link 21 LTSSM Fault Up")
    wait_for_verdict(agent, "failed", "SXid 20034")
    with kubelet(agent.kubelet_socket, lambda _: LIST):
        assert ask(agent, "neighbour")["message"] == "no GPU of the node is known to be sound"
