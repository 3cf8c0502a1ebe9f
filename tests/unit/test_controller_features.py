"""What the plan does for any feature."""

from gpuwarden.controller.feature import Allowance, Feature
from gpuwarden.controller.plan import plan_for
from gpuwarden.controller.steps import Act, ActKind, Note, Target, Wait
from tests.support.plans import controlled, node

NOTE = ActKind("note", "Noted", "WouldNote", 0)


def steps(seen, _situation):
    for name in ("first", "first", "second"):
        target = Target(f"/api/v1/namespaces/gpuwarden/configmaps/{seen.node.name}-{name}", "7")
        yield Act(NOTE, seen.node, {}, "", "", elsewhere=target, if_over_budget=Note(Wait("full"), seen.node))


def test_a_step_may_target_another_object_and_draws_on_the_one_budget():
    fleet = controlled(node("a", "False"), node("b", "False"))
    feature = Feature("pauses", [NOTE], [], bool, steps, {NOTE: lambda _: Allowance(3)})
    plan = plan_for(fleet.cache.situation(fleet.now), [feature])

    assert [act.target.path.rpartition("/")[2] for act in plan.writes] == ["a-first", "a-second", "b-first"]
    assert [(note.wait.label, note.node.name) for note in plan.notes] == [("full", "b")]
