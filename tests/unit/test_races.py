import random

import pytest

from dev.races import scenarios, writers
from dev.races.stores import through_rules
from dev.races.world import Harm, World, play_every_order, play_one_order
from gpuconfig.settings.config import Config

GUARDED = through_rules(Config())
UNGUARDED = through_rules(Config(trial=True))
PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
LABELLED = dict.fromkeys(writers.CONTAINER, "true")


def harms_in_every_order(stack, actor_count, store):
    tallies = [play_every_order(world, store) for world in scenarios.worlds(stack, actor_count)]
    return {str(harm) for tally in tallies for harm in tally.harms}


@pytest.mark.parametrize("actor_count", [2, 3])
@pytest.mark.parametrize("stack", scenarios.STACKS, ids=lambda stack: stack.name)
def test_no_order_does_harm(stack, actor_count):
    assert harms_in_every_order(stack, actor_count, GUARDED) == set()


def test_no_sampled_order_of_four_or_five_does_harm():
    chance = random.Random(4)
    played = [play_one_order(world, GUARDED, chance) for world in scenarios.sample(3000, (4, 5), chance)]
    assert [world for world in played if world.final_harms()] == []


@pytest.mark.parametrize("stack", [scenarios.CONTAINER, scenarios.VGPU], ids=lambda stack: stack.name)
def test_the_same_orders_do_harm_without_the_guard(stack):
    assert harms_in_every_order(stack, 2, UNGUARDED) == {
        "an admin's choice was lost",
        "a label was left paused",
        "a label was blanked",
        "an operand started during maintenance",
    }


def test_the_ledger_notices_refusals():
    world = World.start({PLUGIN: "true", "nvidia.com/gpu.deploy.driver": "true"}, (
        writers.driver_manager(), writers.operator(writers.CONTAINER),
    ))  # fmt: skip
    assert play_every_order(world, lambda *_: None).harms == {Harm.MANAGER_REFUSED, Harm.FRESH_READ_REFUSED}


def test_the_ledger_notices_a_guard_that_swallows_pauses():
    world = World.start(LABELLED, (writers.mig_manager(),))
    assert play_every_order(world, lambda live, *_: live).harms == {Harm.STARTED_EARLY, Harm.POD_STAYS}


def test_the_ledger_notices_a_guard_that_keeps_a_pod_which_a_manager_waits_for():
    def keeps_true(live, account, patch):
        old_false = account != "admin" and patch.get(PLUGIN) == "false" and live[PLUGIN] == "true"
        return GUARDED(live, account, patch) | ({PLUGIN: "true"} if old_false else {})

    world = World.start(
        LABELLED | {PLUGIN: "false"}, (writers.mig_manager(), writers.admin({PLUGIN: "true"}))
    )
    assert play_every_order(world, keeps_true).harms == {Harm.POD_STAYS, Harm.LEFT_PAUSED}
    assert play_every_order(world, GUARDED).harms == set()


def test_an_evicted_manager_starts_again_and_lifts_its_pause():
    world = World.start(LABELLED, (writers.mig_manager(), writers.driver_manager()))
    for index in [0, 0, 1, 1, 1, 1]:
        world = world.move(index, GUARDED)
    assert (world.progress[0].done, dict(world.labels)[PLUGIN]) == (0, "paused-for-mig-change")
    assert dict(play_one_order(world, GUARDED, random.Random(1)).labels)[PLUGIN] == "true"


@pytest.mark.parametrize(("store", "harms"), [(GUARDED, set()), (UNGUARDED, {Harm.CHOICE_LOST})])
def test_an_opt_out_outlives_a_blink_of_nfd(store, harms):
    actors = (writers.operator(writers.CONTAINER, blink=True), writers.admin({PLUGIN: "false"}))
    assert play_every_order(World.start(LABELLED, actors), store).harms == harms


@pytest.mark.parametrize(("store", "harms"), [(GUARDED, set()), (UNGUARDED, {Harm.UPGRADE_REWOUND})])
def test_the_orphan_pass_does_not_rewind_an_upgrade(store, harms):
    world = World.start(
        {"nvidia.com/gpu-driver-upgrade-state": "upgrade-done"},
        (writers.orphan_pass(), writers.upgrade_controller()),
    )
    assert play_every_order(world, store).harms == harms


def test_the_documented_limit_a_pause_that_the_operator_deletes_is_lost():
    actors = (writers.operator(writers.CONTAINER, blink=True), writers.driver_manager())
    assert play_every_order(World.start(LABELLED, actors), GUARDED).harms == {Harm.STARTED_EARLY}
