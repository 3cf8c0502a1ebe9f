"""The wait between two writes to one node."""

from dev.fleet_objects import serving_node
from gpuwarden.controller.backoff import Backoff
from gpuwarden.controller.steps import Act, ActKind
from gpuwarden.objects.node import Node

NODE = Node.of(serving_node("gpu-1"))
FIRST, SECOND, THIRD = (Act(ActKind(name, "", "", 0), NODE, {}, "act", "why") for name in "abc")


def waits(acts, is_conflict=False):
    backoff, now, found = Backoff(), 0.0, []
    for act in acts:
        backoff.note(act, started := now, is_conflict=is_conflict)
        while not backoff.due([act], now):
            now += 0.25
        found.append(now - started)
    return found


def test_steps_that_lead_on_do_not_slow_down():
    assert waits([FIRST, SECOND, THIRD]) == [0.25, 0.25, 0.25]


def test_writes_that_are_undone_slow_down_even_if_they_take_turns():
    assert waits([FIRST, SECOND] * 5) == [0.25, 0.25, 0.5, 1, 2, 4, 8, 16, 30, 30]


def test_a_conflict_waits_a_second_at_most():
    assert waits([FIRST] * 5, is_conflict=True) == [0.25, 0.5, 1, 1, 1]


def test_a_node_with_nothing_to_write_starts_afresh():
    backoff = Backoff()
    backoff.note(FIRST, 0, is_conflict=False)
    assert (backoff.due([FIRST], 0), backoff.due([], 0), backoff.due([FIRST], 0)) == ([], [], [FIRST])
