"""`gpuwarden audit` on pods that were created with the webhook down, and then with it up."""

import json
import shlex

import pytest
import yaml
from click.testing import CliRunner

from dev.chart import render
from dev.operand_pods import device_plugin_pod, gpu_pod, operator_validator_pod, vgpu_device_manager_pod
from dev.webhook import guarded
from gpuwarden.cli import main
from tests.support.pod_admission import namespace, opted_in

OPERATOR = "gpu-operator"
OWNER = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "owner", "uid": "1", "controller": True}
MISSED, OUTDATED, CANNOT_PULL = "injection-missed", "injection-outdated", "injection-cannot-pull"


def create(plane, where, name, pod, *, phase="Running", stuck=None, owned=True, node="gpu-1"):
    pod["metadata"] |= {"name": name, "ownerReferences": [OWNER] if owned else []}
    pod["spec"]["nodeName"] = node
    path = f"/api/v1/namespaces/{where}/pods"
    plane.admin.create(path, pod)
    status = {"phase": "Pending" if stuck else phase}
    if stuck:
        status["initContainerStatuses"] = [
            {"name": stuck, "state": {"waiting": {"reason": "ImagePullBackOff"}}}
        ]
    plane.admin.patch(f"{path}/{name}/status", {"status": status})


@pytest.fixture(scope="module")
def cluster(own_plane):
    plane = own_plane
    for node in ("gpu-1", "gpu-2"):
        plane.create_node({"nvidia.com/gpu.count": "1", "pool": node}, node)
    namespace(plane, name=OPERATOR)
    namespace(plane, name="gpuwarden")
    team = namespace(plane, {"gpuwarden.dev/preflight": "enabled"}, "team")
    mps = device_plugin_pod()
    mps["spec"]["containers"][0]["command"] = ["mps-control-daemon"]
    create(plane, OPERATOR, "missed-plugin", device_plugin_pod())
    create(plane, OPERATOR, "missed-mps", mps)
    create(plane, OPERATOR, "missed-bare", vgpu_device_manager_pod(), owned=False, node="gpu-2")
    create(plane, team, "missed-job", gpu_pod())
    create(plane, OPERATOR, "among-operands", gpu_pod())
    create(plane, team, "finished", gpu_pod(), phase="Succeeded")
    create(plane, namespace(plane), "not-opted-in", gpu_pod())
    limited = opted_in(plane)
    spec = {"limits": [{"type": "Container", "max": {"nvidia.com/gpu": "1"}}]}
    plane.admin.create(f"/api/v1/namespaces/{limited}/limitranges", {"metadata": {"name": "a"}, "spec": spec})
    create(plane, limited, "skipped", gpu_pod())
    with guarded(plane, {"injection": {"image": "ours:1"}}, kinds=["MutatingWebhookConfiguration"]):
        create(plane, OPERATOR, "plugin", device_plugin_pod())
        create(plane, OPERATOR, "vgpu", vgpu_device_manager_pod())
        create(plane, OPERATOR, "stuck", operator_validator_pod(), stuck="plugin-validation")
        create(plane, OPERATOR, "stuck-on-theirs", operator_validator_pod(), stuck="toolkit-validation")
        create(plane, team, "job", gpu_pod())
        create(plane, team, "queued-job", gpu_pod(), phase="Pending")
        create(plane, team, "stuck-job", gpu_pod(), stuck="gpuwarden-preflight")
    return plane


def audit(plane, *flags, stdin=None):
    result = CliRunner().invoke(
        main, ["audit", "-o", "json", *flags], input=stdin, env={"KUBECONFIG": str(plane.kubeconfig)}
    )
    report = json.loads(result.stdout)
    pods = {
        item["name"].partition("/")[2]: item | {"rule": group["rule"]}
        for group in report["findings"]
        for item in group["items"]
        if item["kind"] == "Pod"
    }
    return result.exit_code, pods, report["notChecked"]


def named(pods, rule):
    return {name for name, item in pods.items() if item["rule"] == rule}


def with_config(plane, tmp_path, config):
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    return audit(plane, "--config", str(tmp_path / "config"))[1]


def test_without_a_config_nothing_is_called_outdated(cluster):
    code, pods, unchecked = audit(cluster)
    assert named(pods, MISSED) == {"missed-plugin", "missed-mps", "missed-bare", "missed-job"}
    assert named(pods, CANNOT_PULL) == {"stuck", "stuck-job"}
    assert len(pods) == 6 and code == 1
    assert any(each.startswith("outdated injections: ") for each in unchecked)
    assert pods["stuck"]["message"].startswith('"plugin-validation" cannot pull ours:1')
    assert (pods["stuck"]["severity"], pods["missed-plugin"]["severity"]) == ("fault", "warning")


def test_no_command_ends_a_job_or_loses_a_pod(cluster):
    pods = audit(cluster)[1]
    assert pods["missed-plugin"]["command"] == "kubectl delete pod -n gpu-operator missed-plugin"
    assert pods["stuck-job"]["command"] == "kubectl delete pod -n team stuck-job"
    assert "deleted" in cluster.run(*shlex.split(pods["stuck"]["command"]), "--dry-run=server")
    for name in ("missed-job", "missed-mps", "missed-bare"):
        assert shlex.split(pods[name]["command"], comments=True) == []
    assert pods["missed-job"]["message"] == "inject-preflight is missing; let the pod run"


@pytest.mark.parametrize(
    ("injection", "rules", "outdated"),
    [
        ({}, {}, set()),
        ({"image": "ours:2"}, {}, {"plugin", "stuck-on-theirs", "queued-job"}),
        ({"vgpuValidatorEnv": {"A": "1"}, "agentUrl": "http://moved:1"}, {}, {"vgpu", "queued-job"}),
        ({}, {"inject-config-sync": "off"}, {"plugin"}),
    ],
)
def test_outdated_injections(cluster, tmp_path, injection, rules, outdated):
    pods = with_config(cluster, tmp_path, {"injection": {"image": "ours:1"} | injection, "rules": rules})
    assert named(pods, OUTDATED) == outdated
    assert ("missed-plugin" in pods) == (not rules)


@pytest.mark.parametrize("config", [{"trial": True}, {"injection": {"pullSecrets": ["elsewhere"]}}])
def test_what_would_not_be_injected_was_not_missed(cluster, tmp_path, config):
    assert named(with_config(cluster, tmp_path, config), MISSED) <= {"missed-bare"}


def test_the_installed_config_is_found(cluster):
    values = {"image": {"repository": "ours", "tag": "2"}}
    (config_map,) = (each for each in render(values) if each["kind"] == "ConfigMap")
    path = "/api/v1/namespaces/gpuwarden/configmaps"
    cluster.admin.create(path, config_map)
    try:
        _, pods, unchecked = audit(cluster)
    finally:
        cluster.admin.delete(f"{path}/{config_map['metadata']['name']}")
    assert pods["plugin"]["message"] == "inject-config-sync runs ours:1, not ours:2"
    assert not any("injections" in each for each in unchecked)


def test_a_selector_keeps_to_the_pods_of_its_nodes(cluster):
    code, pods, _ = audit(cluster, "-l", "pool=gpu-2")
    assert (code, list(pods)) == (0, ["missed-bare"])


def test_saved_objects(cluster):
    saved = json.loads(cluster.run("kubectl", "get", "nodes,namespaces,pods", "-A", "-o", "json"))
    metadata = {"name": "odd", "namespace": OPERATOR}
    saved["items"].append(
        {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": 1}}
    )
    _, pods, unchecked = audit(cluster, "-f", "-", stdin=json.dumps(saved))
    assert pods.items() >= audit(cluster)[1].items()
    assert any(each.startswith("the pod gpu-operator/odd: ") for each in unchecked)
