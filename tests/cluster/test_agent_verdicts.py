"""Nodes that are easy to misjudge, before the real agent."""

import pytest

from dev.nvml import Fabric, h100s
from dev.processes import wait_until
from tests.support.gpu_agent import (
    FAST,
    PLUGIN,
    account_fixture,  # noqa: F401
    agent_fixture,  # noqa: F401
    more_probes,
    patch_status,
    samples,
    set_labels,
    started,
    wait_for_verdict,
)

GPUS = h100s(2)
ACTION = "GPU recovery action changed from 0x{} (One) to 0x{} (Another)"


def logged(agent, number, details="x"):
    """Returns once the agent has read it."""
    before = sum(samples(agent, "gpuwarden_gpu_xids_total"))
    agent.nvml.xid(GPUS[1], number, details)
    wait_until(lambda: sum(samples(agent, "gpuwarden_gpu_xids_total")) > before, "the record to be read")


def test_a_fatal_xid_outlasts_a_drain_that_comes_and_goes(agent):
    started(agent)
    logged(agent, 48)
    for before, action in ((0, 3), (3, 0)):
        agent.nvml.write(h100s(2, recovery=action))
        logged(agent, 154, ACTION.format(before, action))
        more_probes(agent, 4 - action)
    assert (agent.verdict()["verdict"], agent.condition()["reason"]) == ("failed", "XidError")


@pytest.mark.parametrize(
    "answers",
    [
        {"recovery": 3},
        {"fabric": Fabric(summary=2, mask=0b01_10_10_10)},
        {"fabric": Fabric(summary=2, mask=0x4AA)},
    ],
    ids=["drain", "recovering", "no partition"],
)
def test_a_state_that_passes_by_itself_is_not_ready_and_in_a_trial_a_warning(agent, answers):
    agent.nvml.write(h100s(2, **answers))
    for flags, verdict in (((), "not-ready"), (("--trial",), "healthy")):
        agent.start(*FAST, *flags)
        more_probes(agent, 2)
        assert (agent.verdict()["verdict"], "GPU 1" in agent.verdict()["message"]) == (verdict, True)


def test_a_logged_drain_whose_end_is_never_logged_passes(agent):
    started(agent)
    logged(agent, 154, ACTION.format(0, 3))
    more_probes(agent, 2)
    assert agent.verdict()["message"] == "2 GPUs are healthy"


def test_one_gsp_timeout_that_the_driver_survives_becomes_a_warning(agent):
    started(agent)
    logged(agent, 119)
    more_probes(agent, 4)
    assert agent.verdict()["message"].endswith("reset the GPU if it recurs (the driver has carried on)")
    assert agent.wait_for("True", "XidError")["message"].startswith("warning: GPU 1")


@pytest.mark.parametrize(
    ("number", "details", "verdict"),
    [(149, "NETIR_LINK_EVT Fatal XC0 i0 Link 06 (0x026001c6 0x00000000)", "healthy"), (175, "x", "failed")],
    ids=["149", "175"],
)
def test_the_verdict_on_an_xid(agent, number, details, verdict):
    started(agent)
    logged(agent, number, details)
    assert (agent.verdict()["verdict"], f"Xid {number}" in agent.verdict()["message"]) == (verdict, True)


def test_a_gpu_that_the_driver_was_told_to_exclude_is_no_loss(agent):
    started(agent)
    agent.nvml.write(GPUS[:1], excluded=GPUS[1:])
    more_probes(agent)
    assert agent.verdict()["message"] == "1 GPU is healthy"


@pytest.mark.parametrize("known_by", ["label", "device"])
def test_a_confidential_node_is_probed_only_while_its_gpus_are_kept_started(agent, known_by):
    if known_by == "label":
        set_labels(agent, {"cloud.google.com/gke-confidential-nodes-instance-type": "TDX"})
    else:
        (agent.nvml.sysfs / "class/misc/tdx_guest").mkdir(parents=True)
    agent.start(*FAST)
    assert (wait_until(agent.condition, "a verdict")["reason"], agent.nvml.sessions()) == ("Confidential", [])
    agent.nvml.write(GPUS, persistent=True)
    agent.wait_for("True")
    agent.nvml.write(GPUS)
    wait_for_verdict(agent, "not-ready", "not probed until nvidia-persistenced")


def test_a_plugin_that_is_switched_off_is_no_sign_of_an_xid(agent):
    set_labels(agent, {PLUGIN: "false"})
    patch_status(agent, capacity={"nvidia.com/gpu": "2"}, allocatable={"nvidia.com/gpu": "0"})
    started(agent)
    more_probes(agent)
    assert agent.verdict()["message"] == "2 GPUs are healthy"


def test_a_confidential_node_whose_gpus_are_all_passed_through_says_so(agent):
    set_labels(agent, {"nvidia.com/cc.mode.state": "on"})
    agent.nvml.write([], passthrough=h100s(2))
    agent.start(*FAST)
    wait_until(lambda: agent.condition().get("reason") == "Passthrough", "the verdict")
