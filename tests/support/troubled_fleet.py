"""A fleet with a trouble of nearly every kind, and a secret wherever a snapshot must not look."""

import json
from datetime import UTC, datetime

import yaml

from dev.fleet_objects import operand_pods, waiting
from dev.operand_pods import (
    claiming_pod,
    device_class,
    device_plugin_pod,
    gpu_pod,
    operator_validator_pod,
    resource_claim,
    vgpu_device_manager_pod,
)
from dev.operator_objects import cluster_policy, config_map, mig_config_map, node_pool
from tests.support import journal, stack
from tests.support.controller import CLOSED, HELD, closure, daemon_set
from tests.support.fleet import changed

OPERATOR = "gpu-operator"
NODES = (
    *("sound", "no-driver", "no-driver-too", "failed", "upgrading", "paused", "mig", "shared"),
    *("rejecting", "on-k3s", "on-gke", "held", "cpu"),
)
LOGS = {
    f"{OPERATOR}/driver-{name}/main": (
        b"Starting with SECRET-other-log-line\n"
        b"Could not resolve Linux kernel version at https://bot:SECRET-in-log@mirror.example\n"
    )
    for name in ("no-driver", "no-driver-too")
}
_OURS = {"app.kubernetes.io/name": "gpuwarden"}
_HOST = [{"name": "plugins", "hostPath": {"path": "/var/lib/kubelet/device-plugins"}}]
_PROXY = "http://bot:SECRET-proxy@proxy.example"
_SHARING = """\
# SECRET-comment
version: v1
flags: {renameByDefault: true, nvidiaDriverRoot: /SECRET-root}
sharing:
  timeSlicing:
    resources: [{name: nvidia.com/gpu, replicas: 4}]
"""


def troubled_fleet(kubelet, has_dra):
    objects = [*_nodes(kubelet), *_operator(), *_tenants(), *_ours(), *(_dra() if has_dra else ())]
    return [_with_secrets(json.loads(json.dumps(each))) for each in objects]


def in_namespace(namespace, item, name=None, **metadata):
    return changed(item, metadata={"namespace": namespace, **({"name": name} if name else {}), **metadata})


def _nodes(kubelet):
    failed = journal.described_node(
        "failed", datetime.now(UTC), {3: 79}, taints=[CLOSED], annotations=closure()
    )
    failed["metadata"]["labels"]["gpuwarden.dev/healthy"] = "false"
    alarm = {"type": "GPUProblem", "status": "True", "message": "xid 119, token=SECRET-condition"}
    upgrade = {"nvidia.com/gpu-driver-upgrade-state": "drain-required"}
    mig = {"nvidia.com/mig.config": "all-9g", "nvidia.com/mig.capable": "true"}
    nodes = [
        changed(
            stack.gpu_node("sound", {"pool": "a"}),
            metadata={"annotations": {"gpuwarden.dev/hands-off": "SECRET-why"}},
        ),
        stack.gpu_node("no-driver", {"pool": "a"}, {}, kernelVersion="6.8"),
        stack.gpu_node("no-driver-too", None, {}, kernelVersion="6.8"),
        failed,
        changed(stack.gpu_node("upgrading", upgrade), spec={"unschedulable": True}),
        stack.gpu_node("paused", {"nvidia.com/gpu.deploy.dcgm": "paused-for-mig-change"}),
        stack.gpu_node("mig", mig | {"nvidia.com/gpu.deploy.mig-manager": "true"}),
        stack.gpu_node("shared", {"nvidia.com/device-plugin.config": "four"}, conditions=[alarm]),
        stack.gpu_node("rejecting"),
        stack.gpu_node("on-k3s", None, {}, containerRuntimeVersion="containerd://1.6.8-k3s1"),
        stack.bare_node("on-gke", {"cloud.google.com/gke-accelerator": "nvidia-l4"}),
        changed(stack.gpu_node("held"), spec={"taints": [HELD]}),
        stack.bare_node("cpu"),
    ]
    pool = node_pool("spot", {"nvidia.com/gpu.deploy.driver": "True"})
    pool["spec"]["template"]["spec"] |= {"taints": [HELD], "userData": "SECRET-user-data"}
    return [*(changed(each, spec={"providerID": "x://SECRET-id"}, status=kubelet) for each in nodes), pool]


def _operator():
    policy = cluster_policy(
        {
            "cdi": {"enabled": True},
            "driver": {
                "env": stack.variables({"HTTPS_PROXY": "SECRET-driver-env"}),
                "licensingConfig": {"secretName": "SECRET-licence"},
                "upgradePolicy": {"autoUpgrade": True, "maxParallelUpgrades": 1},
            },
            "toolkit": {
                "env": stack.variables({"CONTAINERD_SOCKET": "/run/wrong.sock", "A": "SECRET-toolkit"})
            },
            "devicePlugin": {"config": {"name": "plugin-configs"}, "args": ["SECRET-policy-argument"]},
            "validator": {"vgpuManager": {"env": stack.variables({"HTTPS_PROXY": _PROXY})}},
        }
    )
    layouts = mig_config_map("mig-mig-config")
    layouts["data"]["config.yaml"] += "# SECRET-layout-comment\nowner: SECRET-layout-key\n"
    maps = [
        changed(layouts, data={"notes": "SECRET-beside-layouts"}),
        config_map(
            "plugin-configs", {"four": _SHARING, "stray": "SECRET-stray", "torn": "a: [ # SECRET-torn"}
        ),
        config_map("licensing-config", {"gridd.conf": "SECRET-gridd"}) | {"binaryData": {"b": "SECRETaa"}},
    ]
    pods = [
        *(
            pod
            for name in ("sound", "failed", "upgrading", "shared", "rejecting")
            for pod in operand_pods(name)
        ),
        *(pod for name in ("mig", "held") for pod in operand_pods(name)),
        *operand_pods("paused", dcgm=None),
        *operand_pods("no-driver", driver={"main": stack.CRASHING}),
        *operand_pods("no-driver-too", driver={"main": stack.CRASHING}),
        *operand_pods("on-k3s", container_toolkit={"main": stack.crashing("no socket", "Error")}),
        _placed(device_plugin_pod(), OPERATOR, "uninjected-plugin"),
        _placed(operator_validator_pod(), OPERATOR, "uninjected-validator"),
        _placed(vgpu_device_manager_pod(), OPERATOR, "uninjected-vgpu"),
        _injected_vgpu("current-vgpu", _PROXY),
        _injected_vgpu("outdated-vgpu", _PROXY.replace("proxy@", "older@")),
    ]
    return [
        policy,
        *(in_namespace(OPERATOR, each) for each in maps),
        *pods,
        daemon_set("driver", []),
        daemon_set("device-plugin", [{"operator": "Exists"}]),
        stack.warning_event("Pod", "driver-no-driver", "Unhealthy", "probe failed, password=SECRET-event"),
        stack.warning_event("Pod", "driver-sound", "Unhealthy", "SECRET-event-of-a-sound-pod"),
        stack.daemon_set(
            "nvidia-device-plugin",
            "nvidia-device-plugin-ctr",
            volumes=_HOST,
            nodeSelector={"cloud.google.com/gke-accelerator": "nvidia-l4"},
        ),
        stack.plugin_pod("on-gke", stack.CRASHING, {"PASS_DEVICE_SPECS": "false"}, volumes=_HOST),
    ]


def _placed(pod, namespace, name, node="sound", **metadata):
    return changed(
        in_namespace(namespace, pod, name, **metadata), spec={"nodeName": node}, status={"phase": "Running"}
    )


def _injected_vgpu(name, proxy):
    pod = vgpu_device_manager_pod()
    env = stack.variables({"COMPONENT": "vgpu-manager", "HTTPS_PROXY": proxy})
    pod["spec"]["initContainers"][0] |= {"args": ["nvidia-validator"], "env": env}
    record = json.dumps({"version": 1, "injections": ["inject-vgpu-validator"]})
    return _placed(pod, OPERATOR, name, annotations={"gpuwarden.dev/injected": record})


def _tenants():
    template = {"spec": gpu_pod(restartPolicy="Never")["spec"]}
    owners = journal.owned_by("JobSet", "llama", "jobset.x-k8s.io/v1alpha2")
    job = {"apiVersion": "batch/v1", "kind": "Job", "spec": {"template": template}}
    budget = {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "serve"}}},
        "status": {"disruptionsAllowed": 0},
    }
    no_device = "prepare dynamic resources: no nvidia.com/gpu"
    return [
        in_namespace("vision", job, "workers", ownerReferences=owners),
        *(
            journal.tenant_pod(f"worker-{node}", node, 8, journal.owned_by("Job", "workers"))
            for node in ("failed", "sound")
        ),
        journal.tenant_pod("waiter", "failed", **journal.in_preflight()),
        stack.tenant_pod("serve", "upgrading"),
        in_namespace("team", budget, "serve"),
        *(stack.rejected_pod(name, "rejecting") for name in "xyz"),
        stack.tenant_pod("crasher", "sound", stack.crashing("SECRET-end-of-a-tenants-log", "Error")),
        stack.warning_event("Pod", "crasher-sound", "Unhealthy", "SECRET-tenants-event", "team"),
        stack.tenant_pod("unhooked", "shared", stack.crashing("nvidia-container-cli: token=SECRET-runtime")),
        stack.tenant_pod("stuck", "mig", waiting("ContainerCreating")),
        stack.warning_event("Pod", "stuck-mig", "FailedPrepareDynamicResources", no_device, "team"),
        _placed(gpu_pod(), "opted-in", "unchecked"),
    ]


def _ours():
    config = {"injection": {"image": "ours:1"}, "pools": [{"name": "a", "selector": {"pool": "a"}}]}
    text = f"# SECRET-in-our-config\n{yaml.safe_dump(config)}"
    labels = _OURS | {"app.kubernetes.io/component": "webhook"}
    controller = stack.daemon_set("gpuwarden-controller", "main", "wardens") | {"kind": "Deployment"}
    controller["metadata"]["labels"] = _OURS | {"app.kubernetes.io/component": "controller"}
    controller["spec"]["template"]["metadata"]["annotations"] = {"gpuwarden.dev/config": text}
    binding = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": "wardens", "labels": labels},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "none"},
        "subjects": [{"kind": "ServiceAccount", "namespace": "wardens", "name": "secret-reference"}],
    }
    at = "2026-01-01T00:00:00Z"
    episode = {"node": "failed", "nodeUid": "1", "uuid": "GPU-failed-5", "failedAt": at, "recoveredAt": at}
    content = json.dumps({"episodes": [episode | {"symptoms": [{"reason": "RowRemapFailed", "since": at}]}]})
    episodes = config_map("gpuwarden-episodes-00", {"version": "1", "content": content, "a": "SECRET-beside"})
    return [
        binding,
        controller,
        in_namespace("wardens", config_map("gpuwarden", {"config.yaml": text}), labels=labels),
        in_namespace("wardens", episodes, labels=_OURS | {"app.kubernetes.io/component": "history"}),
    ]


def _dra():
    claim = resource_claim("ResourceClaim", "card", {"exactly": {"deviceClassName": "ours"}})
    opaque = {"driver": "gpu.nvidia.com", "parameters": {"key": "SECRET-parameter"}}
    claim["spec"]["devices"]["config"] = [{"opaque": opaque}]
    pool = {"name": "sound", "generation": 1, "resourceSliceCount": 1}
    devices = [
        {"name": "gpu-0", "attributes": {"uuid": {"string": "GPU-1"}, "note": {"string": "SECRET-note"}}}
    ]
    spec = {"driver": "gpu.nvidia.com", "nodeName": "sound", "pool": pool, "devices": devices}
    return [
        device_class("ours", 'device.driver == "gpu.nvidia.com"'),
        in_namespace("opted-in", claim),
        _placed(claiming_pod("ResourceClaim", "card"), "opted-in", "claiming"),
        {
            "apiVersion": claim["apiVersion"],
            "kind": "ResourceSlice",
            "metadata": {"name": "sound"},
            "spec": spec,
        },
    ]


def _with_secrets(item):
    notes = {
        "kubectl.kubernetes.io/last-applied-configuration": '{"a": "SECRET-last-applied"}',
        **{
            f"{domain}/note": "SECRET-annotation" for domain in ("example.com", "nvidia.com", "gpuwarden.dev")
        },
    }
    template = item.get("spec", {}).get("template", {})
    for holder in (item, template):
        metadata = holder.setdefault("metadata", {})
        metadata["annotations"] = notes | metadata.get("annotations", {})
    spec = template.get("spec") or item.get("spec", {})
    for each in (*spec.get("containers", ()), *spec.get("initContainers", ())):
        each["image"] += "-SECRET-image"
        each["workingDir"] = "/SECRET-folder"
        each.setdefault("env", []).append({"name": "SECRET_NAME", "value": "SECRET-variable"})
        each["envFrom"] = [{"secretRef": {"name": "secret-reference"}}]
        if "command" not in each:
            each |= {"command": ["sh", "-c"], "args": ["run --key SECRET-argument"]}
        elif each["command"] == ["config-manager"]:
            each["args"] = ["--kubeconfig=SECRET-flag", "SECRET-word"]
    if "containers" in spec:
        spec["imagePullSecrets"] = [{"name": "secret-reference"}]
        spec["volumes"] = [*spec.get("volumes", ()), {"name": "data", "hostPath": {"path": "/SECRET-path"}}]
    return item
