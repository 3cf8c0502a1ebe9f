"""`gpuwarden controller` as a process, with the chart's config, rights and policy."""

import signal
from contextlib import contextmanager

import pytest

from dev.chart import POLICIES, registered
from dev.control_plane import NODES
from dev.controller import LocalController, enforcing
from dev.fleet_objects import operand_pod
from dev.operand_pods import gpu_pod
from dev.processes import wait_until
from tests.support.api_relay import ApiRelay
from tests.support.children import SharedSeconds, children_run_first
from tests.support.controller import (
    CLOSED,
    DAEMON_SETS,
    FOREIGN,
    HELD,
    PLUGIN,
    PODS,
    QUARANTINE,
    TOLERANT,
    Site,
    daemon_set,
)
from tests.support.fleet import gpuwarden
from tests.support.scheduler import placed, running

QUICK = {"afterSeconds": 1, "releaseAfterSeconds": 1, "maxNodes": 2}
ENFORCING = enforcing(quarantine=QUICK, pauses={"afterSeconds": 1})
ABANDONED = {PLUGIN: "paused-for-mig-change", "nvidia.com/mig.config.state": "failed"}
WAITING = "gpuwarden_controller_waiting_nodes"
LEASE = "/apis/coordination.k8s.io/v1/namespaces/gpuwarden/leases/gpuwarden-controller"


@pytest.fixture
def site(own_plane):
    (site := Site(own_plane)).clear()
    return site


def wait_for_metric(controller, value, name, **labels):
    controller.process.wait_until(lambda: controller.metric(name, **labels) == value, f"{name} to be {value}")


def cut_lease_short(site):
    """A rival waits for as long as the Lease says, which is otherwise 15 s."""
    site.admin.patch(LEASE, {"spec": {"leaseDurationSeconds": 1}})


def test_by_default_it_only_reports_and_audits(site):
    site.add("failed", "False")
    site.add("paused", "True", ABANDONED, offers={"nvidia.com/gpu": 0})
    site.add("new", taints=[HELD])
    for node in ("paused", "new"):
        site.add_pod(operand_pod("driver", node))
    before = site.admin.get(NODES)["items"]

    values = {"controller": {"quarantine": QUICK, "pauses": {"afterSeconds": 1}}}
    with LocalController(site.plane, values) as controller:
        assert site.event("failed", "WouldCloseNode") == (
            "With mode enforce, the controller would close the node with a NoSchedule taint, "
            "because GPUHealthy was False (Xid): GPU 3: Xid 79"
        )
        assert "lift paused-for-mig-change from device-plugin" in site.event("paused", "WouldLiftPause")
        assert "remove the start-up taint" in site.event("new", "WouldOpenNode")
        wait_for_metric(controller, 3, "gpuwarden_controller_actions_total", result="reported")
        wait_for_metric(controller, 1, "gpuwarden_fleet_findings", rule="pause-abandoned")
        assert controller.metric("gpuwarden_fleet_nodes", state="failed") == 1
        assert controller.metric("gpuwarden_fleet_gpus_present") == 24
        assert controller.metric("gpuwarden_fleet_unchecked") == 0
        assert controller.get("/healthz") == "ok\n"

    assert site.admin.get(NODES)["items"] == before
    assert controller.process.popen.returncode == 0
    assert '"WARNING"' not in controller.process.output().upper()


def test_a_node_is_closed_kept_closed_reopened_and_then_left_to_a_person(site):
    site.add("gpu-1", taints=[FOREIGN])
    with LocalController(site.plane, ENFORCING) as controller:
        site.report("gpu-1", "False")
        site.wait_for_taints("gpu-1", FOREIGN, CLOSED)
        assert "GPU 3: Xid 79" in site.event("gpu-1", "NodeClosed")

        site.patch("gpu-1", spec={"taints": None})
        site.wait_for_taints("gpu-1", CLOSED)
        site.report("gpu-1", "True")
        site.wait_for_taints("gpu-1")
        assert "GPUHealthy has been True" in site.event("gpu-1", "NodeReopened")

        site.report("gpu-1", "False")
        site.wait_for_taints("gpu-1", CLOSED)
        site.report("gpu-1", "True")
        assert "failed again within a week" in site.event("gpu-1", "NodeAwaitsRelease")
        wait_for_metric(controller, 1, WAITING, reason="release")

        assert gpuwarden("release", "gpu-1", kubeconfig=site.plane.kubeconfig).exit_code == 0
        wait_for_metric(controller, 0, "gpuwarden_controller_closed_nodes")
        assert site.taints("gpu-1") == []
        assert controller.metric("gpuwarden_controller_actions_total", result="failed") == 0


def test_a_pause_is_lifted_and_a_new_node_opened_once_their_drivers_are_ready(site):
    site.add("paused", "True", ABANDONED)
    site.add("new", taints=[FOREIGN, HELD])
    with LocalController(site.plane, ENFORCING) as controller:
        assert "the driver is not ready" in site.event("paused", "PauseNotLifted")
        assert controller.metric(WAITING, reason="startup") == 1
        assert (site.plane.labels("paused")[PLUGIN], HELD in site.taints("new")) == (ABANDONED[PLUGIN], True)

        for node in ("paused", "new"):
            site.add_pod(operand_pod("driver", node))

        assert "mig.config.state is failed, and the driver is ready" in site.event("paused", "PauseLifted")
        assert site.plane.labels("paused")[PLUGIN] == "true"
        site.wait_for_taints("new", FOREIGN)
        assert [each["pause"] for each in site.record("paused")["lifts"]] == ["paused-for-mig-change"]


def test_a_manager_s_pod_that_cannot_be_scheduled_does_not_keep_a_pause_for_ever(site):
    site.add("paused", "True", ABANDONED)
    site.add_pod(operand_pod("driver", "paused"))
    for node in ("paused", "other"):
        manager = operand_pod("mig-manager", node) | {"status": {"phase": "Pending"}}
        field = {"key": "metadata.name", "operator": "In", "values": [manager["spec"].pop("nodeName")]}
        required = {"nodeSelectorTerms": [{"matchFields": [field]}]}
        manager["spec"]["affinity"] = {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}
        }
        site.add_pod(manager)

    with LocalController(site.plane, ENFORCING):
        assert "mig.config.state is failed" in site.event("paused", "PauseLifted")
    assert site.plane.labels("paused")[PLUGIN] == "true"


def test_the_cap_holds_through_a_crash_and_a_change_of_leader(site):
    for number in range(5):
        site.add(f"gpu-{number}", "False")
    with LocalController(site.plane, ENFORCING) as first:
        wait_for_metric(first, 3, WAITING, reason="cap")
        wait_for_metric(first, 2, "gpuwarden_controller_closed_nodes")
        closed = site.closed()
        second = LocalController(site.plane, ENFORCING)
        second.start()
        with second.process:
            wait_for_metric(second, 0, "gpuwarden_controller_leader")
            assert second.metric(WAITING) is None
            first.process.kill()
            cut_lease_short(site)
            site.patch(closed[0], spec={"taints": None})

            wait_for_metric(second, 3, WAITING, reason="cap")
            site.wait_for_taints(closed[0], CLOSED)
            assert site.closed() == closed and len(closed) == 2

            site.admin.delete(f"{NODES}/{closed[0]}")
            wait_for_metric(second, 2, WAITING, reason="cap")
            wait_until(lambda: len(site.closed()) == 2, "the free place to be taken")
            second.stop()


def test_a_leader_that_was_frozen_past_its_lease_writes_nothing_from_what_it_remembers(site, tmp_path):
    site.add("gpu-1")
    missed = SharedSeconds(tmp_path / "missed")
    clock = f"import time\nreal = time.monotonic\ntime.monotonic = lambda: real() + {missed.code}"
    with children_run_first(clock), LocalController(site.plane, ENFORCING) as frozen:
        frozen.process.popen.send_signal(signal.SIGSTOP)
        try:
            holder = site.admin.get(LEASE)["spec"]["holderIdentity"]
            missed.set(15)
            cut_lease_short(site)
            with LocalController(site.plane, enforcing(quarantine={"afterSeconds": 3600})):
                assert site.admin.get(LEASE)["spec"]["holderIdentity"] != holder
                site.report("gpu-1", "False")
                frozen.process.popen.send_signal(signal.SIGCONT)
                frozen.process.wait_until(lambda: "no longer leading" in frozen.process.output(), "its news")
                wait_for_metric(frozen, 0, "gpuwarden_controller_synced")
                frozen.stop()
        finally:
            frozen.process.kill()
    assert site.taints("gpu-1") == []


def test_it_does_nothing_while_a_watch_is_broken(site):
    role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/gpuwarden-controller"
    site.add("gpu-1")
    with ApiRelay(site.plane) as relay, LocalController(site.plane, ENFORCING, relay.url) as controller:
        rules = site.admin.get(role)["rules"]
        try:
            site.admin.patch(role, {"rules": [each for each in rules if each["resources"] != ["daemonsets"]]})
            wait_until(
                lambda: relay.cut() or "daemonsets.apps is forbidden" in controller.process.output(),
                "403",
                interval=1,
            )
            site.report("gpu-1", "False")
            asked = len(relay.requests)
            wait_until(lambda: str(relay.requests[asked:]).count("PATCH /apis/coordination") > 2, "renewals")

            assert controller.metric("gpuwarden_controller_leader") == 1
            assert (controller.metric("gpuwarden_controller_synced"), site.taints("gpu-1")) == (0, [])
        finally:
            site.admin.patch(role, {"rules": rules})
        site.wait_for_taints("gpu-1", CLOSED)


def test_a_cordon_is_lifted_only_by_release_and_only_while_it_is_ours(site):
    def release(node):
        return gpuwarden("release", node, kubeconfig=site.plane.kubeconfig)

    def is_cordoned(node):
        return site.node(node)["spec"].get("unschedulable", False)

    for node in ("ours", "theirs"):
        site.add(node, "False")
    with LocalController(site.plane, enforcing(quarantine=QUICK | {"method": "cordon"})) as controller:
        assert "maxUnavailable" in site.event("ours", "NodeClosed")
        site.event("theirs", "NodeClosed")
        for node in ("ours", "theirs"):
            site.report(node, "True")
        wait_for_metric(controller, 2, WAITING, reason="release")
    for verb in ("uncordon", "cordon"):
        site.plane.run("kubectl", verb, "theirs")

    site.plane.set_labels("ours", {"nvidia.com/gpu-driver-upgrade-state": "upgrade-required"})
    refused = release("ours")
    assert refused.exit_code == 1 and "its driver upgrade is queued" in refused.stderr and is_cordoned("ours")

    note = "nvidia.com/gpu-driver-upgrade.node-initial-state.unschedulable"
    skip = {"nvidia.com/gpu-driver-upgrade.skip": "true"}
    site.patch("ours", metadata={"labels": skip, "annotations": {note: "true"}})
    assert (release("ours").exit_code, release("theirs").exit_code) == (0, 0)
    assert (is_cordoned("ours"), is_cordoned("theirs")) == (False, True)
    assert note not in site.node("ours")["metadata"]["annotations"]


@contextmanager
def scheduling(plane):
    with (
        running(plane, "kube-scheduler"),
        running(plane, "kube-controller-manager", "--controllers=daemonset"),
    ):
        yield


def test_no_new_pod_lands_on_a_failed_node_while_running_pods_stay_and_operands_return(site):
    def plugin_pod():
        return next(iter(site.admin.get(PODS, {"fieldSelector": "spec.nodeName=failing"})["items"]), None)

    def job(**spec):
        return gpu_pod(tolerations=TOLERANT[:1], **spec)

    jobs, pinned = "/api/v1/namespaces/jobs/pods", {"nodeSelector": {"which": "failing"}}
    site.plane.ensure_account("jobs")
    for node in ("failing", "healthy"):
        site.add(node, "True", {"which": node})
    site.admin.create(DAEMON_SETS, daemon_set("device-plugin", TOLERANT[:1]))
    values = enforcing(quarantine=QUICK | {"method": "taint"})
    with scheduling(site.plane), LocalController(site.plane, values) as controller:
        earlier = placed(site.plane, "jobs", job(**pinned))
        site.report("failing", "False")

        site.wait_for_taints("failing", {"key": QUARANTINE, "effect": "PreferNoSchedule"})
        assert "nvidia-device-plugin does not tolerate it" in site.event("failing", "NodeClosed")
        wait_for_metric(controller, 1, "gpuwarden_controller_closed_nodes", by="PreferNoSchedule")

        site.admin.patch(
            f"{DAEMON_SETS}/nvidia-device-plugin",
            {
                "spec": {
                    "updateStrategy": {"type": "OnDelete"},
                    "template": {"spec": {"tolerations": TOLERANT}},
                }
            },
        )
        site.wait_for_taints("failing", CLOSED)

        operand = wait_until(plugin_pod, "the operand")["metadata"]
        site.admin.delete(f"{PODS}/{operand['name']}", {"gracePeriodSeconds": 0})
        wait_until(
            lambda: (pod := plugin_pod()) and pod["metadata"]["uid"] != operand["uid"], "a new operand"
        )
        assert [placed(site.plane, "jobs", job())["spec"]["nodeName"] for _ in range(6)] == ["healthy"] * 6
        waiting = f"{jobs}/{site.admin.create(jobs, job(**pinned))['metadata']['name']}"
        wait_until(lambda: "untolerated taint" in str(site.admin.get(waiting)["status"]), "its refusal")
        assert site.admin.get(f"{jobs}/{earlier['metadata']['name']}") == earlier

        site.report("failing", "True")
        wait_until(lambda: site.admin.get(waiting)["spec"].get("nodeName") == "failing", "the waiting pod")


def refusing(name, resource, operation, condition):
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]}
    spec = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": f"!({condition})", "reason": "Forbidden"}],
    }
    binding = {"policyName": name, "validationActions": ["Deny"]}
    return [
        {"kind": kind, "metadata": {"name": name}, "spec": each}
        for kind, each in zip(POLICIES, (spec, binding), strict=True)
    ]


def test_a_node_that_cannot_be_written_costs_only_itself(site):
    for name in ("a-locked", "b"):
        site.add(name, "False")
    with (
        registered(site.plane, refusing("lock", "nodes", "UPDATE", "object.metadata.name == 'a-locked'")),
        LocalController(site.plane, enforcing(quarantine=QUICK | {"maxNodes": 1})),
    ):
        site.wait_for_taints("b", CLOSED)
        site.report("b", "True")
        assert "cannot close the node with a NoSchedule taint: " in site.event("a-locked", "WriteFailed")


def test_an_event_outlasts_a_spell_of_refusals(site):
    site.add("gpu-1")
    with LocalController(site.plane, ENFORCING) as controller:
        with registered(site.plane, refusing("starting", "events", "CREATE", "true")):
            site.report("gpu-1", "False")
            controller.process.wait_until(
                lambda: "cannot record an Event" in controller.process.output(), "a 403"
            )
        assert "GPU 3: Xid 79" in site.event("gpu-1", "NodeClosed")


def test_a_write_whose_answer_is_lost_gets_its_event(site):
    site.add("gpu-1", "False")
    with ApiRelay(site.plane) as relay:
        relay.swallowed = b"PATCH /api/v1/nodes/"
        with LocalController(site.plane, ENFORCING, relay.url) as controller:
            assert "GPU 3: Xid 79" in site.event("gpu-1", "NodeClosed")
            assert controller.metric("gpuwarden_controller_actions_total", result="written") == 0
