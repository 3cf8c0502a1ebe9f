"""What the injections leave alone, their config, and `gpuwarden check` for pods."""

import json
from decimal import Decimal

import pytest
import yaml
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from dev.operand_pods import (
    device_plugin_pod,
    gpu_pod,
    operator_validator_pod,
    pod_review,
    validator,
    vgpu_device_manager_pod,
)
from gpuconfig.settings.config import Config
from gpuwarden.cli import main
from nodeagent.commands.config_sync import config_sync
from webhook.hooks import build_hooks
from webhook.inject.quantity import amount
from webhook.review import parse_review

LOOP = "until [ -f /run/nvidia/validations/vgpu-manager-ready ]; do echo waiting; sleep 5; done"
INJECTED = "gpuwarden.dev/injected"


def judge(pod, namespace="gpu-operator", request=None, **config):
    review = pod_review(pod, namespace)
    review["request"] |= request or {}
    hook = build_hooks(Config.model_validate(config))["/mutate/pods"]
    return hook.judge(parse_review(json.dumps(review).encode()))


def edited(pod, *path, **fields):
    target = pod
    for step in path:
        target = target[step]
    target |= fields
    return pod


def init(pod, index, **fields):
    return edited(pod, "spec", "initContainers", index, **fields)


def validating_directly():
    pod = vgpu_device_manager_pod()
    pod["spec"]["initContainers"].append(validator("vgpu-manager") | {"name": "direct"})
    return pod


UNRECOGNISED = {
    "a newer operator": edited(vgpu_device_manager_pod(), "spec", initContainers=[validator("vgpu-manager")]),
    "a loop beside a validator": validating_directly(),
    "a loop that does more": init(vgpu_device_manager_pod(), 0, args=[f"{LOOP}; modprobe vfio"]),
    "more inside the loop": init(
        vgpu_device_manager_pod(), 0, args=[LOOP.replace("; sleep", "\nsync; sleep")]
    ),
    "another file": init(vgpu_device_manager_pod(), 0, args=[LOOP.replace("manager", "devices")]),
    "the loop in another pod": edited(vgpu_device_manager_pod(), "spec", "containers", 0, env=[]),
    "plugin-validation as a loop": init(operator_validator_pod(), 1, args=[LOOP]),
    "a validator with more to do": init(operator_validator_pod(), 1, args=["nvidia-validator && date"]),
    "a validator with flags": init(operator_validator_pod(), 1, args=["nvidia-validator -c cuda"]),
    "another component": init(operator_validator_pod(), 1, env=[{"name": "COMPONENT", "value": "cuda"}]),
    "config-manager by name": gpu_pod(containers=[{"name": "config-manager", "command": ["sleep"]}]),
    "config-manager as an argument": gpu_pod(containers=[{"name": "a", "args": ["config-manager"]}]),
    "the validator's workload": gpu_pod(
        initContainers=[{"name": "a", "command": ["sh", "-c"], "args": ["vectorAdd"]}]
    ),
    "our own": edited(device_plugin_pod(), "metadata", labels={"app.kubernetes.io/name": "gpuwarden"}),
}


@pytest.mark.parametrize("case", UNRECOGNISED)
def test_what_is_not_recognised_is_not_touched(case):
    assert judge(UNRECOGNISED[case]).rulings == ()


@pytest.mark.parametrize("build", [vgpu_device_manager_pod, operator_validator_pod, device_plugin_pod])
def test_operands_change_only_on_creation_in_their_namespace(build):
    assert judge(build()).outcome == "injected"
    assert judge(build(), "team").rulings == ()
    assert judge(build(), request={"operation": "UPDATE", "oldObject": build()}).rulings == ()


@pytest.mark.parametrize(
    ("pod", "reason"),
    [
        (init(vgpu_device_manager_pod(), 0, securityContext={}), "lacks the privilege"),
        (edited(vgpu_device_manager_pod(), "spec", automountServiceAccountToken=False), "lacks the token"),
        (init(device_plugin_pod(), 1, args=["--new-flag=1"]), 'unknown flag "--new-flag"'),
        (init(device_plugin_pod(), 1, resources={"limits": {"memory": "20Mi"}}), "memory limit of 20Mi"),
        (init(device_plugin_pod(), 1, securityContext={"runAsNonRoot": True}), "only its image names"),
        (edited(device_plugin_pod(), "spec", "containers", 1, livenessProbe={"exec": {}}), "has a probe"),
    ],
)
def test_what_would_not_work_is_skipped_with_a_warning(pod, reason):
    verdict = judge(pod)
    assert (verdict.outcome, verdict.patch) == ("warned", [])
    assert reason in verdict.rulings[0].text


def test_preflight_is_skipped_where_it_would_be_killed_or_not_pulled():
    small = judge(gpu_pod({"limits": {"nvidia.com/gpu": 1, "memory": "16Mi"}}), "team")
    assert small.patch == [] and "memory limit of 16Mi" in small.rulings[0].text
    private = {"pullSecrets": ["key"], "pullSecretNamespaces": ["team"]}
    assert judge(gpu_pod(), "other", injection=private).outcome == "warned"
    added = {"op": "add", "path": "/spec/imagePullSecrets", "value": [{"name": "key"}]}
    assert added in judge(gpu_pod(), "team", injection=private).patch


def test_the_annotation_and_the_secrets_follow_what_is_enforced():
    pod = vgpu_device_manager_pod()
    pod["spec"]["initContainers"] += [validator("plugin"), {"name": "c", "command": ["config-manager"]}]
    verdict = judge(
        pod,
        rules={"inject-plugin-validator": "warn", "inject-config-sync": False},
        injection={"pullSecrets": ["key"], "pullSecretNamespaces": ["gpu-operator"]},
    )
    assert [ruling.outcome for ruling in verdict.rulings] == ["injected", "warned"]
    assert all(each["path"].startswith("/spec/initContainers/0/") for each in verdict.patch[:-1])
    assert verdict.patch[-1]["value"] == {INJECTED: '{"version":1,"injections":["inject-vgpu-validator"]}'}


@pytest.mark.parametrize(
    ("earlier", "written"),
    [
        ('{"version": 2, "injections": {}}', []),
        ("scribble", [["inject-config-sync"]]),
        ('{"version": 1, "injections": ["inject-preflight"]}', [["inject-config-sync", "inject-preflight"]]),
    ],
)
def test_an_earlier_annotation(earlier, written):
    patch = judge(edited(device_plugin_pod(), "metadata", annotations={INJECTED: earlier})).patch
    assert [
        json.loads(each["value"])["injections"] for each in patch if "metadata" in each["path"]
    ] == written


@pytest.mark.parametrize(
    "flag",
    [
        "config-file-dst",
        "config-file-srcdir",
        "default-config",
        "fallback-strategies",
        "kubeconfig",
        "node-label",
        "node-name",
        "oneshot",
        "process-to-signal",
        "send-signal",
        "signal",
    ],
)
def test_the_flags_that_are_passed_on_are_known_to_config_sync(flag):
    assert judge(init(device_plugin_pod(), 1, args=[f"--{flag}=1"])).outcome == "injected"
    assert any(f"--{flag}" in option.opts for option in config_sync.params)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1500m", "1.5"),
        ("2Ki", "2048"),
        ("1E", "1e18"),
        ("1E3", "1000"),
        (".5", "0.5"),
        (2, "2"),
        ("5u", "5e-6"),
    ],
)
def test_quantities(text, value):
    assert amount(text) == Decimal(value)


def places(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(child, dict | list):
            yield from places(child)


@given(st.data())
def test_a_damaged_pod_is_allowed_and_breaks_no_rule(data):
    guaranteed = gpu_pod({"limits": {"nvidia.com/gpu": "1", "cpu": "1", "memory": "1Gi"}})
    operands = [vgpu_device_manager_pod(), operator_validator_pod(), device_plugin_pod()]
    pod = [guaranteed, *operands][data.draw(st.integers(0, 3))]
    spots = list(places(pod["spec"]))
    parent, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    parent[key] = data.draw(st.sampled_from([None, "", "1e999", -1, 0.5, True, [], {}, [None], [{}]]))
    verdict = judge(pod, "team" if pod is guaranteed else "gpu-operator")
    assert verdict.outcome in ("allowed", "warned", "injected") and verdict.writer != "unknown"


def test_null_is_an_absent_field():
    pod = gpu_pod(initContainers=None, affinity={"nodeAffinity": None}, securityContext=None)
    paths = [each["path"] for each in judge(edited(pod, "metadata", annotations=None), "team").patch]
    assert paths == ["/spec/initContainers", "/spec/affinity/nodeAffinity", "/metadata/annotations"]


def check(document, *flags):
    return CliRunner().invoke(main, ["check", "-f", "-", *flags], input=yaml.safe_dump(document))


def test_check_shows_what_would_be_done():
    for result in (check(pod_review(device_plugin_pod())), check(device_plugin_pod(), "-n", "gpu-operator")):
        assert result.exit_code == 0
        assert result.stdout.startswith("injected: Pod nvidia-device-plugin-, in gpu-operator (operand)\n")
        assert '\n    add /spec/containers/1/command ["gpuwarden-agent", "config-sync"]\n' in result.stdout
    assert check(device_plugin_pod()).stdout == "allowed: Pod nvidia-device-plugin-, in default (workload)\n"


def test_check_reads_a_controllers_template():
    job = {"kind": "Job", "metadata": {"name": "train", "namespace": "team"}, "spec": {"template": gpu_pod()}}
    report = json.loads(check(job, "-n", "gpu-operator", "-o", "json").stdout)
    assert (report["name"], report["findings"][0]["rule"]) == ("train", "inject-preflight")


def test_check_reads_a_label_without_a_value():
    assert check(edited(gpu_pod(), "metadata", labels={"canary": None})).stdout.startswith("injected: ")


def test_check_reads_every_pod_among_other_objects():
    listed = {"kind": "List", "items": [gpu_pod({}), gpu_pod()]}
    text = yaml.safe_dump_all(
        [{"kind": "ConfigMap"}, {"kind": "Job", "spec": {"template": gpu_pod()}}, listed]
    )
    result = CliRunner().invoke(main, ["check"], input=text)
    outcomes = [line.partition(":")[0] for line in result.stdout.splitlines() if not line.startswith(" ")]
    assert (result.exit_code, outcomes) == (0, ["injected", "allowed", "injected"])


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"apiVersion": "v1", "kind": "Service"}, 'a controller of pods, but a "Service"'),
        ({"kind": "Job", "spec": {}}, "the Job has no spec.template.spec.containers"),
        ({"kind": "Pod", "spec": "x"}, "`spec` is not a mapping"),
        (gpu_pod({"limits": {"nvidia.com/gpu": "one"}}), '"one" is not a quantity'),
        (gpu_pod(initContainers="x"), "$.initContainers"),
        ({"kind": "List", "items": []}, "empty"),
        (edited(gpu_pod(), "metadata", labels={"version": 2}), '"version" in the pod\'s labels needs quotes'),
        (edited(gpu_pod(), "metadata", annotations={"gpuwarden.dev/preflight": False}), "needs quotes"),
    ],
)
def test_check_names_what_is_wrong_with_a_manifest(document, cause):
    result = check(document)
    assert result.exit_code == 2 and cause in result.stderr


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"pullSecret": []}, 'the nearest is "pullSecrets"'),
        ({"image": ""}, "injection.image"),
        ({"imagePullPolicy": "always"}, "injection.imagePullPolicy"),
        ({"agentUrl": "agent:9440"}, "injection.agentUrl"),
        ({"agentUrl": "https://agent:9440"}, "injection.agentUrl"),
        ({"gpuResources": ["gpu"]}, '"gpu" lacks a domain'),
        ({"gpuResources": ["a.example/[ab]"]}, "injection.gpuResources"),
        ({"vgpuValidatorEnv": {"A=B": "1"}}, "injection.vgpuValidatorEnv"),
    ],
)
def test_a_setting_that_would_spoil_pods_is_refused(tmp_path, section, cause):
    (tmp_path / "config").write_text(yaml.safe_dump({"injection": section}))
    result = check(gpu_pod(), "--config", str(tmp_path / "config"))
    assert result.exit_code == 2 and cause in result.stderr
