"""The real agent over a kernel log of its own, and `gpuwarden release`."""

import json
import os
from pathlib import Path

import pytest

from dev.nvml import GPU_IS_LOST, h100s
from dev.processes import wait_until
from gpuwarden.actions.release import NotReleasedError, plan_release, write_release
from tests.support.gpu_agent import (
    FAST,
    PLUGIN,
    account_fixture,  # noqa: F401
    agent_fixture,  # noqa: F401
    annotations,
    labels,
    more_probes,
    patch_metadata,
    release,
    samples,
    set_labels,
    started,
    wait_for_verdict,
    writes,
)

GPUS = h100s(2)
GPU_1 = "GPU 1 (GPU-5a7d0000-0000-4000-8000-000000000001, 0000:11:00.0)"
FAILURE = "gpuwarden.dev/failure"
FAULTS = "gpuwarden.dev/faults"
RELEASE = "gpuwarden.dev/release"


def counted(agent, total, **series):
    wait_until(lambda: sum(samples(agent, "gpuwarden_gpu_xids_total", **series)) == total, "the count")


def test_an_xid_outlasts_clean_probes_and_a_restart_until_it_is_released(agent):
    started(agent)
    agent.nvml.xid(GPUS[1], 31)
    counted(agent, 1, xid="xid-31", pci_address="0000:11:00.0", severity="application")
    assert agent.verdict()["message"] == "2 GPUs are healthy"

    agent.nvml.xid(GPUS[1], 48)
    message = f"{GPU_1}: Xid 48 (double-bit ECC error): reset the GPU"
    assert agent.wait_for("False", "XidError")["message"] == message
    assert samples(agent, "gpuwarden_gpu_healthy") == [1, 0]
    first = labels(agent)[FAILURE]
    agent.nvml.kmsg.write_text("")  # The ring forgets.
    agent.start(*FAST)
    more_probes(agent, 4)
    assert (agent.verdict()["message"], labels(agent)[FAILURE], writes(agent)) == (message, first, 0)

    done = release(agent)
    assert done.returncode == 0 and done.stderr.startswith("Context local, at https://127.0.0.1:")
    assert f"Failure {first} of {agent.node_name}: {message}\n" in done.stdout
    agent.wait_for("True", "Healthy")
    assert FAILURE not in labels(agent) and RELEASE not in annotations(agent)
    assert "has no failure to release" in release(agent).stdout

    agent.nvml.xid(GPUS[1], 48)
    agent.wait_for("False")
    assert labels(agent)[FAILURE] != first
    release(agent)
    agent.wait_for("True")
    agent.start(*FAST)
    assert wait_for_verdict(agent, "healthy")["message"] == "2 GPUs are healthy", "the log is not replayed"


def test_a_release_clears_neither_a_later_fault_nor_what_nvml_shows(agent):
    started(agent)
    agent.nvml.xid(GPUS[1], 48)
    agent.wait_for("False")
    agreed = plan_release(agent.node())
    agent.nvml.xid(GPUS[0], 48)
    wait_until(lambda: labels(agent)[FAILURE] != agreed.failure_id, "a new id")
    with pytest.raises(NotReleasedError, match="look at it first"):
        write_release(agent.plane.admin, agreed)
    assert release(agent, f"--failure={agreed.failure_id}").returncode == 1
    patch_metadata(agent, annotations={RELEASE: agreed.failure_id})
    wait_until(lambda: RELEASE not in annotations(agent), "the agent to see it")
    assert agent.condition()["message"].count("Xid 48") == 2

    gpus = h100s(2)
    gpus[1].handle = GPU_IS_LOST
    agent.nvml.write(gpus)
    assert "Xid 48" in agent.wait_for("False", "GPULost")["message"]
    release(agent)
    wait_until(lambda: RELEASE not in annotations(agent), "the agent to see it")
    assert agent.condition()["message"] == f"{GPU_1}: lost from the bus (GPU_IS_LOST)"


def test_release_writes_nothing_in_a_dry_run_or_a_locked_change_or_without_an_id(agent):
    set_labels(agent, {"gpuwarden.dev/healthy": "false"})
    assert "has no id" in release(agent).stderr
    set_labels(agent, {FAILURE: "1f"})
    assert "nothing was written" in release(agent, "--dry-run").stdout
    set_labels(agent, {"nvidia.com/cc.mode": "on", "nvidia.com/cc.mode.state": "off"})
    refused = release(agent)
    assert (refused.returncode, "pass --force" in refused.stderr, annotations(agent)) == (1, True, {})
    assert release(agent, "--force", node=f"node/{agent.node_name}").returncode == 0
    assert annotations(agent) == {RELEASE: "1f"}
    assert [release(agent, node=name).returncode for name in ("absent", "node/")] == [2, 2]


def test_it_reads_through_a_pause_and_the_failure_stays_fresh_without_a_probe(agent):
    set_labels(agent, {PLUGIN: "paused-for-driver-upgrade"})
    agent.start(*FAST)
    agent.wait_for("Unknown", "Maintenance")
    agent.nvml.log("NVRM: GPU 0000:11:00.0: GPU has fallen off the bus.")
    assert wait_for_verdict(agent, "failed", "A GPU (0000:11:00.0): Xid 79")["ageSeconds"] == 0
    agent.wait_for("False", "XidError")
    assert agent.nvml.sessions() == []


def test_a_storm_makes_one_write_and_one_event_for_each_fault(agent):
    started(agent)
    for number, total in ((110, 20_000), (120, 40_000)):
        lines = [
            f"NVRM: Xid (PCI:0000:11:00): {xid}, pid={n}, x" for n in range(10_000) for xid in (number, 45)
        ]
        agent.nvml.log(*lines)
        counted(agent, total)
        wait_until(lambda number=number: f"Xid {number}" in str(agent.events()), "the Event")
    more_probes(agent)
    assert [event["reason"] for event in agent.events()] == ["Healthy", "XidError", "XidError"]
    before = writes(agent)
    agent.nvml.log(*lines)
    counted(agent, 60_000)
    more_probes(agent)
    assert writes(agent) == before


def test_the_kubelets_client_is_loaded_at_a_failure_and_before_any_pod_asks(agent):
    def has_protobuf():
        return "google/_upb" in Path(f"/proc/{agent.process.pid}/maps").read_text()

    started(agent)
    assert not has_protobuf()
    agent.nvml.xid(GPUS[1], 79)
    wait_until(has_protobuf, "the client to be loaded")


def test_a_new_boot_clears_it(agent):
    agent.nvml.xid(GPUS[1], 79)
    agent.start(*FAST)
    agent.wait_for("False")
    agent.stop()
    file = agent.folder / "state/xids.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"bootId": "an earlier boot"}))
    record = json.loads(annotations(agent)[FAULTS])
    record["boot"] = record["faults"][0]["boot"] = "an earlier boot"
    patch_metadata(agent, annotations={FAULTS: json.dumps(record)})
    agent.nvml.kmsg.write_text("")
    assert (started(agent)["reason"], FAULTS in annotations(agent)) == ("Healthy", False)


def test_a_log_that_cannot_be_read_is_mentioned_and_picked_up_later_even_as_a_stream(agent):
    agent.nvml.kmsg.unlink()
    condition = started(agent)
    note = f"cannot read {agent.nvml.kmsg} (No such file or directory), so Xids go unseen"
    assert (condition["reason"], condition["message"]) == (
        "Healthy",
        f"2 GPUs are healthy. Kernel log: {note}",
    )
    assert samples(agent, "gpuwarden_agent_kernel_log_readable") == [0]

    os.mkfifo(agent.nvml.kmsg)  # Like the device, it has no end while a writer holds it.
    with agent.nvml.kmsg.open("r+b", buffering=0):
        wait_until(lambda: agent.condition()["message"] == "2 GPUs are healthy", "the note to go")
        agent.nvml.xid(GPUS[1], 79)
        agent.wait_for("False")
    assert agent.process.output().count(f'"message": "{note}"') == 1


def test_a_trial_warns_and_an_override_fails(agent):
    started(agent, "--trial")
    agent.nvml.xid(GPUS[1], 79)
    assert "a failure outside a trial" in agent.wait_for("True", "XidError")["message"]
    agent.start(*FAST, "--severity=xid-13=failed")
    assert "Xid 79" in wait_for_verdict(agent, "healthy")["message"], "the trial's end fails no node"
    agent.nvml.xid(GPUS[0], 13)
    assert "Xid 13" in agent.wait_for("False")["message"]
