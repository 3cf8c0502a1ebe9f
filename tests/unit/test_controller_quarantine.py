"""When the controller closes a node, and when it reopens one."""

import json
import random

import pytest

from dev.operator_objects import cluster_policy
from dev.races.controlled import merge_patched
from gpuwarden.objects.kinds import NODES
from gpuwarden.objects.node import Node
from tests.support.controller import CLOSED, FOREIGN, QUARANTINE, RECORD, TOLERANT, closure, daemon_set
from tests.support.plans import controlled, label, node, report, taints, waits

SOFT = {"key": QUARANTINE, "effect": "PreferNoSchedule"}
WEEK = 7 * 86400


def closed_fleet(**settings):
    fleet = controlled(node("gpu-1", "False"), quarantine=settings)
    assert fleet.run(10) == ["close gpu-1"]
    return fleet


def test_a_node_is_closed_after_ten_seconds_and_the_record_comes_with_the_act():
    unreachable = {"key": "other", "effect": "NoExecute", "timeAdded": "2026-01-01T00:00:00Z"}
    fleet = controlled(node("gpu-1", "False", taints=[FOREIGN, unreachable]))

    assert (fleet.run(9), fleet.run(1), fleet.run(1)) == ([], ["close gpu-1"], [])
    assert taints(fleet) == [FOREIGN, unreachable, CLOSED]
    why = "GPUHealthy was False (Xid): GPU 3: Xid 79"
    assert json.loads(fleet.nodes["gpu-1"]["metadata"]["annotations"][RECORD]) == {
        "version": 1,
        "closed": {"at": "2026-06-01T00:00:10Z", "method": "taint", "why": why},
    }


@pytest.mark.parametrize(
    "interruption",
    [
        lambda fleet: (report(fleet, "True"), report(fleet, "False")),
        lambda fleet: (report(fleet, "Unknown"), report(fleet, "False")),
        lambda fleet: fleet.restart(),
        lambda fleet: fleet.list_again(NODES),
        lambda fleet: fleet.patch("gpu-1", {"metadata": {"uid": "another"}}),
    ],
    ids=["health", "unknown", "a new leader", "a gap in the watch", "a new node of that name"],
)
def test_the_wait_begins_again_after(interruption):
    fleet = controlled(node("gpu-1", "False"))
    assert fleet.run(9) == []
    interruption(fleet)
    assert (fleet.run(9), fleet.run(1)) == ([], ["close gpu-1"])


@pytest.mark.parametrize("status", ["Unknown", None])
def test_doubt_neither_closes_nor_opens(status):
    fleet = controlled(node("open", status), node("closed", status, taints=[CLOSED], annotations=closure()))
    assert fleet.run(WEEK) == []


def test_a_silent_agent_neither_closes_nor_opens():
    fleet = controlled(node("open"), node("closed", taints=[CLOSED], annotations=closure()))
    report(fleet, "False", "open", with_heartbeat=True)
    report(fleet, "True", "closed", with_heartbeat=True)
    assert fleet.run(901) == []


def test_an_agent_that_dies_just_after_its_good_news_does_not_reopen_the_node():
    fleet = closed_fleet()
    report(fleet, "True", with_heartbeat=True)
    assert fleet.run(600) == []
    report(fleet, "True", with_heartbeat=True)
    assert fleet.run() == ["reopen gpu-1"]


def test_a_node_that_is_down_is_not_reopened():
    report(fleet := closed_fleet(), "True", ready="Unknown")
    assert fleet.run(WEEK) == []


@pytest.mark.parametrize(("gap", "later"), [(WEEK - 11, []), (WEEK - 10, ["reopen gpu-1"])])
def test_a_second_failure_within_a_week_waits_for_a_person(gap, later):
    report(fleet := closed_fleet(), "True")
    assert (fleet.run(599), fleet.run(1), taints(fleet)) == ([], ["reopen gpu-1"], [])

    fleet.run(gap)
    fleet.restart()
    report(fleet, "False")
    assert fleet.run(10) == ["close gpu-1"]
    report(fleet, "True")
    assert fleet.run(10 * WEEK) == later
    assert list(waits(fleet)) == ([] if later else ["release gpu-1"])


def test_the_taint_is_hard_only_while_every_daemon_set_tolerates_it():
    fleet = controlled(
        node("gpu-1", "False"),
        daemon_set("driver", TOLERANT),
        daemon_set("dcgm", TOLERANT[:1]),
        quarantine={"method": "taint"},
    )
    (act,) = fleet.plan(10).writes
    assert "the DaemonSet nvidia-dcgm does not tolerate it" in act.why and "daemonsets.tolerations" in act.why
    assert (fleet.run(), taints(fleet)) == (["close gpu-1"], [SOFT])

    fleet.put(daemon_set("dcgm", [{"operator": "Exists"}]))
    assert (fleet.run(), taints(fleet)) == (["retaint gpu-1"], [CLOSED])
    fleet.put(daemon_set("device-plugin", [{"key": QUARANTINE, "operator": "Exists", "effect": "NoExecute"}]))
    assert (fleet.run(), taints(fleet)) == (["retaint gpu-1"], [SOFT])


@pytest.mark.parametrize(
    "objects",
    [
        [node("gpu-1", "False"), cluster_policy({}, "elsewhere")],
        [node("gpu-1", "False", {"nvidia.com/gpu-driver-upgrade-state": "upgrade-done"})],
    ],
)
def test_the_taint_is_soft_where_it_looks_in_the_wrong_namespace(objects):
    (fleet := controlled(*objects, quarantine={"method": "taint"})).run(10)
    assert taints(fleet) == [SOFT]


def test_a_removed_taint_is_put_back_even_if_the_node_has_just_recovered():
    report(fleet := closed_fleet(), "True")
    fleet.patch("gpu-1", {"spec": {"taints": [FOREIGN]}})
    assert (fleet.run(), taints(fleet)) == (["restore gpu-1"], [FOREIGN, CLOSED])


def test_a_cordon_is_never_lifted_and_is_forgotten_once_it_is_another_s():
    fleet = closed_fleet(method="cordon")
    assert fleet.nodes["gpu-1"]["spec"] == {"taints": [], "unschedulable": True}
    fleet.patch("gpu-1", {"spec": {"unschedulable": None}, "metadata": {"managedFields": None}})
    assert fleet.run() == ["close gpu-1"]

    report(fleet, "True")
    assert (fleet.run(WEEK), list(waits(fleet))) == ([], ["release gpu-1"])
    theirs = {"manager": "kubectl", "fieldsV1": {"f:spec": {"f:unschedulable": {}}}}
    fleet.patch("gpu-1", {"metadata": {"managedFields": [theirs]}})
    assert (fleet.run(), fleet.nodes["gpu-1"]["spec"]["unschedulable"]) == (["forget gpu-1"], True)


def test_someone_else_s_cordon_is_not_adopted():
    assert (
        controlled(node("gpu-1", "False", unschedulable=True), quarantine={"method": "cordon"}).run(10) == []
    )


@pytest.mark.parametrize(
    ("limit", "nodes", "closed"), [("10%", 5, 1), ("10%", 29, 2), ("10%", 30, 3), (4, 5, 4), ("100%", 5, 5)]
)
def test_the_cap_is_a_count_or_a_share_of_the_gpu_nodes(limit, nodes, closed):
    without_gpus = [{"kind": "Node", "metadata": {"name": f"cpu-{each}"}} for each in range(50)]
    failed = [node(f"gpu-{each}", "False") for each in range(nodes)]
    fleet = controlled(*without_gpus, *failed, quarantine={"maxNodes": limit})
    assert len(fleet.run(10)) == closed
    fleet.restart()
    assert (fleet.run(10), len(waits(fleet))) == ([], nodes - closed)


def test_a_free_place_goes_to_the_node_that_failed_first():
    fleet = closed_fleet(maxNodes=1)
    for name in ("gpu-9", "gpu-2"):
        fleet.put(node(name, "False"))
        assert fleet.run(10) == []
    report(fleet, "True")
    assert (fleet.run(600), fleet.run()) == (["reopen gpu-1"], ["close gpu-9"])


def test_a_write_that_got_no_answer_holds_its_place():
    fleet = controlled(node("gpu-1"), node("gpu-2", "False"), quarantine={"maxNodes": 1})
    (unanswered,) = fleet.plan(10).writes
    fleet.cache.note_write(unanswered, None, fleet.now)
    fleet.patch("gpu-1", {"status": node("gpu-1", "False")["status"]})
    fleet.list_again(NODES)
    assert [act.node.name for act in fleet.plan(10).writes] == ["gpu-2"]


@pytest.mark.parametrize("method", ["taint", "cordon"])
@pytest.mark.parametrize("seed", range(10))
def test_the_cap_holds_wherever_the_controller_is_killed(seed, method):
    chance, names = random.Random(seed), [f"gpu-{each}" for each in range(8)]
    fleet = controlled(
        *map(node, names), quarantine={"maxNodes": 3, "method": method, "releaseAfterSeconds": 20}
    )
    most = 0
    for _ in range(150):
        report(fleet, chance.choice(["False", "False", "True", "Unknown"]), chance.choice(names))
        if chance.random() < 0.2:
            fleet.patch(chance.choice(names), {"spec": {"taints": None, "unschedulable": None}})
        writes = fleet.plan(chance.choice([1, 11])).writes
        is_killed = chance.random() < 0.3
        for act in chance.sample(writes, chance.randint(0, len(writes))) if is_killed else writes:
            fleet.write(act)
        if is_killed:
            fleet.restart()
        most = max(most, sum(any(each["spec"].values()) for each in fleet.nodes.values()))
    assert most == 3


@pytest.mark.parametrize(
    ("settings", "reports"),
    [({"quarantine": {"mode": "report"}}, 1), ({"trial": True}, 1), ({"quarantine": {"mode": False}}, 0)],
)
def test_only_enforce_writes(settings, reports):
    plan = controlled(node("gpu-1", "False"), **settings).plan(10)
    assert (plan.writes, len(plan.reports)) == ([], reports)


def test_hands_off_stops_everything_and_a_closed_node_still_counts():
    hands_off = {"gpuwarden.dev/hands-off": ""}
    fleet = controlled(
        node("closed", taints=[CLOSED], annotations=closure() | hands_off),
        node("failed", "False", annotations=hands_off),
        node("other", "False"),
    )
    assert (fleet.run(WEEK), set(waits(fleet))) == ([], {"hands-off closed", "hands-off failed", "cap other"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 2, "closed": []}', "it has version 2"),
        ('{"version": 1, "closed": {"at": "2026-01-01T00:00:00", "method": "taint", "why": ""}}', "timezone"),
        ("", "truncated"),
        ("[" * 100_000, "object"),
    ],
    ids=["later", "no zone", "empty", "deep"],
)
def test_a_record_that_cannot_be_read_is_never_overwritten(text, cause):
    fleet = controlled(node("gpu-1", "False", annotations={RECORD: text}))
    assert fleet.run(10) == []
    assert cause in waits(fleet)["unreadable-record gpu-1"]


@pytest.mark.parametrize(
    ("change", "end"),
    [
        ({"nvidia.com/vgpu.config.state": "pending"}, {"nvidia.com/vgpu.config.state": "success"}),
        ({"nvidia.com/cc.mode": "on", "nvidia.com/cc.mode.state": "off"}, {"nvidia.com/cc.mode.state": "on"}),
    ],
)
def test_a_write_waits_for_a_vgpu_or_cc_change_until_that_is_thirty_minutes_old(change, end):
    fleet = controlled(
        node("gpu-1", "True", change), node("gpu-2", "True", change), quarantine={"maxNodes": 2}
    )
    fleet.run(1000)
    for name in ("gpu-1", "gpu-2"):
        report(fleet, "False", name)
    assert list(waits(fleet, 10)) == ["fragile-change gpu-1", "fragile-change gpu-2"]

    label(fleet, end)
    assert (fleet.run(), fleet.run(789), fleet.run(1)) == (["close gpu-1"], [], ["close gpu-2"])


def test_a_mig_change_delays_nothing():
    fleet = controlled(node("gpu-1", "False", {"nvidia.com/mig.config.state": "pending"}))
    assert fleet.run(10) == ["close gpu-1"]


def test_an_older_watch_event_does_not_overwrite_the_controllers_own_write():
    fleet = controlled(node("gpu-1", "False"))
    (act,) = fleet.plan(10).writes
    stored = merge_patched(fleet.nodes["gpu-1"], act.patch)
    stored["metadata"]["resourceVersion"] = "written"
    fleet.cache.note_write(act, stored, fleet.now)

    fleet.cache.put(NODES, "gpu-1", act.node, fleet.now)
    assert fleet.plan(10).writes == []
    fleet.cache.put(NODES, "gpu-1", Node.of(stored), fleet.now)
    fleet.cache.put(NODES, "gpu-1", act.node, fleet.now)
    assert [each.kind.label for each in fleet.plan(10).writes] == ["close"]


def test_the_closure_of_an_open_node_with_no_sign_of_a_gpu_is_dropped():
    bare = node("cpu", None, annotations=closure())
    bare["metadata"]["labels"], bare["status"] = {}, {}
    fleet = controlled(bare)
    assert (fleet.run(), fleet.run(WEEK), taints(fleet, "cpu")) == (["forget cpu"], [], [])
