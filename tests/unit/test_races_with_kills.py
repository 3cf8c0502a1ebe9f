"""The controller's lifts, beside managers that are killed at every step."""

import itertools
import random

import pytest

from dev.races.changes import SITES
from dev.races.kills import Fate, Kill, Play
from gpuwarden.controller.features import pauses as lifts
from gpuwarden.fleet import lift_proofs as proofs

CHANGES = {f"{site.name}: {change.name}": (site, change) for site in SITES for change in site.changes}


def kills_of(change):
    return [None, *itertools.starmap(Kill, itertools.product(range(len(change.first_run)), Fate))]


def play(name, kill=None, controller_dies_at=None):
    site, change = CHANGES[name]
    return Play(site, [(change, kill)]).play(random.Random(controller_dies_at or 0), controller_dies_at)


def harms(outcome):
    return [*outcome.started_early, *outcome.ignored]


@pytest.mark.parametrize("name", CHANGES)
def test_a_manager_and_the_controller_are_killed_at_every_step(name):
    for kill in kills_of(CHANGES[name][1]):
        undisturbed = play(name, kill)
        assert harms(undisturbed) == [], kill
        for step in range(undisturbed.steps):
            assert harms(play(name, kill, step)) == [], (kill, step)


@pytest.mark.parametrize("site", SITES, ids=lambda site: site.name)
def test_several_managers_at_once_in_sampled_orders(site):
    by_manager = [list(each) for _, each in itertools.groupby(site.changes, lambda change: change.actor)]
    lifted = 0
    for seed in range(150):
        chance = random.Random(seed)
        changes = [
            chance.choice(each) for each in chance.sample(by_manager, chance.randint(2, len(by_manager)))
        ]
        killed = [(change, chance.choice(kills_of(change))) for change in changes]
        outcome = Play(site, killed).play(chance, chance.randrange(30))
        assert harms(outcome) == [], seed
        lifted += bool(outcome.lifted)
    assert lifted


MIG, VGPU, CC, DRIVER = (
    f"paused-for-{each}" for each in ("mig-change", "vgpu-change", "cc-mode-change", "driver-upgrade")
)


@pytest.mark.parametrize(
    ("name", "kill", "controller_dies_at", "lifted", "reported"),
    [
        ("container: driver, resume lost", None, None, [DRIVER], set()),
        ("container: driver", Kill(4, Fate.GONE), None, [], {DRIVER}),
        ("container: MIG, fails without resuming", None, None, [MIG], set()),
        ("container: MIG", Kill(4, Fate.HANGS), None, [], {MIG}),
        ("container: MIG", Kill(4, Fate.REPLACED), None, [], set()),
        ("vgpu: vGPU, resume lost", None, None, [VGPU], set()),
        ("vgpu: vGPU", Kill(4, Fate.REPLACED), None, [VGPU], set()),
        ("vgpu: vGPU", Kill(5, Fate.REPLACED), None, [VGPU, VGPU], set()),
        ("passthrough: CC", Kill(6, Fate.HANGS), None, [CC], set()),
        ("passthrough: CC", Kill(6, Fate.HANGS), 5, [], {CC}),
        ("passthrough: CC, the hardware had drifted", Kill(6, Fate.HANGS), None, [], {CC}),
    ],
)
def test_what_is_lifted_and_what_is_reported(name, kill, controller_dies_at, lifted, reported):
    outcome = play(name, kill, controller_dies_at)
    assert (outcome.lifted, outcome.reported) == (lifted, reported)


@pytest.mark.parametrize("name", ["container: driver", "container: MIG", "vgpu: vGPU", "passthrough: CC"])
def test_the_model_notices_a_controller_that_lifts_by_age(name, monkeypatch):
    monkeypatch.setattr(
        proofs, "_PROOFS", dict.fromkeys(proofs.Pause, lambda _, keys: proofs.Proof(keys, ""))
    )
    assert play(name, Kill(4, Fate.HANGS)).started_early


def test_the_model_notices_a_controller_that_trusts_equal_cc_labels(monkeypatch):
    def trusting(scene, keys):
        labels = scene.node.labels
        return proofs.Proof(keys * (labels["nvidia.com/cc.mode"] == labels["nvidia.com/cc.mode.state"]), "")

    monkeypatch.setitem(proofs._PROOFS, proofs.Pause.CC, trusting)
    assert play("passthrough: CC, the mode is put back", Kill(5, Fate.HANGS)).started_early


def test_the_model_notices_a_pause_that_is_not_reported(monkeypatch):
    monkeypatch.setattr(lifts, "_report", lambda *_: None)
    assert play("container: MIG", Kill(4, Fate.HANGS)).ignored == {MIG}
