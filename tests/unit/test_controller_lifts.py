"""Which pauses the controller lifts, and what it says of the others."""

import pytest

from dev.fleet_objects import operand_pod, waiting
from dev.operator_objects import cluster_policy
from gpuwarden.objects.kinds import PODS
from tests.support.controller import PLUGIN
from tests.support.fleet import changed
from tests.support.plans import controlled, label, node, report, waits

MIG, VGPU, CC, DRIVER = (
    f"paused-for-{each}" for each in ("mig-change", "vgpu-change", "cc-mode-change", "driver-upgrade")
)
MIG_STATE, VGPU_STATE = "nvidia.com/mig.config.state", "nvidia.com/vgpu.config.state"
CC_MODE, CC_STATE = "nvidia.com/cc.mode", "nvidia.com/cc.mode.state"
RUNNING = {"state": {"running": {}}}


def deploy(operand):
    return f"nvidia.com/gpu.deploy.{operand}"


VALIDATOR, VM_PLUGIN = deploy("sandbox-validator"), deploy("sandbox-device-plugin")
BY_DRIVER = {PLUGIN: DRIVER}
BY_MIG = {PLUGIN: MIG, MIG_STATE: "failed"}
BY_VGPU = {VALIDATOR: VGPU, VM_PLUGIN: VGPU, VGPU_STATE: "success"}
BY_CC = {VM_PLUGIN: CC, CC_MODE: "on", CC_STATE: "off"}


def pod(operand, **statuses):
    return operand_pod(operand, "gpu-1", **statuses)


def terminating(item):
    return changed(item, metadata={"deletionTimestamp": "2026-06-01T00:00:00Z"})


def vgpu_manager(**statuses):
    built = pod("driver", **statuses)
    built["spec"] |= {
        "nodeSelector": {deploy("vgpu-manager"): "true"},
        "serviceAccountName": "nvidia-vgpu-manager",
    }
    return built


def deadlocked():
    built = pod("vgpu-device-manager", init=RUNNING)
    built["spec"]["initContainers"][0]["args"] = ["until [ -f /run/nvidia/validations/vgpu-manager-ready ]"]
    return built


def labels(fleet):
    return fleet.nodes["gpu-1"]["metadata"]["labels"]


@pytest.mark.parametrize(
    ("before", "objects", "after"),
    [
        (BY_DRIVER, [pod("driver")], {PLUGIN: "true"}),
        ({PLUGIN: f"canary_{DRIVER}"}, [pod("driver")], {PLUGIN: "canary"}),
        (BY_DRIVER | {deploy("driver"): "pre-installed"}, [], {PLUGIN: "true"}),
        (BY_MIG, [pod("driver"), pod("mig-manager")], {PLUGIN: "true"}),
        (BY_MIG | {MIG_STATE: "success"}, [pod("driver")], {PLUGIN: "true"}),
        (BY_MIG, [cluster_policy({"driver": {"enabled": False}})], {PLUGIN: "true"}),
        ({PLUGIN: f"{MIG}_{DRIVER}", MIG_STATE: "pending"}, [pod("driver")], {PLUGIN: MIG}),
        (BY_VGPU, [vgpu_manager()], {VALIDATOR: "true", VM_PLUGIN: "true"}),
        (BY_VGPU | {VGPU_STATE: "failed"}, [vgpu_manager()], {VALIDATOR: "true", VM_PLUGIN: "true"}),
        (BY_VGPU | {VGPU_STATE: "pending"}, [vgpu_manager(), deadlocked()], {VALIDATOR: "true"}),
    ],
)
def test_a_proven_pause_is_lifted_after_two_minutes_and_nothing_else_changes(before, objects, after):
    fleet = controlled(*objects, node("gpu-1", "True", before))
    expected = labels(fleet) | after
    assert (fleet.run(119), fleet.run(1), labels(fleet)) == ([], ["lift gpu-1"], expected)


@pytest.mark.parametrize(
    ("paused", "pods", "doubt"),
    [
        (BY_DRIVER, [], "may have left the driver half unloaded"),
        (BY_DRIVER, [pod("driver", init=RUNNING)], "Do not restart it"),
        (
            BY_DRIVER,
            [pod("driver", init=waiting("CrashLoopBackOff", 500))],
            "init container has not completed",
        ),
        (BY_DRIVER, [pod("driver", main=RUNNING)], "the driver is not ready"),
        (BY_DRIVER, [terminating(pod("driver"))], "is terminating"),
        (
            BY_DRIVER | {"nvidia.com/gpu-driver-upgrade-state": "drain-required"},
            [pod("driver")],
            "upgrade is under",
        ),
        (BY_DRIVER | {deploy("vfio-manager"): CC}, [pod("driver")], "holds vfio-manager"),
        (
            BY_DRIVER | {MIG_STATE: "pending"},
            [pod("driver"), pod("mig-manager")],
            "MIG manager may be at work",
        ),
        (
            BY_MIG | {MIG_STATE: "pending"},
            [pod("driver"), pod("mig-manager")],
            "restart it once: kubectl delete",
        ),
        (BY_MIG | {MIG_STATE: "pending"}, [pod("driver")], "the change may be under way"),
        (BY_MIG | {MIG_STATE: "rebooting"}, [pod("driver")], "the change may be under way"),
        (BY_MIG, [], "the driver is not ready"),
        (BY_MIG, [pod("driver", init=RUNNING)], "driver manager may be at work"),
        (BY_MIG, [pod("driver"), terminating(pod("mig-manager"))], "is terminating"),
        (BY_MIG | {deploy("mig-manager"): DRIVER}, [], "so the MIG manager will be back"),
        (
            BY_VGPU | {VGPU_STATE: "pending"},
            [vgpu_manager(), pod("vgpu-device-manager")],
            "unpause gpu-1 --force",
        ),
        (BY_VGPU | {VGPU_STATE: "rebooting"}, [vgpu_manager(), deadlocked()], "may be under way"),
        (BY_VGPU, [vgpu_manager(main=RUNNING)], "the vGPU manager is not ready"),
        (BY_CC | {CC_STATE: "on"}, [pod("cc-manager")], "was not seen to change"),
        (BY_CC | {CC_STATE: "failed"}, [], "may be from the attempt before"),
    ],
)
def test_any_other_is_reported_however_old_it_is(paused, pods, doubt):
    fleet = controlled(node("gpu-1", "True", paused), *pods)
    plan = fleet.plan(86400)
    assert plan.writes == []
    assert doubt in " ".join(note.message for note in plan.notes)


def test_nothing_is_lifted_on_a_node_that_is_not_ready():
    report(fleet := controlled(node("gpu-1", "True", BY_MIG), pod("driver")), "True", ready="Unknown")
    assert "the node is not Ready" in waits(fleet, 120)["pause gpu-1"]


def test_a_manager_at_work_is_not_reported_for_half_an_hour():
    fleet = controlled(node("gpu-1", "True", BY_DRIVER), pod("driver", init=RUNNING))
    assert (waits(fleet, 1799), list(waits(fleet, 1))) == ({}, ["pause gpu-1"])


@pytest.mark.parametrize(
    ("writes", "lifts"),
    [
        ([{CC_STATE: "on"}], ["lift gpu-1"]),
        ([{CC_STATE: "devtools"}], []),
        ([{CC_STATE: "on"}, {CC_STATE: "failed"}], []),
        ([{CC_MODE: "off"}], []),
        ([{CC_STATE: "on"}, {CC_MODE: "off"}, {CC_MODE: "on"}], []),
        ([{CC_STATE: "on"}, {VM_PLUGIN: "true"}, {VM_PLUGIN: CC}], []),
    ],
)
def test_the_cc_manager_s_state_must_be_seen_to_change_under_this_pause(writes, lifts):
    fleet = controlled(node("gpu-1", "True", BY_CC), pod("cc-manager"))
    for each in writes:
        label(fleet, each)
    assert fleet.run(120) == lifts


@pytest.mark.parametrize(
    ("is_capable", "state", "lifts"),
    [(True, "on", 1), (True, "off", 0), (False, "off", 1), (False, "devtools", 0)],
)
def test_without_a_label_the_desired_cc_mode_is_the_pod_s(is_capable, state, lifts):
    manager = pod("cc-manager")
    manager["spec"]["containers"][0]["env"] = [{"name": "DEFAULT_CC_MODE", "value": "on"}]
    host = {"feature.node.kubernetes.io/cpu-security.tdx.enabled": "true" if is_capable else None}
    label(fleet := controlled(node("gpu-1", "True", {VM_PLUGIN: CC} | host), manager), {CC_STATE: state})
    assert len(fleet.run(120)) == lifts


@pytest.mark.parametrize(
    "event",
    [
        lambda fleet: (label(fleet, {MIG_STATE: "pending"}), label(fleet, {MIG_STATE: "failed"})),
        lambda fleet: label(fleet, {"nvidia.com/mig.config": "all-3g.40gb"}),
        lambda fleet: (fleet.put(pod("driver", main=RUNNING)), fleet.put(pod("driver"))),
        lambda fleet: fleet.put(pod("mig-manager")),
        lambda fleet: fleet.list_again(PODS),
        lambda fleet: fleet.restart(),
    ],
    ids=[
        "another run",
        "another config",
        "the driver blinks",
        "a new pod",
        "a gap in the watch",
        "a new leader",
    ],
)
def test_the_proof_must_hold_without_a_break(event):
    fleet = controlled(node("gpu-1", "True", BY_MIG), pod("driver"))
    assert fleet.run(119) == []
    event(fleet)
    assert (fleet.run(119), fleet.run(1)) == ([], ["lift gpu-1"])


def test_ten_a_minute_through_a_change_of_leader():
    names = [f"gpu-{each}" for each in range(25)]
    objects = [each for name in names for each in (node(name, "True", BY_MIG), operand_pod("driver", name))]
    fleet = controlled(*objects, pauses={"afterSeconds": 1})
    assert len(fleet.run(1)) == 10
    fleet.restart()
    assert [len(fleet.run(seconds)) for seconds in (60, 1, 60, 1)] == [0, 10, 0, 5]


def test_the_same_pause_three_times_a_day():
    fleet = controlled(node("gpu-1"), pod("driver"))

    def lifts_of(paused):
        label(fleet, paused)
        fleet.restart()
        return len(fleet.run(120))

    assert [lifts_of(BY_MIG) for _ in range(4)] == [1, 1, 1, 0]
    assert "lifted 3 times in the last day" in waits(fleet)["pause gpu-1"]
    assert lifts_of({deploy("dcgm"): DRIVER}) == 1
    assert (fleet.run(86400 - 481), fleet.run(1)) == ([], ["lift gpu-1"])


@pytest.mark.parametrize("paused", [BY_DRIVER, BY_MIG])
def test_every_driver_pod_must_be_ready(paused):
    second = changed(pod("driver", main=waiting("CrashLoopBackOff")), metadata={"name": "second"})
    fleet = controlled(pod("driver"), second, node("gpu-1", "True", paused))
    assert fleet.run(3600) == []
    assert "the driver is not ready" in waits(fleet)["pause gpu-1"]


def test_a_reboot_starts_the_proofs_clock_again():
    fleet = controlled(pod("driver"), node("gpu-1", "True", BY_DRIVER))
    assert fleet.run(119) == []
    back = {"type": "Ready", "status": "True", "lastTransitionTime": "2026-06-01T00:01:59Z"}
    fleet.patch("gpu-1", {"status": {"conditions": [back]}})
    assert (fleet.run(119), fleet.run(1)) == ([], ["lift gpu-1"])


def test_every_driver_manager_must_have_completed():
    second = changed(pod("driver"), metadata={"name": "second"})
    second["status"]["initContainerStatuses"][0]["state"] = {"running": {}}
    assert controlled(pod("driver"), second, node("gpu-1", "True", BY_DRIVER)).run(3600) == []


def test_a_cc_change_that_ended_before_a_reboot_proves_nothing_after_it():
    label(fleet := controlled(node("gpu-1", "True", BY_CC), pod("cc-manager")), {CC_STATE: "on"})
    back = {"type": "Ready", "status": "True", "lastTransitionTime": "2026-06-01T00:01:00Z"}
    fleet.patch("gpu-1", {"status": {"conditions": [back]}})
    assert fleet.run(3600) == []
