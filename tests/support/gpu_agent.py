"""Waiting for an agent, by what it has done and never by the clock."""

import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dev.agent import LocalAgent, agent_account
from dev.control_plane import NODES
from dev.nvml import h100s
from dev.processes import wait_until
from dev.tools import own_command
from kubeio.client import PatchType

FAST = ("--interval=0.1", "--settle=0.2")
PLUGIN = "nvidia.com/gpu.deploy.device-plugin"


@pytest.fixture(name="account", scope="module")
def account_fixture(plane):
    return agent_account(plane)


@pytest.fixture(name="agent")
def agent_fixture(plane, account, tmp_path):
    """With two GPUs, and not yet started."""
    with LocalAgent(plane, account, tmp_path) as agent:
        agent.nvml.write(h100s(2))
        yield agent
    assert "Traceback" not in "".join(log.read_text() for log in tmp_path.glob("agent.log"))


def started(agent, *flags):
    agent.start(*FAST, *flags)
    return agent.wait_for("True")


def release(agent, *flags, node=None):
    command = [own_command("gpuwarden"), "release", node or agent.node_name, *flags]
    command.append(f"--kubeconfig={agent.plane.kubeconfig}")
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def samples(agent, name, **labels):
    return [
        sample.value
        for family in text_string_to_metric_families(agent.get("/metrics"))
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]


def writes(agent):
    return sum(samples(agent, "gpuwarden_agent_node_writes_total"))


def more_probes(agent, count=3):
    target = len(agent.nvml.sessions()) + count + 1
    agent.process.wait_until(lambda: len(agent.nvml.sessions()) >= target, f"{count} more probes")


def labels(agent):
    return agent.plane.labels(agent.node_name)


def set_labels(agent, changes):
    agent.plane.set_labels(agent.node_name, changes)


def annotations(agent):
    return agent.node()["metadata"].get("annotations", {})


def patch_metadata(agent, **metadata):
    agent.plane.admin.patch(f"{NODES}/{agent.node_name}", {"metadata": metadata})


def patch_status(agent, **status):
    agent.plane.admin.patch(f"{NODES}/{agent.node_name}/status", {"status": status}, PatchType.STRATEGIC)


def wait_for_verdict(agent, verdict, saying=""):
    def reached():
        answer = agent.verdict()
        return answer if answer["verdict"] == verdict and saying in answer["message"] else None

    return wait_until(reached, f"the verdict {verdict} {saying}")


def pause_reaches_age(agent, seconds):
    """Lets many intervals go by on the agent's own clock."""
    name = "gpuwarden_agent_pause_age_seconds"
    wait_until(lambda: any(age >= seconds for age in samples(agent, name)), f"a pause of {seconds} s")
