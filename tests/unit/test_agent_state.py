"""The agent's decisions, with the command's own default times and a clock in the test's hand."""

import json

import pytest

from nodeagent.commands.run import run
from nodeagent.gpus.confidential import KeyRisk
from nodeagent.gpus.readings import Fabric, Gpu, Probe, Query
from nodeagent.gpus.sysfs import BusGpu
from nodeagent.monitor.settings import Settings
from nodeagent.monitor.state import AgentState
from nodeagent.monitor.stored import ClockFile, Clocks
from nodeagent.monitor.waiting import WaitingPods
from nodeagent.xids.records import parse

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
NFD = "nfd.node.kubernetes.io/feature-labels"
OWNED = "gpuwarden.dev/owned-labels"
INVENTORY = "gpuwarden.dev/gpus"
GFD = {"nvidia.com/gpu.product": "A100", "nvidia.com/mig.capable": "true", "nvidia.com/gpu.count": "2"}
TWO = Probe(count=2, gpus=[Gpu(0, "GPU-a", "A100"), Gpu(1, "GPU-b", "A100")])
ONE = Probe(count=1, gpus=TWO.gpus[:1])
ONE_LOST = Probe(count=2, gpus=[TWO.gpus[0], Gpu(1, errors={Query.HANDLE: "GPU_IS_LOST"})])
T0 = 1_800_000_000


def new_state(*flags):
    options = run.make_context("run", ["--node-name=n", *flags]).params
    return AgentState(Settings(**{key: options[key] for key in Settings.__annotations__}), Clocks(1))


def node(labels=None, annotations=None, uid="u", **status):
    metadata = {"name": "n", "uid": uid, "resourceVersion": "7", "labels": labels, "annotations": annotations}
    return {"metadata": metadata, "status": status}


def probed(state, probe=TWO, gfd=GFD, at=T0):
    state.see_probe(probe, (), gfd, 0.1, at)
    return state


def nvidia_changes(state, at=T0):
    changes = state.next_update(at).patch["metadata"].get("labels", {})
    return {key: value for key, value in changes.items() if key.startswith("nvidia.com/")}


def stuck_status(state, at):
    return state.next_update(at).patch["status"]["conditions"][-1]["status"]


def test_the_defaults():
    options = run.make_context("run", ["--node-name=n"]).params
    assert [options[key] for key in ("interval", "port", "publish_gfd_labels")] == [30, 9440, False]


def test_a_pause_is_stuck_after_30_minutes_however_often_it_is_written():
    state = new_state()
    state.see_node(node({PLUGIN: "paused-for-mig-change"}), T0)
    state.see_node(node({"nvidia.com/gpu.deploy.dcgm": "custom_paused-for-mig-change"}), T0 + 1000)
    assert (stuck_status(state, T0 + 1799), state.may_probe(True, T0 + 1799)) == ("False", False)
    assert (stuck_status(state, T0 + 1800), state.may_probe(True, T0 + 1800)) == ("True", True)

    state.see_node(node({PLUGIN: "paused-for-mig-change_paused-for-driver-upgrade"}), T0 + 1900)
    assert not state.may_probe(True, T0 + 86400)
    state.see_node(node({PLUGIN: "true"}), T0 + 2000)
    state.see_node(node({PLUGIN: "paused-for-mig-change"}), T0 + 2001)
    assert stuck_status(state, T0 + 3800) == "False"


@pytest.mark.parametrize(
    "change",
    [
        {PLUGIN: "paused-for-vgpu-change"},
        {PLUGIN: "paused-for-cc-mode-change"},
        {"nvidia.com/vgpu.config.state": "pending"},
        {"nvidia.com/vgpu.config.state": "rebooting"},
        {"nvidia.com/cc.mode": "on", "nvidia.com/cc.mode.state": "off"},
    ],
)
def test_nothing_is_written_in_a_locked_change_or_for_10_s_after_unless_it_is_stuck(change):
    state = new_state()
    state.see_node(node(change), T0)
    assert not state.next_update(T0 + 1799) and not state.may_probe(True, T0 + 1799)
    assert state.next_update(T0 + 1800) and state.may_probe(True, T0 + 1800)
    state.see_node(node(), T0 + 2000)
    assert not state.next_update(T0 + 2009.9)
    assert state.next_update(T0 + 2010)


@pytest.mark.parametrize(
    "labels",
    [{"nvidia.com/cc.mode": "on"}, {"nvidia.com/cc.mode": "on", "nvidia.com/cc.mode.state": "failed"}],
)
def test_a_cc_mode_that_nobody_is_applying_holds_only_the_first_10_s(labels):
    state = new_state()
    state.see_node(node(labels), T0)
    assert (bool(state.next_update(T0 + 9)), bool(state.next_update(T0 + 10))) == (False, True)


def test_a_mig_change_without_a_pause_holds_probes_but_not_writes_and_is_no_stuck_pause():
    state = new_state()
    state.see_node(node({"nvidia.com/mig.config.state": "pending"}), T0)
    assert not state.may_probe(True, T0)
    assert stuck_status(state, T0) == stuck_status(state, T0 + 9999) == "False"


def test_a_write_is_locked_and_a_heartbeat_is_due_after_5_minutes():
    state = new_state()
    state.see_node(node(), T0)
    patch = probed(state).next_update(T0).patch
    assert patch["metadata"]["resourceVersion"] == "7"
    state.see_node(node(patch["metadata"]["labels"], patch["metadata"]["annotations"], **patch["status"]), T0)
    assert state.next_update(T0 + 299) is None
    beat = state.next_update(T0 + 300)
    assert (beat.transitions, list(beat.patch["metadata"])) == ([], ["resourceVersion"])


@pytest.mark.parametrize(
    ("labels", "reason"),
    [
        ({"nvidia.com/gpu.workload.config": "vm-passthrough"}, "Passthrough"),
        ({"nvidia.com/gpu.deploy.vfio-manager": "true"}, "Passthrough"),
        ({"nvidia.com/gpu.deploy.vgpu-device-manager": "true"}, "VGPUManagerNotReady"),
    ],
)
def test_a_change_of_workload_forgets_the_gpus_and_their_failure(labels, reason):
    state = new_state()
    state.see_node(node({"nvidia.com/gpu.deploy.vgpu-device-manager": ""}), T0)
    assert state.may_probe(False, T0)
    assert probed(state, ONE_LOST).health.verdict == "failed"
    state.see_node(node(labels), T0)
    assert not state.may_probe(False, T0)
    assert state.health.reason == reason
    state.see_node(node(), T0)
    assert probed(probed(state, ONE), ONE).health.verdict == "healthy"


@pytest.mark.parametrize("mode", ["vm-vgpu", "vm-passthrough"])
def test_the_workload_label_counts_for_nothing_where_the_operator_runs_containers_regardless(mode):
    state, label = new_state(), {"nvidia.com/gpu.workload.config": mode}
    state.see_node(node({**label, PLUGIN: "true"}), T0)
    assert state.may_probe(False, T0)
    state.see_node(node({**label, PLUGIN: "true", "nvidia.com/gpu.deploy.sandbox-validator": "true"}), T0)
    assert not state.may_probe(False, T0)


def test_a_pauses_age_belongs_to_one_node():
    state = new_state()
    state.see_node(node({PLUGIN: "paused-for-mig-change"}), T0)
    state.see_node(node({PLUGIN: "paused-for-mig-change"}, uid="new"), T0 + 1800)
    assert (stuck_status(state, T0 + 3599), stuck_status(state, T0 + 3600)) == ("False", "True")


def test_an_offered_failure_id_is_not_offered_again_once_the_node_has_moved_on():
    def offered(version):
        seen = node()
        seen["metadata"]["resourceVersion"] = version
        state.see_node(seen, T0)
        return probed(state, ONE_LOST).next_update(T0).patch["metadata"]["labels"]["gpuwarden.dev/failure"]

    state = new_state()
    assert offered("7") == offered("7") != offered("9")


def test_a_node_that_registers_again_is_not_an_admin_accepting_a_loss():
    state = new_state()
    state.see_node(node(), T0)
    written = probed(state).next_update(T0).patch["metadata"]["annotations"]
    for seen in (node(annotations=written), None, node(uid="new")):
        state.see_node(seen, T0)
    assert probed(probed(state, ONE), ONE).health.reason == "GPUMissing"


def test_after_a_restart_pods_wait_for_a_probe_and_the_failure_stays_on_the_node():
    state = new_state()
    failed = {"type": "GPUHealthy", "status": "False", "reason": "GPULost", "message": "GPU 1: lost"}
    state.see_node(node(conditions=[failed]), T0)
    assert state.health.verdict == "not-ready" and "GPU 1: lost" in state.health.message
    probed(state, Probe(errors={Query.INIT: "DRIVER_NOT_LOADED"}))
    assert state.next_update(T0).patch["metadata"]["labels"]["gpuwarden.dev/healthy"] == "false"


def test_a_recorded_failure_stops_pods_after_20_s_if_no_probe_has_ended():
    state = new_state()
    message = "NVML hung"
    state.see_node(node(conditions=[{"type": "GPUHealthy", "status": "False", "message": message}]), T0)
    assert [state.health_at(T0 + age).verdict for age in (19, 20)] == ["not-ready", "failed"]
    assert state.health_at(T0 + 20).message == "NVML hung"


@pytest.mark.parametrize(
    ("labels", "ready_file", "verdict"),
    [
        ({"nvidia.com/gpu.deploy.driver": "true"}, False, "not-ready"),
        ({"nvidia.com/gpu.deploy.driver": "true"}, True, "failed"),
        ({"nvidia.com/gpu.deploy.driver": "pre-installed"}, False, "failed"),
        ({PLUGIN: "paused-for-mig-change"}, True, "not-ready"),
    ],
)
def test_a_silent_driver_fails_only_outside_a_pause_and_once_the_operator_has_it_ready(
    labels, ready_file, verdict
):
    state = new_state()
    state.see_node(node(labels), T0)
    probed(state)
    for at in (T0, T0 + 600):
        state.see_probe(Probe(errors={Query.INIT: "UNKNOWN"}), (), {}, 0.1, at, ready_file)
    assert state.health.verdict == verdict


@pytest.mark.parametrize(("address", "sound"), [("0000:11:00.0", ["GPU-a"]), ("0000:12:00.0", [])])
def test_an_xid_of_a_gpu_that_was_gone_at_boot_spares_the_others_if_the_bus_shows_it(address, sound):
    state = new_state()
    state.see_node(node(), T0)
    state.xids.see([parse(f"4,1,1,-;NVRM: GPU {address}: GPU has fallen off the bus.".encode())], T0)
    bus = [BusGpu(at, "compute", False) for at in ("0000:10:00.0", "0000:11:00.0")]
    state.see_probe(Probe(count=1, gpus=[Gpu(0, "GPU-a", pci_address="0000:10:00.0")]), bus, {}, 0.1, T0)
    assert (state.health.verdict, [gpu.uuid for gpu in state.sound_gpus]) == ("failed", sound)


def test_a_stalled_fabric_is_a_warning_event():
    state = new_state()
    state.see_node(node(), T0)
    waiting = Probe(count=1, gpus=[Gpu(0, fabric=Fabric("in-progress", None, None, "", 0))])
    first, later = (probed(state, waiting, at=at).next_update(at).transitions[0] for at in (T0, T0 + 1800))
    assert (first.is_bad_news, later.is_bad_news, later.status) == (False, True, "Unknown")


def with_allocatable(count, labels=None):
    capacity = {"nvidia.com/mig-1g.5gb": "7", "cpu": "8"}
    return node(labels, capacity=capacity, allocatable={"nvidia.com/mig-1g.5gb": count, "cpu": "7"})


def test_allocatable_below_capacity_must_last():
    state = new_state()
    state.see_node(with_allocatable("6", {PLUGIN: "true"}), T0)
    assert [probed(state).health.reason for _ in range(2)] == ["Healthy", "GPUWithdrawn"]
    assert state.health.message.endswith(": 6 of 7 nvidia.com/mig-1g.5gb allocatable")


@pytest.mark.parametrize("count", ["0", "6"])
@pytest.mark.parametrize(
    "labels",
    [
        {PLUGIN: "false"},
        {PLUGIN: "paused-for-mig-change"},
        {PLUGIN: "paused-for-firmware"},
        {"nvidia.com/gpu.deploy.operands": "false"},
    ],
)
def test_a_plugin_that_is_off_or_paused_has_withdrawn_nothing(labels, count):
    state = new_state()
    state.see_node(with_allocatable(count, labels), T0)
    assert {probed(state, at=T0 + age).health.reason for age in (0, 30, 900, 930)} == {"Healthy"}


def test_nothing_allocatable_is_a_withdrawal_only_once_the_kubelet_would_have_forgotten_the_plugin():
    state = new_state()
    state.see_node(with_allocatable("0"), T0)
    reasons = [probed(state, at=T0 + age).health.reason for age in (0, 30, 330, 360, 390)]
    assert reasons == [*["Healthy"] * 4, "GPUWithdrawn"]


@pytest.mark.parametrize(
    ("key", "value", "is_probed"),
    [
        ("cloud.google.com/gke-confidential-nodes-instance-type", "TDX", False),
        ("cloud.google.com/gke-confidential-nodes-instance-type", "SEV_SNP", False),
        ("cloud.google.com/gke-confidential-nodes", "true", False),
        ("cloud.google.com/gke-confidential-nodes", "false", True),
        ("feature.node.kubernetes.io/cpu-security.tdx.protected", "true", False),
        ("feature.node.kubernetes.io/cpu-security.tdx.enabled", "true", True),
        ("node.kubernetes.io/instance-type", "Standard_NCC40ads_H100_v5", False),
        ("node.kubernetes.io/instance-type", "Standard_NC40ads_H100_v5", True),
        ("nvidia.com/cc.mode.state", "ppcie", False),
        ("nvidia.com/cc.mode.state", "off", True),
    ],
)
def test_a_confidential_node_is_probed_only_once_that_is_safe(key, value, is_probed):
    state = new_state()
    state.see_node(node({key: value}), T0)
    assert state.may_probe(True, T0 + 86400) is is_probed
    assert state.may_probe(True, T0, KeyRisk(is_past=True))


def test_the_stuck_pauses_are_written_with_their_condition_and_go_with_it():
    state, key = new_state(), "gpuwarden.dev/stuck-pauses"
    state.see_node(node({PLUGIN: "paused-for-mig-change"}), T0)
    state.see_node(node({PLUGIN: "paused-for-mig-change_paused-for-driver-upgrade"}), T0 + 100)
    patches = [state.next_update(T0 + age).patch["metadata"] for age in (1799, 1800, 1900)]
    written = [each.get("annotations", {}).get(key) for each in patches]
    assert written == [
        None,
        '{"version":1,"pauses":["paused-for-mig-change"]}',
        '{"version":1,"pauses":["paused-for-mig-change","paused-for-driver-upgrade"]}',
    ]
    state.see_node(node({PLUGIN: "true"}, {key: written[2]}), T0 + 2000)
    assert state.next_update(T0 + 2000).patch["metadata"]["annotations"][key] is None


def test_a_waiting_pod_counts_once_for_15_s_and_made_up_names_are_bounded():
    pods = WaitingPods()
    for name, at in (("a", 0), ("b", 1), ("a", 2)):
        pods.note(("jobs", name), True, at)
    assert [pods.count(now) for now in (2, 15.9, 16, 17)] == [2, 2, 1, 0]
    assert (pods.has(("jobs", "a"), 16), pods.has(("jobs", "b"), 16)) == (True, False)
    for number in range(5000):
        pods.note(("jobs", str(number)), True, 20)
    assert pods.count(20) == 1024


@pytest.mark.parametrize(
    "text", ["", "{", "[]", '{"version": 1, "gpus": 3}', "[" * 100_000, '{"version": "1"}']
)
def test_a_damaged_inventory_is_replaced(text):
    state = new_state()
    state.see_node(node(annotations={INVENTORY: text}), T0)
    written = probed(state).next_update(T0).patch["metadata"]["annotations"][INVENTORY]
    assert len(json.loads(written)["gpus"]) == 2


def publishing(labels=None, annotations=None):
    state = new_state("--publish-gfd-labels")
    state.see_node(node(labels, annotations), T0)
    return probed(state)


@pytest.mark.parametrize("managed", [{"nvidia.com/gpu.present": "true"}, {PLUGIN: "true"}])
def test_labels_that_would_wipe_mig_instances_wait_for_mig_config(managed):
    assert nvidia_changes(publishing()) == GFD
    assert nvidia_changes(publishing(managed)) == {"nvidia.com/gpu.count": "2"}
    assert nvidia_changes(publishing({**managed, "nvidia.com/mig.config": ""})) == {
        "nvidia.com/gpu.count": "2"
    }
    assert nvidia_changes(publishing({**managed, "nvidia.com/mig.config": "all-1g.5gb"})) == GFD


def test_a_key_of_any_nfd_instance_is_left_alone():
    annotations = {f"second.{NFD}": "nvidia.com/gpu.count", OWNED: "nvidia.com/gpu.count"}
    changes = nvidia_changes(publishing({"nvidia.com/gpu.count": "9"}, annotations))
    assert changes.keys() == {"nvidia.com/gpu.product", "nvidia.com/mig.capable"}


def test_it_removes_only_what_it_listed_and_nothing_after_an_incomplete_probe():
    labels = {**GFD, "nvidia.com/gpu.clique": "x.1", "nvidia.com/gpu.family": "by-hand", PLUGIN: "true"}
    labels["nvidia.com/mig.config"] = "all-disabled"
    state = publishing(labels, {OWNED: ",".join([*GFD, "nvidia.com/gpu.clique", PLUGIN])})
    assert nvidia_changes(state) == {"nvidia.com/gpu.clique": None}
    assert nvidia_changes(probed(state, ONE_LOST, {"nvidia.com/gpu.count": "1"})) == {}


@pytest.mark.parametrize("sign", ["nvidia.com/gpu.product", "nvidia.com/gfd.timestamp"])
def test_it_waits_5_minutes_after_gfd_and_longer_if_gfd_is_only_paused(sign):
    state = publishing(annotations={NFD: sign})
    assert nvidia_changes(state) == {}
    state.see_node(node(), T0 + 100)
    assert (nvidia_changes(state, T0 + 399), nvidia_changes(state, T0 + 400)) == ({}, GFD)

    state = publishing(annotations={NFD: sign})
    state.see_node(node({PLUGIN: "paused-for-driver-upgrade"}), T0)
    state.see_node(node(), T0 + 5000)
    assert (nvidia_changes(state, T0 + 5299), nvidia_changes(state, T0 + 5300)) == ({}, GFD)


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b'{"version": 1, "since": {"mig-change": -1e30}}'])
def test_a_damaged_state_file_is_replaced(tmp_path, content):
    (tmp_path / "agent.json").write_bytes(content)
    file = ClockFile(tmp_path)
    assert file.saved.since == {}
    file.save(Clocks(1, {"paused-for-mig-change": 5.0}))
    assert ClockFile(tmp_path).saved.since == {"paused-for-mig-change": 5.0}


def test_a_state_file_of_a_newer_format_is_kept(tmp_path):
    (tmp_path / "agent.json").write_text('{"version": 2, "since": []}')
    ClockFile(tmp_path).save(Clocks(1, {"paused-for-mig-change": 5.0}))
    assert (tmp_path / "agent.json").read_text() == '{"version": 2, "since": []}'


def test_a_state_file_that_cannot_be_written_is_logged_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    file = ClockFile(tmp_path / "file")
    for _ in range(3):
        file.save(Clocks(1, {"paused-for-mig-change": 5.0}))
    assert (caplog.text.count("cannot save the clocks"), file.problem) == (1, "File exists")
