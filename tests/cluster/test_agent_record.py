"""The real agent's faults, through restarts on a bad disk and through an upgrade."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from dev.nvml import NOT_SUPPORTED, h100s
from dev.processes import wait_until
from dev.tools import ROOT
from tests.support.children import children_run_first, constant
from tests.support.gpu_agent import (
    FAST,
    account_fixture,  # noqa: F401
    agent_fixture,  # noqa: F401
    annotations,
    labels,
    more_probes,
    patch_metadata,
    patch_status,
    release,
    samples,
    started,
)

GPUS = h100s(8)
FAULTS = "gpuwarden.dev/faults"
FAILURE = "gpuwarden.dev/failure"


def fill_disk(agent):
    (agent.folder / "state").mkdir(exist_ok=True)
    (agent.folder / "state/xids.new").symlink_to("/dev/full")


def restarted(agent):
    """The verdict, after enough probes to clear whatever probes can."""
    agent.start(*FAST)
    more_probes(agent, 4)
    return agent.verdict()


def faults(agent):
    return [
        (each.get("gpu"), each.get("xid") or each["reason"])
        for each in json.loads(annotations(agent)[FAULTS])["faults"]
    ]


@pytest.mark.parametrize("disk", ["full", "cut"])
def test_an_xid_outlasts_a_restart_without_its_file(agent, disk):
    if disk == "full":
        fill_disk(agent)
    started(agent)
    agent.nvml.xid(GPUS[1], 48)
    agent.wait_for("False")
    agent.stop()
    failure = labels(agent)[FAILURE]
    if disk == "cut":
        file = agent.folder / "state/xids.json"
        file.write_text(file.read_text()[:60])
    agent.nvml.kmsg.write_text("")  # The ring forgets.
    assert restarted(agent)["verdict"] == "failed"
    assert (agent.condition()["status"], labels(agent)[FAILURE], faults(agent)) == (
        "False",
        failure,
        [(1, 48)],
    )


def test_a_full_disk_undoes_no_release(agent):
    started(agent)
    agent.nvml.xid(GPUS[1], 48)
    agent.wait_for("False")
    fill_disk(agent)
    release(agent)
    agent.wait_for("True")
    assert restarted(agent)["message"] == "2 GPUs are healthy"


def test_a_failed_save_shows_for_as_long_as_it_lasts(agent):
    def shown():
        return agent.condition()["message"], samples(agent, "gpuwarden_agent_state_saved", file="xids.json")

    fill_disk(agent)
    started(agent)
    note = "2 GPUs are healthy. Disk: cannot save xids.json (No space left on device)"
    wait_until(lambda: shown() == (note, [0]), "the note")
    (agent.folder / "state/xids.new").unlink()
    wait_until(lambda: shown() == ("2 GPUs are healthy", [1]), "the note to go")


def test_a_fifth_failed_gpu_is_not_sound_after_a_restart(agent):
    agent.nvml.write([*h100s(6, remaps=(0, 1, 0, 1)), *GPUS[6:]])
    agent.start(*FAST)
    agent.wait_for("False")
    agent.stop()
    agent.nvml.write(h100s(8, mig=1, remaps=NOT_SUPPORTED))
    restarted(agent)
    assert samples(agent, "gpuwarden_gpu_healthy") == [0, 0, 0, 0, 0, 0, 1, 1]


def test_a_failure_that_the_first_release_left_without_its_file_becomes_a_record(agent):
    left = json.loads((ROOT / "tests/released/agent/failed-mixed/node.json").read_text())
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    patch_metadata(agent, **left["metadata"])
    patch_status(
        agent, conditions=[each | {"lastHeartbeatTime": now} for each in left["status"]["conditions"]]
    )
    agent.nvml.write(h100s(8, mig=1, remaps=NOT_SUPPORTED))
    assert "Xid 48" in restarted(agent)["message"]
    wait_until(lambda: FAULTS in annotations(agent) and len(faults(agent)) == 2, "the lost GPU to be cleared")
    assert (faults(agent), labels(agent)[FAILURE]) == ([(2, "RowRemapFailed"), (3, 48)], "90e2d8e0cbc75b1b")


@pytest.mark.parametrize("disk", ["full", "cut"])
def test_an_old_xid_that_came_while_no_agent_ran_fails_without_the_file(agent, disk):
    if disk == "full":
        fill_disk(agent)
    started(agent)
    agent.stop()
    if disk == "cut":
        (agent.folder / "state/xids.json").write_text('{"version":1,"boo')
    agent.nvml.log("NVRM: Xid (PCI:0000:12:00): 48, pid=1, name=python", age=20)
    beat = f"{datetime.now(UTC) - timedelta(seconds=2):%Y-%m-%dT%H:%M:%SZ}"
    patch_status(agent, conditions=[agent.condition() | {"lastHeartbeatTime": beat}])
    agent.nvml.log("NVRM: Xid (PCI:0000:11:00): 48, pid=1, name=python")
    with children_run_first(constant("nodeagent.xids.faults._OLD_SECONDS", 0)):
        assert (restarted(agent)["verdict"], faults(agent)) == ("failed", [(1, 48)])
