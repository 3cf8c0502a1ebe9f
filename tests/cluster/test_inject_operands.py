"""Operand pods through the real API server, the chart's hooks and the real webhook."""

import json
from base64 import b64decode

import pytest

from dev.chart import PATIENT
from dev.operand_pods import (
    device_plugin_pod,
    gpu_pod,
    operator_validator_pod,
    pod_review,
    validator,
    vgpu_device_manager_pod,
)
from dev.operator_objects import installed_operator
from dev.processes import wait_until
from dev.webhook import Webhook, guarded
from tests.support.charts import webhooks_rights
from tests.support.pod_admission import admit, changed, differences, namespace, reviews, unhooked
from tests.support.real_objects import of_real_daemon_set

OPERATOR, STANDALONE, SECRETLESS = "inject-operator", "inject-standalone", "inject-secretless"
IMAGE = "registry.example/gpuwarden:9.9"
VALUES = {"operatorNamespace": OPERATOR, "injection": {"extraNamespaces": [STANDALONE, SECRETLESS]}}
INJECTION = {
    "image": IMAGE,
    "pullSecrets": ["ours"],
    "pullSecretNamespaces": [OPERATOR, STANDALONE],
    "vgpuValidatorEnv": {"SLEEP_INTERVAL_SECONDS": 2, "WITH_WAIT": "false", "NODE_NAME": "elsewhere"},
}
TOKEN = {
    "name": "kube-api-access-token",
    "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount",
    "readOnly": True,
}
LOOP = "vgpu-manager-validation"
OURS = {"/metadata/annotations", "/spec/imagePullSecrets"}


def at(container, *fields, kind="initContainers"):
    return {f"/spec/{kind}/{container}/{field}" for field in fields}


VGPU_CHANGES = {"/metadata/annotations"} | at(
    LOOP, "args", "env", "volumeMounts", "securityContext/seLinuxOptions"
)
PLUGIN_CHANGES = OURS | at("plugin-validation", "image", "command", "args")
CONFIG_CHANGES = (
    OURS
    | at("config-manager-init", "image", "command", "securityContext")
    | at("config-manager", "image", "command", "securityContext/runAsUser", kind="containers")
)


@pytest.fixture(scope="module", autouse=True)
def webhook(plane):
    for name in (OPERATOR, STANDALONE, SECRETLESS):
        namespace(plane, name=name)
    config = VALUES | {"injection": VALUES["injection"] | INJECTION}
    with guarded(plane, config, values=PATIENT | VALUES, kinds=["MutatingWebhookConfiguration"]) as server:
        yield server


def mounts(container):
    return {mount["mountPath"]: mount for mount in container["volumeMounts"]}


def host_path(admitted, mount):
    return next(
        each["hostPath"]["path"] for each in admitted.spec["volumes"] if each["name"] == mount["name"]
    )


def test_the_vgpu_manager_validates_for_itself(plane):
    admitted = admit(plane, OPERATOR, vgpu_device_manager_pod())
    container = admitted.container(LOOP)
    assert container["image"] == "registry.example/nvidia/gpu-operator:stand-in"
    assert container["command"] + container["args"] == ["sh", "-c", "nvidia-validator"]
    assert container["env"] == [
        {"name": "COMPONENT", "value": "vgpu-manager"},
        {"name": "WITH_WAIT", "value": "true"},
        {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": "spec.nodeName"}}},
        {"name": "DEFAULT_GPU_WORKLOAD_CONFIG", "value": "vm-vgpu"},
        {"name": "SLEEP_INTERVAL_SECONDS", "value": "2"},
    ]
    assert container["securityContext"] == {
        "privileged": True,
        "runAsUser": 0,
        "seLinuxOptions": {"level": "s0"},
    }
    assert container["volumeMounts"] == [
        {"name": "validations", "mountPath": "/run/nvidia/validations", "mountPropagation": "Bidirectional"},
        TOKEN,
        {"name": "host-root", "mountPath": "/host", "readOnly": True, "mountPropagation": "HostToContainer"},
        {
            "name": "driver-install-dir",
            "mountPath": "/run/nvidia/driver",
            "readOnly": True,
            "mountPropagation": "HostToContainer",
        },
    ]
    assert admitted.injections == ["inject-vgpu-validator"]


@pytest.mark.parametrize("renamed", [False, True])
def test_customised_host_paths_are_used(plane, renamed):
    pod = vgpu_device_manager_pod()
    for volume, mount in zip(
        pod["spec"]["volumes"], pod["spec"]["containers"][0]["volumeMounts"], strict=False
    ):
        volume["hostPath"]["path"] = f"/custom/{volume['name']}"
        if renamed:
            volume["name"] = mount["name"] = f"my-{volume['name']}"
    admitted = admit(plane, OPERATOR, pod)
    mounted = mounts(admitted.container(LOOP))
    assert host_path(admitted, mounted["/host"]) == "/custom/host-root"
    assert host_path(admitted, mounted["/run/nvidia/driver"]) == "/custom/driver-install-dir"
    assert changed(plane, OPERATOR, pod) == VGPU_CHANGES


def test_missing_volumes_are_added_under_free_names(plane):
    pod = vgpu_device_manager_pod()
    pod["spec"]["volumes"][:2] = [{"name": "host-root", "emptyDir": {}}]
    del pod["spec"]["containers"][0]["volumeMounts"]
    admitted = admit(plane, OPERATOR, pod)
    mounted = mounts(admitted.container(LOOP))
    assert (mounted["/host"]["name"], host_path(admitted, mounted["/host"])) == ("host-root-2", "/")
    assert host_path(admitted, mounted["/run/nvidia/driver"]) == "/run/nvidia/driver"


def test_the_loops_own_settings_are_kept_and_never_repeated(plane):
    pod = vgpu_device_manager_pod()
    loop = pod["spec"]["initContainers"][0]
    script = "until [ -f /run/nvidia/validations/vgpu-manager-ready ]\ndo\n  sleep 5\ndone\n"
    loop |= {"command": ["/bin/bash", "-c", script], "args": [], "workingDir": "/tmp"}
    loop["env"] = [{"name": name, "value": "x"} for name in ("WITH_WAIT", "HTTPS_PROXY", "COMPONENT")]
    loop["securityContext"] = {"privileged": True, "seLinuxOptions": {"type": "spc_t"}}
    loop["volumeMounts"].append({"name": "host-root", "mountPath": "/host/"})
    container = admit(plane, OPERATOR, pod).container(LOOP)
    assert container["command"] + container["args"] == ["sh", "-c", "nvidia-validator"]
    assert [(each["name"], each.get("value")) for each in container["env"]][:3] == [
        ("HTTPS_PROXY", "x"),
        ("COMPONENT", "vgpu-manager"),
        ("WITH_WAIT", "true"),
    ]
    assert len(container["env"]) == 6
    assert container["securityContext"]["seLinuxOptions"] == {"type": "spc_t", "level": "s0"}
    assert (container["securityContext"]["runAsUser"], container["workingDir"]) == (0, "/tmp")
    assert [each["readOnly"] for each in container["volumeMounts"] if "/host" in each["mountPath"]] == [True]


def test_plugin_validation_runs_our_command_as_root(plane):
    pod = operator_validator_pod()
    del pod["spec"]["initContainers"][1]["securityContext"]["runAsUser"]
    container = admit(plane, OPERATOR, pod).container("plugin-validation")
    assert (container["image"], container["command"]) == (IMAGE, ["gpuwarden-agent", "validate"])
    assert "args" not in container
    assert container["securityContext"] == {"privileged": True, "runAsUser": 0}


@pytest.mark.parametrize("where", [OPERATOR, STANDALONE])
def test_config_sync_takes_over_both_containers(plane, where):
    pod = device_plugin_pod()
    pod["spec"]["imagePullSecrets"] = [{"name": "theirs"}]
    pod["metadata"]["annotations"] = {"kept": "yes"}
    admitted = admit(plane, where, pod)
    for name in ("config-manager-init", "config-manager"):
        container = admitted.container(name)
        assert (container["image"], container["command"]) == (IMAGE, ["gpuwarden-agent", "config-sync"])
        assert container["securityContext"]["runAsUser"] == 0
    assert admitted.spec["imagePullSecrets"] == [{"name": "theirs"}, {"name": "ours"}]
    assert admitted.pod["metadata"]["annotations"] == {
        "kept": "yes",
        "gpuwarden.dev/injected": f'{{"version":1,"injections":["inject-config-sync"],"image":"{IMAGE}"}}',
    }


def test_a_native_sidecar_keeps_its_flags_and_its_user(plane):
    pod = device_plugin_pod()
    sidecar = pod["spec"]["containers"].pop()
    sidecar |= {"restartPolicy": "Always", "command": ["/usr/bin/config-manager", "--signal=10"]}
    sidecar |= {"args": ["--node-label", "pool"], "imagePullPolicy": "Always"}
    pod["spec"]["initContainers"].append(sidecar)
    pod["spec"] |= {"securityContext": {"runAsUser": 1000}, "imagePullSecrets": [{"name": "ours"}]}
    admitted = admit(plane, OPERATOR, pod)
    container = admitted.container("config-manager")
    assert container["args"] == ["--signal=10", "--node-label", "pool"]
    assert (container["restartPolicy"], container["imagePullPolicy"]) == ("Always", "IfNotPresent")
    assert container["securityContext"] == {"privileged": True}
    assert admitted.spec["imagePullSecrets"] == [{"name": "ours"}]


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (vgpu_device_manager_pod, VGPU_CHANGES),
        (operator_validator_pod, PLUGIN_CHANGES),
        (device_plugin_pod, CONFIG_CHANGES),
    ],
)
def test_only_these_fields_change_and_only_once(plane, webhook, build, expected):
    pod = build()
    pod["metadata"]["labels"] = {"app": "no-guide"}
    assert changed(plane, OPERATOR, pod) == expected
    again = webhook.post("/mutate/pods", pod_review(admit(plane, OPERATOR, pod).pod, OPERATOR))
    assert again.json()["response"].keys() == {"uid", "allowed"}


def test_three_injections_in_one_pod(plane):
    pod = vgpu_device_manager_pod()
    pod["spec"]["initContainers"] += [
        validator("plugin"),
        {"name": "c", "image": "i", "command": ["config-manager"]},
    ]
    admitted = admit(plane, OPERATOR, pod)
    assert admitted.injections == ["inject-config-sync", "inject-plugin-validator", "inject-vgpu-validator"]
    assert admitted.spec["imagePullSecrets"] == [{"name": "ours"}]


def test_without_the_pull_secret_our_image_is_not_injected(plane):
    assert changed(plane, SECRETLESS, device_plugin_pod()) == set()
    (warning,) = admit(plane, SECRETLESS, device_plugin_pod()).warnings
    assert "[inject-config-sync] skipped: our image needs a pull secret, and inject-secretless" in warning
    assert changed(plane, SECRETLESS, vgpu_device_manager_pod()) == VGPU_CHANGES


def test_other_pods_never_reach_the_webhook(plane, webhook):
    before = reviews(webhook)
    admit(plane, namespace(plane), device_plugin_pod())
    admit(plane, OPERATOR, gpu_pod(initContainers=[validator("toolkit")], volumes=[{"name": "validations"}]))
    unhooked(plane, OPERATOR, device_plugin_pod())
    assert reviews(webhook) == before
    admit(plane, OPERATOR, device_plugin_pod())
    assert reviews(webhook) == before + 1


def test_every_captured_pod(plane, webhook, captured):
    found = {}
    for file in sorted((captured / "pod-reviews").glob("*.json")):
        pod = json.loads(file.read_text())["request"]["object"]
        pod["metadata"]["namespace"] = OPERATOR
        spec = pod["spec"]
        plane.ensure_account(OPERATOR, spec["serviceAccountName"])
        if runtime := spec.get("runtimeClassName"):
            plane.ensure(
                "/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": runtime}, "handler": runtime}
            )
        before, after = unhooked(plane, OPERATOR, pod), admit(plane, OPERATOR, pod)
        assert after.warnings == []
        # The chart keeps most of them away, so the server is asked too.
        answer = webhook.post("/mutate/pods", pod_review(pod, OPERATOR)).json()["response"]
        assert ("patch" in answer) == bool(after.injections)
        if paths := differences(before.pod, after.pod):
            found[file.stem] = {path.partition("/gpuwarden.dev")[0] for path in paths}
    assert found == {
        "custom--nvidia-operator-validator": PLUGIN_CHANGES | at("plugin-validation", "imagePullPolicy"),
        "default--nvidia-operator-validator": PLUGIN_CHANGES,
        "mps--nvidia-operator-validator": PLUGIN_CHANGES,
        "nvidiadriver--nvidia-operator-validator": PLUGIN_CHANGES,
        "v25.10.1-default--nvidia-operator-validator": PLUGIN_CHANGES,
        "mps--gpu-feature-discovery": CONFIG_CHANGES,
        "mps--nvidia-device-plugin-daemonset": CONFIG_CHANGES,
        "mps--nvidia-device-plugin-mps-control-daemon": CONFIG_CHANGES,
        "sandbox--nvidia-vgpu-device-manager": VGPU_CHANGES,
        "v25.10.1-sandbox--nvidia-vgpu-device-manager": VGPU_CHANGES,
    }


def test_the_vgpu_validator_gets_cluster_policys_variables(plane):
    env = [
        {"name": "Z", "value": "first"},
        {"name": "A", "value": "$(Z)"},
        {"name": "EMPTY"},
        {"name": "SLEEP_INTERVAL_SECONDS", "value": "9"},
        *({"name": name, "value": "no"} for name in ("COMPONENT", "WITH_WAIT", "NODE_NAME", "", "A=B")),
        {"name": "DEFAULT_GPU_WORKLOAD_CONFIG", "value": "container"},
        {"name": "Z", "value": "last"},
    ]
    config = {"rereadSeconds": 20, "injection": {"vgpuValidatorEnv": {"SLEEP_INTERVAL_SECONDS": 2}}}

    def variables():
        pod = of_real_daemon_set(plane, vgpu_device_manager_pod())
        response = server.post("/mutate/pods", pod_review(pod)).json()["response"]
        (added,) = (each for each in json.loads(b64decode(response["patch"])) if "/env" in each["path"])
        return [(each["name"], each.get("value")) for each in added["value"]]

    with (
        installed_operator(plane, {"validator": {"vgpuManager": {"env": env}}}) as policy,
        Webhook(plane.folder, plane.pki, config, kubeconfig=webhooks_rights(plane)) as server,
    ):
        assert variables() == [
            ("COMPONENT", "vgpu-manager"),
            ("WITH_WAIT", "true"),
            ("NODE_NAME", None),
            ("DEFAULT_GPU_WORKLOAD_CONFIG", "vm-vgpu"),
            ("Z", "last"),
            ("A", "$(Z)"),
            ("EMPTY", ""),
            ("SLEEP_INTERVAL_SECONDS", "2"),
        ]
        plane.admin.patch(policy, {"spec": {"validator": None}})
        wait_until(lambda: variables()[4:] == [("SLEEP_INTERVAL_SECONDS", "2")], "the change to be seen")
