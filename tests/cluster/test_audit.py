"""`audit`, `explain` and `unpause` against the real API server."""

import json
import os
import pty
import shlex
import subprocess
from contextlib import ExitStack, suppress
from datetime import UTC, datetime

import pytest
from rich.console import Console

from dev.control_plane import NODES
from dev.demo import fleet, mistakes
from dev.fleet_objects import operand_pod
from dev.operand_pods import vgpu_device_manager_pod
from dev.operator_objects import (
    CONTAINER_NODE,
    NODE_POOLS,
    define,
    existing,
    installed_operator,
    manager_pod,
    mig_config_map,
    node_pool,
)
from dev.processes import free_port, wait_until
from dev.tools import own_command
from dev.webhook import guarded
from dev.writes import account_client, write_labels
from gpuconfig.settings.config import Config
from gpuwarden.sources.cluster import ClusterSource
from gpuwarden.sources.reader import FleetReader
from kubeio.client import Client
from tests.support.api_relay import ApiRelay
from tests.support.fleet import assert_one_line, found, gpuwarden, node

D = "nvidia.com/gpu.deploy."
PLUGIN, DCGM = D + "device-plugin", D + "dcgm"
MIG_PAUSE, DRIVER_PAUSE = "paused-for-mig-change", "paused-for-driver-upgrade"
PODS = "/api/v1/namespaces/nvidia/pods"


@pytest.fixture
def add(own_plane):
    with ExitStack() as stack:

        def add(body, collection=NODES):
            if body["kind"] == "Pod":
                own_plane.ensure_account("nvidia", body["spec"]["serviceAccountName"])
            return stack.enter_context(existing(own_plane, collection, body))

        yield add


@pytest.fixture
def operator(own_plane):
    with installed_operator(own_plane, {}, "nvidia"):
        yield


@pytest.fixture
def run(own_plane):
    return lambda *arguments, **options: gpuwarden(
        *arguments, **{"kubeconfig": own_plane.kubeconfig} | options
    )


def test_a_manager_killed_between_pause_and_resume_is_found_explained_and_cured(
    own_plane, operator, add, run
):
    before = CONTAINER_NODE | {DCGM: "false", D + "client": "ours"}
    add(node("gpu-1", before))
    pod = add(manager_pod("nvidia-driver", "gpu-1", "nvidia"), PODS)
    values = {"operatorNamespace": "nvidia", "nodeWebhooks": {"failurePolicy": "Fail", "timeoutSeconds": 30}}
    with guarded(own_plane, {"operatorNamespace": "nvidia"}, values=values):
        manager = account_client(own_plane, "nvidia-driver", "nvidia")
        write_labels(manager, "gpu-1", {PLUGIN: DRIVER_PAUSE, D + "client": f"ours_{DRIVER_PAUSE}"})
        assert run("audit").exit_code == 0
        refused = run("unpause", "gpu-1", "--yes")
        assert (refused.exit_code, own_plane.labels("gpu-1")[PLUGIN]) == (1, DRIVER_PAUSE)
        assert "may still be at work" in refused.stdout
        assert "--force" in refused.stderr

        own_plane.admin.delete(pod, {"gracePeriodSeconds": 0})
        result = run("audit", "-o", "json")
        assert (result.exit_code, found(result)["pause-abandoned"]) == (1, ("fault", ["gpu-1"]))
        explanation = run("explain", "gpu-1").stdout
        assert "Its owner, the driver manager, is gone" in explanation
        assert "gpuwarden unpause gpu-1\n" in explanation

        cured = run("unpause", "gpu-1", "--yes")
        assert (cured.exit_code, own_plane.labels("gpu-1")) == (0, before)
        assert f"{PLUGIN}: {DRIVER_PAUSE} -> true" in cured.stdout
        assert run("audit").exit_code == 0
        assert run("unpause", "gpu-1").stdout == "gpu-1 has no pause.\n"


def test_a_vgpu_manager_whose_new_pod_waits_for_what_it_paused_is_freed(own_plane, operator, add, run):
    validator = D + "sandbox-validator"
    add(node("gpu-1", {validator: "paused-for-vgpu-change", "nvidia.com/vgpu.config.state": "pending"}))
    pod = manager_pod("nvidia-vgpu-device-manager", "gpu-1", "nvidia")
    pod["spec"] = vgpu_device_manager_pod()["spec"] | pod["spec"]
    add(pod, PODS)
    assert found(run("audit", "-o", "json"))["pause-abandoned"] == ("fault", ["gpu-1"])
    assert "the vGPU device manager, cannot start again" in run("explain", "gpu-1").stdout
    assert (run("unpause", "gpu-1", "--yes").exit_code, own_plane.labels("gpu-1")[validator]) == (0, "true")


def test_unpause_asks_and_keeps_the_pause_of_a_manager_at_work(own_plane, operator, add, run):
    both = f"{MIG_PAUSE}_{DRIVER_PAUSE}"
    add(node("gpu-1", {PLUGIN: both}))
    add(manager_pod("nvidia-driver", "gpu-1", "nvidia"), PODS)
    for flags, answer, code, value in [
        (["--dry-run", "--yes"], None, 0, both),
        ([], "n\n", 1, both),
        ([], "", 1, both),
        ([], "y\n", 0, DRIVER_PAUSE),
        (["--force"], "y\n", 0, "true"),
    ]:
        result = run("unpause", "gpu-1", *flags, stdin=answer)
        assert (result.exit_code, own_plane.labels("gpu-1")[PLUGIN]) == (code, value)


@pytest.mark.parametrize(
    ("meanwhile", "code", "value"),
    [("heartbeat", 0, "true"), ("opt-out", 1, "false"), ("owner", 1, MIG_PAUSE)],
)
def test_what_happens_while_the_question_is_open(
    own_plane, operator, add, run, monkeypatch, meanwhile, code, value
):
    def confirm(*_, **__):
        if meanwhile == "owner":
            add(manager_pod("nvidia-mig-manager", "gpu-1", "nvidia"), PODS)
        else:
            own_plane.set_labels("gpu-1", {PLUGIN: "false"} if meanwhile == "opt-out" else {"beat": "1"})

    add(node("gpu-1", {PLUGIN: MIG_PAUSE}))
    monkeypatch.setattr("click.confirm", confirm)
    assert (run("unpause", "gpu-1").exit_code, own_plane.labels("gpu-1")[PLUGIN]) == (code, value)


def test_the_lock_stops_a_write_that_another_has_overtaken(own_plane, operator, add, run, monkeypatch):
    add(node("gpu-1", {PLUGIN: MIG_PAUSE}))
    patch = Client.patch

    def overtaken(client, path, *rest):
        patch(own_plane.admin, path, {"metadata": {"labels": {PLUGIN: "false"}}})
        return patch(client, path, *rest)

    monkeypatch.setattr(Client, "patch", overtaken)
    assert (run("unpause", "gpu-1", "--yes").exit_code, own_plane.labels("gpu-1")[PLUGIN]) == (1, "false")


def test_a_pause_that_is_lifted_during_the_audit_is_not_abandoned(own_plane, operator, add):
    add(node("gpu-1", {PLUGIN: MIG_PAUSE}))
    reader = FleetReader(ClusterSource(own_plane.admin), Config())
    reader.lists.progress = lambda *_: own_plane.set_labels("gpu-1", {PLUGIN: "true"})
    [view] = reader.fleet().views
    assert (view.labels[PLUGIN], view.holds) == (MIG_PAUSE, [])


def test_an_owner_is_unknown_until_the_operator_is_found(own_plane, add, run):
    def rules(*flags):
        return list(found(run("audit", "-o", "json", *flags)))

    add(node("gpu-1", {PLUGIN: MIG_PAUSE}))
    own_plane.ensure_account("nvidia", "nvidia-mig-manager")
    assert rules() == ["operator-missing", "pause-owner-unknown"]
    assert rules("--operator-namespace", "default") == ["pause-owner-unknown"]
    assert run("unpause", "gpu-1", "--yes").exit_code == 1
    assert rules("--operator-namespace", "nvidia") == ["pause-abandoned"]
    pod = manager_pod("gpu-operator", "control", "nvidia")
    pod["metadata"]["labels"] = {"app": "gpu-operator"}
    add(pod, PODS)
    assert rules() == ["pause-abandoned"]


def test_audit_pages_selects_and_only_reads(own_plane, operator, add, run):
    for number in range(260):
        own_plane.create_node({"pool": "many", PLUGIN: MIG_PAUSE}, f"many-{number:03}")
    try:
        add(manager_pod("nvidia-mig-manager", "many-000", "nvidia"), PODS)
        add(node("other", {DCGM: "no"}))
        with ApiRelay(own_plane) as relay:
            everything = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]}
            own_plane.service_account("default", "viewer", [everything])
            kubeconfig = own_plane.write_kubeconfig(
                {"token": own_plane.token("default", "viewer")}, relay.url
            )
            result = run("audit", "-o", "json", "-l", "pool=many", kubeconfig=kubeconfig)
    finally:
        own_plane.admin.delete(NODES, {"labelSelector": "pool=many"})
    assert found(result) == {"pause-abandoned": ("fault", [f"many-{number:03}" for number in range(1, 260)])}
    assert any("continue=" in line for line in relay.requests)


def test_live_config_maps_node_pools_and_agents(own_plane, operator, add, run):
    define(own_plane, NODE_POOLS, "NodePool")
    add(node_pool("gpus", {DCGM: "no"}), NODE_POOLS)
    add(node("gpu-1", {"nvidia.com/mig.config": "typo"}))
    beat = {"type": "GPUHealthy", "status": "True", "lastHeartbeatTime": "2020-01-01T00:00:00Z"}
    add(node("gpu-2", {"gpuwarden.dev/healthy": "true"}, beat))
    add(mig_config_map("gpu-1-mig-config"), "/api/v1/namespaces/nvidia/configmaps")
    assert found(run("audit", "-o", "json")) == {
        "deploy-near-miss": ("fault", ["gpus"]),
        "unknown-config": ("fault", ["gpu-1"]),
        "agent-missing": ("warning", ["gpu-1"]),
        "agent-silent": ("warning", ["gpu-2"]),
    }
    assert "[agent-missing]" in run("explain", "gpu-1").stdout


@pytest.mark.parametrize("output", ["json", "yaml"])
def test_kubectls_output_is_read_and_kubectl_takes_the_cures(own_plane, operator, add, run, output):
    labels = {DCGM: "no", D + "gfd": "false", "nvidia.com/mig.config.state": "failed"}
    add(node("gpu-1", labels | {"nvidia.com/gpu.product": "A100-MIG-INVALID"}))
    pod = add(manager_pod("nvidia-mig-manager", "gpu-1", "nvidia") | {"status": {}}, PODS)
    own_plane.admin.patch(f"{pod}/status", {"status": {"phase": "Failed"}})  # So that no kubelet is awaited.
    saved = own_plane.run("kubectl", "get", "nodes,pods,configmaps,clusterpolicies", "-A", "-o", output)
    report = json.loads(gpuwarden("audit", "-f", "-", "-o", "json", stdin=saved).stdout)
    assert report["operatorNamespace"] == "nvidia"
    for group in report["findings"]:
        own_plane.run(*shlex.split(group["items"][0]["command"]))
    assert list(found(run("audit", "-o", "json"))) == ["mig-invalid", "state-failed"]
    assert own_plane.admin.find(pod) is None
    assert own_plane.labels("gpu-1")["nvidia.com/mig.config"] == "all-disabled"


def test_a_user_who_may_only_read_nodes_is_told_what_was_not_checked(own_plane, operator, add, run):
    add(node("gpu-1", {PLUGIN: MIG_PAUSE}))
    rights = [{"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list"]}]
    kubeconfig = own_plane.service_account("default", "nodes-only", rights)
    result = run("audit", "-o", "json", kubeconfig=kubeconfig)
    assert (result.exit_code, list(found(result))) == (0, ["pause-owner-unknown"])
    unchecked = [line.partition(":")[0] for line in json.loads(result.stdout)["notChecked"]]
    assert {"ClusterPolicy", "whether pauses are abandoned", "Karpenter's NodePools"} <= set(unchecked)
    denied = run("unpause", "gpu-1", "--yes", "--force", kubeconfig=kubeconfig)
    assert denied.exit_code == 2
    [context, error] = denied.stderr.splitlines()
    assert context == f"Context local, at {own_plane.url}" and "cannot patch" in error


@pytest.mark.parametrize("command", [["audit"], ["explain", "gpu-1"], ["unpause", "gpu-1"]])
def test_each_failure_to_look_is_one_line(own_plane, run, command):
    nowhere = own_plane.write_kubeconfig({"token": "x"}, f"https://127.0.0.1:{free_port()}")
    assert_one_line(run(*command, kubeconfig=nowhere), "cannot reach the API server")
    assert_one_line(
        run(*command, kubeconfig=own_plane.write_kubeconfig({"token": "old"})), "may have expired"
    )
    assert_one_line(run(*command, kubeconfig=own_plane.user("nobody", [])), "forbidden")
    assert_one_line(run(*command, "--context", "elsewhere"), "elsewhere")


def test_the_context_is_used_and_carried_into_the_cures(own_plane, add, run):
    add(node("gpu-1", {DCGM: "no"}))
    path = own_plane.user("admin")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"current-context": "none"}))
    assert (
        "kubectl --context=local label node gpu-1"
        in run("audit", "--context", "local", kubeconfig=path).stdout
    )
    by_flag = run("audit", f"--kubeconfig={path}", "--context=local", kubeconfig="missing").stdout
    assert f"kubectl --kubeconfig={path} --context=local label node gpu-1" in by_flag


def test_progress_goes_to_a_terminal_only(own_plane, add, run):
    add(node("gpu-1"))
    assert run("audit").stderr == ""
    screen, terminal = pty.openpty()
    env = {**os.environ, "KUBECONFIG": str(own_plane.kubeconfig), "TERM": "xterm"}
    command = [own_command("gpuwarden"), "audit", "-o", "json"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=terminal) as child:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # How Linux ends a terminal.
            while chunk := os.read(screen, 4096):
                shown += chunk
        assert json.load(child.stdout)["checked"]["nodes"] == 1
    os.close(screen)
    assert b"Checking 1 nodes" in shown


def test_several_nodes_are_unpaused_with_one_plan_and_one_question(own_plane, operator, add, run):
    for name, pool in (("gpu-1", "a"), ("gpu-2", "a"), ("gpu-3", "a"), ("gpu-4", "b")):
        add(node(name, {PLUGIN: MIG_PAUSE, "pool": pool}))
    add(manager_pod("nvidia-mig-manager", "gpu-3", "nvidia"), PODS)

    def plugins():
        return [own_plane.labels(f"gpu-{number}")[PLUGIN] for number in range(1, 5)]

    assert (run("unpause", "-l", "pool=a", stdin="n\n").exit_code, plugins()) == (1, [MIG_PAUSE] * 4)
    result = run("unpause", "-l", "pool=a", stdin="y\n")
    assert (result.exit_code, plugins()) == (0, ["true", "true", MIG_PAUSE, MIG_PAUSE])
    assert result.stdout.count("Write this to") == 1 and "Write this to 2 nodes?" in result.stdout
    assert (run("unpause", "--all", "--yes").exit_code, plugins()) == (0, ["true", "true", MIG_PAUSE, "true"])
    assert_one_line(run("unpause", "-l", "pool=typo"), "no GPU node matches the selector pool=typo")
    assert [run("unpause", *flags).exit_code for flags in ([], ["gpu-1", "--all"], ["-l", " "])] == [2, 2, 2]


def test_unpause_says_that_a_removed_driver_manager_has_left_its_cordon(own_plane, operator, add, run):
    add(node("gpu-1", {PLUGIN: DRIVER_PAUSE}) | {"spec": {"unschedulable": True}})
    told = run("unpause", "gpu-1", "--yes").stdout
    assert "gpu-1 is still cordoned" in told and told.endswith("  kubectl uncordon gpu-1\n")


def test_the_cc_managers_pause_needs_force_or_the_agents_word(own_plane, operator, add, run):
    pause = "paused-for-cc-mode-change"
    path = add(node("gpu-1", {PLUGIN: pause, "nvidia.com/cc.mode": "on", "nvidia.com/cc.mode.state": "on"}))
    add(manager_pod("nvidia-cc-manager", "gpu-1", "nvidia"), PODS)
    for recorded, beat, code in [
        (None, None, 1),
        (MIG_PAUSE, None, 1),
        (pause, "2020-01-01T00:00:00Z", 1),
        (pause, datetime.now(UTC).isoformat(timespec="seconds"), 0),
    ]:
        stuck = {
            "type": "GPUOperandsStuck",
            "status": str(bool(recorded)),
            "message": f"kept operands {pause}",
            "lastHeartbeatTime": beat,
        }
        annotations = {"gpuwarden.dev/stuck-pauses": json.dumps({"version": 1, "pauses": [recorded]})}
        own_plane.admin.patch(
            f"{path}/status", {"metadata": {"annotations": annotations}, "status": {"conditions": [stuck]}}
        )
        assert run("unpause", "gpu-1", "--yes").exit_code == code
    assert own_plane.labels("gpu-1")[PLUGIN] == "true"


def test_deny_refuses_a_person_who_lifts_a_pause_and_never_unpause(own_plane, operator, add, run):
    add(node("gpu-1", {PLUGIN: MIG_PAUSE}))
    with guarded(own_plane, {"rules": {"pause-lifted": "deny"}}):
        assert write_labels(own_plane.admin, "gpu-1", {PLUGIN: "true"}).status == 403
        assert (run("unpause", "gpu-1", "--yes").exit_code, own_plane.labels("gpu-1")[PLUGIN]) == (0, "true")


def test_an_optional_list_that_fails_is_named_and_ends_nothing(own_plane, add, run):
    add(node("gpu-1"))
    # An aggregated API whose Service does not exist makes the API server answer 503 for that group.
    service = {"namespace": "default", "name": "none"}
    spec = {
        "group": "machine.openshift.io",
        "version": "v1beta1",
        "groupPriorityMinimum": 1,
        "versionPriority": 1,
    }
    body = {
        "kind": "APIService",
        "metadata": {"name": "v1beta1.machine.openshift.io"},
        "spec": spec | {"service": service, "insecureSkipTLSVerify": True},
    }
    add(body, "/apis/apiregistration.k8s.io/v1/apiservices")
    failed = "503 Service Unavailable (GET /apis/machine.openshift.io/v1beta1/machinesets"
    wait_until(lambda: failed in run("audit", "-o", "json").stdout, "the audit to name the request")


def test_explain_reads_only_its_node_and_finds_a_pod_that_has_none_yet(own_plane, operator, add, run):
    add(node("gpu-1"))
    pod = operand_pod("device-plugin", "gpu-1")
    pod["metadata"]["namespace"] = "nvidia"
    terms = [
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [pod["spec"].pop("nodeName")]}]}
    ]
    pod["spec"]["affinity"] = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    }
    refusal = {"type": "PodScheduled", "status": "False", "message": "Too many pods"}
    own_plane.admin.patch(f"{add(pod, PODS)}/status", {"status": {"conditions": [refusal]}})
    with ApiRelay(own_plane) as relay:
        own_plane.service_account(
            "default", "viewer", [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]}]
        )
        kubeconfig = own_plane.write_kubeconfig({"token": own_plane.token("default", "viewer")}, relay.url)
        wait_until(
            lambda: "Too many pods" in run("explain", "gpu-1", kubeconfig=kubeconfig).stdout, "the cache"
        )
        lists = [line for line in relay.requests if "/pods?" in line]
        assert lists and all("spec.nodeName" in line and "resourceVersion=0" in line for line in lists)
        relay.requests.clear()
        run("audit", kubeconfig=kubeconfig)
        assert (
            len([line for line in relay.requests if "/nvidia/pods?" in line and "continue=" not in line]) == 1
        )


def test_it_is_a_plugin_of_kubectl(own_plane, add, monkeypatch):
    add(node("gpu-1"))
    monkeypatch.setenv("PATH", f"{own_command('gpuwarden').parent}{os.pathsep}{os.environ['PATH']}")
    assert json.loads(own_plane.run("kubectl", "gpuwarden", "status", "-o", "json"))["total"]["nodes"] == 1


def test_the_scene_of_the_stalled_upgrade(own_plane):
    console = Console(record=True, width=200)
    fleet.play(own_plane, console)
    assert (
        "the container k8s-driver-manager is crash-looping (CrashLoopBackOff, 41 restarts)"
        in console.export_text()
    )


def test_the_demo_scene_keeps_its_promise_and_cleans_up(own_plane):
    console = Console(record=True, width=200)
    mistakes.play(own_plane, console)
    text = console.export_text()
    assert "[unknown-config]" in text
    assert "3 nodes checked: 2 faults" in text
    assert own_plane.admin.get(NODES)["items"] == []
