"""Every combination of a manager's pods and state, and the verdict on its pause."""

import itertools

import pytest

from gpulabels.managers import Pause
from gpuwarden.fleet.pauses import holds_on, lifted
from gpuwarden.objects.pod import OperandPod

D = "nvidia.com/gpu.deploy."
DRIVER, MIG = "paused-for-driver-upgrade", "paused-for-mig-change"
VGPU, CC = "paused-for-vgpu-change", "paused-for-cc-mode-change"
GONE, FINISHED, WORKING = "is gone", "has finished", "may still be at work"
STATES = [None, "pending", "rebooting", "success", "failed"]


def pod(pause, phase="Running", done=False, awaits=False):
    return OperandPod("pod", phase, None, Pause(pause), done, awaits)


def owner(pause, labels, pods, **options):
    present = {key: value for key, value in labels.items() if value is not None}
    holds = holds_on({D + "dcgm": pause, **present}, pods, **options)
    return next(hold.owner for hold in holds if hold.pause == pause)


@pytest.mark.parametrize("pause", [DRIVER, MIG, VGPU, CC])
def test_an_owner_without_a_live_pod_is_gone_and_unknown_without_pods(pause):
    others = [pod(each) for each in (DRIVER, MIG, VGPU, CC) if each != pause]
    assert owner(pause, {}, [*others, pod(pause, "Failed"), pod(pause, "Succeeded")]) == GONE
    assert owner(pause, {}, None) == "is in an unknown state"


@pytest.mark.parametrize(
    ("done", "expected"),
    [
        ([True], FINISHED),
        ([False], WORKING),
        ([True, True], FINISHED),
        ([True, False], WORKING),
        ([False, True], WORKING),
    ],
)
def test_every_driver_manager_on_the_node_must_have_completed(done, expected):
    assert owner(DRIVER, {}, [pod(DRIVER, done=each) for each in done]) == expected


@pytest.mark.parametrize(("pause", "key"), [(MIG, "mig.config.state"), (VGPU, "vgpu.config.state")])
def test_only_a_final_state_shows_that_a_manager_with_a_pod_has_finished(pause, key):
    verdicts = [owner(pause, {f"nvidia.com/{key}": state}, [pod(pause)]) for state in STATES]
    assert verdicts == [WORKING, WORKING, WORKING, FINISHED, FINISHED]


@pytest.mark.parametrize(
    ("own_label", "driver_done"), list(itertools.product(["true", DRIVER, CC], [None, False, True]))
)
def test_a_mig_manager_without_a_pod_returns_only_if_a_working_driver_manager_has_stopped_it(
    own_label, driver_done
):
    pods = [] if driver_done is None else [pod(DRIVER, done=driver_done)]
    returns = (own_label, driver_done) == (DRIVER, False)
    assert owner(MIG, {D + "mig-manager": own_label}, pods) == (WORKING if returns else GONE)


@pytest.mark.parametrize(
    ("validator", "awaits"),
    list(itertools.product(["true", VGPU, CC], [(True,), (False,), (True, True), (True, False)])),
)
def test_a_deadlock_takes_the_paused_validator_and_every_pod_waiting_for_it(validator, awaits):
    labels = {D + "sandbox-validator": validator, "nvidia.com/vgpu.config.state": "pending"}
    deadlocked = (validator, awaits) in [(VGPU, (True,)), (VGPU, (True, True))]
    assert owner(VGPU, labels, [pod(VGPU, awaits=each) for each in awaits]) == (
        "cannot start again" if deadlocked else WORKING
    )


@pytest.mark.parametrize(
    ("mode", "state", "alone", "with_the_agents_word"),
    [
        ("on", "on", "may have finished", "is stuck"),
        (None, "off", "may have finished", "is stuck"),
        (None, None, "may have finished", "is stuck"),
        ("on", "off", WORKING, WORKING),
        ("on", "failed", WORKING, WORKING),
        ("on", None, WORKING, WORKING),
    ],
)
def test_the_cc_manager(mode, state, alone, with_the_agents_word):
    labels = {"nvidia.com/cc.mode": mode, "nvidia.com/cc.mode.state": state}
    assert owner(CC, labels, [pod(CC)]) == owner(CC, labels, [pod(CC)], stuck=[Pause(MIG)]) == alone
    assert owner(CC, labels, [pod(CC)], stuck=[Pause(CC)]) == with_the_agents_word


def test_lifting_keeps_the_setting_and_the_other_pauses():
    labels = {D + "dcgm": f"ours_{MIG}_{DRIVER}", D + "gfd": MIG, D + "client": DRIVER}
    assert lifted(labels, holds_on(labels, [])[:1]) == {D + "dcgm": f"ours_{DRIVER}", D + "gfd": "true"}
