"""`doctor`, `audit`, `cleanup`, `release` and `unpause`, where the controller has been or should be."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from dev.chart import render
from dev.control_plane import NODES
from dev.controller import LocalController, enforcing
from dev.operator_objects import NODE_POOLS, define, existing, installed_operator, node_pool
from tests.support.charts import installed
from tests.support.controller import (
    CLOSED,
    DAEMON_SETS,
    FOREIGN,
    HELD,
    PLUGIN,
    QUARANTINE,
    STARTUP,
    TOLERANT,
    Site,
    closure,
    daemon_set,
)
from tests.support.doctor import run_doctor
from tests.support.fleet import found, gpuwarden

DEPLOYMENT = "/apis/apps/v1/namespaces/gpuwarden/deployments/gpuwarden-controller"
UPGRADE = "nvidia.com/gpu-driver-upgrade-state"


@pytest.fixture
def site(own_plane):
    (site := Site(own_plane)).clear()
    with installed_operator(own_plane, {}):
        yield site


def run(site, *arguments):
    return gpuwarden(*arguments, kubeconfig=site.plane.kubeconfig)


def doctors_lines(site):
    lines = (" ".join(line.split()) for line in run_doctor(site.plane.kubeconfig).stdout.splitlines())
    return [line for line in lines if line.split()[1] in ("controller", "tolerations")]


def verdicts(site):
    return [" ".join(line.split()[:2]) for line in doctors_lines(site)]


def test_doctor_and_audit_tell_of_a_start_up_taint_that_would_stay(site):
    assert doctors_lines(site) == []
    site.admin.create(NODES, {"metadata": {"name": "new"}, "spec": {"taints": [HELD]}})
    site.admin.create(DAEMON_SETS, daemon_set("driver", TOLERANT[:2]))

    controller, tolerations = doctors_lines(site)
    assert controller.startswith("failed controller the node new has the start-up taint, and no controller")
    assert tolerations.startswith(
        f"failed tolerations the DaemonSet nvidia-driver does not tolerate {STARTUP}"
    )
    assert found(run(site, "audit", "-o", "json")) == {
        "startup-taint-stays": ("fault", ["new"]),
        "taint-not-tolerated": ("fault", ["new"]),
    }

    site.clear()
    define(site.plane, NODE_POOLS, "NodePool")
    (pool := node_pool("training", {}))["spec"]["template"]["spec"]["startupTaints"] = [HELD]
    with existing(site.plane, NODE_POOLS, pool):
        assert "the NodePool training has the start-up taint" in doctors_lines(site)[0]


def test_doctor_follows_the_modes_of_the_installed_controller(site):
    site.admin.create(DAEMON_SETS, daemon_set("driver", TOLERANT[:1]))
    values = {"webhook": {"enabled": False}, "controller": enforcing()["controller"] | {"enabled": True}}
    with installed(site.plane, values):
        assert verdicts(site) == ["failed controller", "warning tolerations", "warning tolerations"]
        assert (
            f"with a cordon, which only a person lifts: add {{key: {QUARANTINE}, operator"
            in doctors_lines(site)[1]
        )

        status = dict.fromkeys(("replicas", "readyReplicas", "availableReplicas"), 1)
        site.admin.patch(f"{DEPLOYMENT}/status", {"status": status})
        site.admin.patch(f"{DAEMON_SETS}/nvidia-driver", daemon_set("driver", TOLERANT))
        site.add("new", taints=[HELD])
        assert verdicts(site) == ["ok controller", "ok tolerations", "ok tolerations"]
        assert "startup-taint-stays" not in found(run(site, "audit", "-o", "json"))

    values["controller"] = {"enabled": True, "quarantine": {"mode": "enforce", "method": "cordon"}}
    site.admin.delete(f"{NODES}/new")
    with installed(site.plane, values):
        assert verdicts(site) == ["failed controller"]


def cordon_as_the_controller(site, name, labels=None):
    site.add(name, "True", labels)
    patch = {"spec": {"unschedulable": True}, "metadata": {"annotations": closure("cordon")}}
    site.admin.patch(f"{NODES}/{name}", patch, params={"fieldManager": "gpuwarden-controller"})


def test_cleanup_lifts_only_our_cordon_and_not_under_an_upgrade(site):
    cordon_as_the_controller(site, "ours")
    cordon_as_the_controller(site, "queued", {UPGRADE: "upgrade-required"})
    cordon_as_the_controller(site, "upgrading", {UPGRADE: "pod-restart-required"})
    site.add("theirs", unschedulable=True, annotations=closure("cordon"))
    before = site.admin.get(NODES)["items"]
    assert run(site, "cleanup", "--dry-run").exit_code == 0
    assert site.admin.get(NODES)["items"] == before

    result = run(site, "cleanup", "--force")
    assert result.exit_code == 1 and result.stderr.count("the controller's cordon has to stay") == 2
    nodes = ("ours", "queued", "upgrading", "theirs")
    assert [name for name in nodes if site.node(name)["spec"].get("unschedulable")] == list(nodes[1:])
    assert [name for name in nodes if site.record(name)] == ["queued", "upgrading"]


def test_cleanup_names_each_node_that_it_reopens_without_word_of_its_health(site):
    for name, status in {"failed": "False", "healed": "True", "unknown": "Unknown"}.items():
        site.add(name, status, taints=[CLOSED], annotations=closure())
    site.add("new", "Unknown", taints=[HELD])
    lines = run(site, "cleanup", "--controller-only", "--dry-run").stderr.splitlines()
    assert [line for line in lines if line.startswith("Warning")] == [
        "Warning: failed has a failed GPU, and will take new pods again.",
        "Warning: unknown was closed for a failed GPU, has not been found healthy since, "
        "and will take new pods again.",
    ]


@pytest.mark.parametrize(
    ("status", "flags", "code"),
    [("True", [], 0), ("Unknown", [], 1), ("Unknown", ["--force"], 0), ("False", [], 1)],
)
def test_release_reopens_no_node_that_is_failed_and_one_in_doubt_only_by_force(site, status, flags, code):
    site.add("gpu-1", status, taints=[FOREIGN, CLOSED], annotations=closure())
    assert run(site, "release", "gpu-1", *flags).exit_code == code
    assert site.taints("gpu-1") == [FOREIGN, *[CLOSED] * code]


def test_unpause_says_what_the_controller_could_not_prove(site):
    site.add("gpu-1", "True", {PLUGIN: "paused-for-driver-upgrade"})
    result = run(site, "unpause", "gpu-1", "--yes")
    assert "may have left the driver half unloaded" in result.output
    assert site.plane.labels("gpu-1")[PLUGIN] == "true"


def test_cleanup_says_one_true_thing_of_each_node_in_mid_upgrade(site):
    cordon_as_the_controller(site, "ours", {UPGRADE: "pod-restart-required"})
    site.add("tainted", "False", {UPGRADE: "pod-restart-required"}, taints=[CLOSED], unschedulable=True)
    site.report("ours", "False")
    for flags, verb in [(["--dry-run"], "would not be"), ([], "not")]:
        lines = run(site, "cleanup", "--controller-only", *flags).stderr.splitlines()
        assert "To keep such a node closed, run `kubectl cordon` on it as soon as it is open." in lines
        assert [line for line in lines if "ours" in line or "tainted" in line] == [
            "Warning: tainted has a failed GPU, and will take new pods again once "
            "the cordon that someone else laid is lifted.",
            f"ours: {verb} cleaned: the controller's cordon has to stay, as its driver upgrade has not "
            "ended (pod-restart-required)",
        ]


@pytest.mark.parametrize("labels", [{"gpuwarden.dev/failure": "a1"}, {}], ids=["with an id", "without"])
def test_release_by_force_overrules_a_dead_agent_for_good_and_says_who_did_it(site, labels):
    died = datetime.now(UTC) - timedelta(minutes=1)
    site.add(
        "gpu-1",
        "False",
        labels | {"gpuwarden.dev/healthy": "false"},
        taints=[CLOSED],
        annotations=closure(),
        at=died,
    )
    assert (run(site, "release", "gpu-1", "--wait=1").exit_code, site.taints("gpu-1")) == (1, [CLOSED])
    assert (run(site, "release", "gpu-1", "--wait=0", "--force").exit_code, site.taints("gpu-1")) == (0, [])
    events = json.loads(run(site, "history", "gpu-1", "-o", "json").stdout)["events"]
    deeds = "released the failure a1 and " * bool(labels) + "reopened the node with --force"
    assert (events[-1]["reason"], events[-1]["message"]) == ("NodeReleased", f"admin {deeds}")

    site.add("other", "False")
    with LocalController(site.plane, enforcing(quarantine={"afterSeconds": 0, "maxNodes": 2})):
        site.wait_for_taints("other", CLOSED)
        assert site.taints("gpu-1") == []
        site.report("gpu-1", "False")
        site.wait_for_taints("gpu-1", CLOSED)


def test_the_chart_refuses_a_wait_for_a_pause_under_a_minute():
    render({"controller": {"pauses": {"afterSeconds": 60}}})
    with pytest.raises(RuntimeError, match="afterSeconds"):
        render({"controller": {"pauses": {"afterSeconds": 59}}})
