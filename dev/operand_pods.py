"""Pods shaped like the GPU Operator's operands, and users' GPU pods. Each call returns a fresh manifest."""

from collections.abc import Mapping

from kubeio.objects import Json

VALIDATOR_IMAGE = "registry.example/nvidia/gpu-operator:stand-in"
PLUGIN_IMAGE = "registry.example/nvidia/k8s-device-plugin:stand-in"
VALIDATIONS = "/run/nvidia/validations"


def vgpu_device_manager_pod(image: str = VALIDATOR_IMAGE) -> Json:
    wait = _waiter("vgpu-manager-validation", "vgpu-manager-ready", image)
    manager = {
        "name": "nvidia-vgpu-device-manager",
        "image": image,
        "command": ["nvidia-k8s-vgpu-dm"],
        "env": _env({"DEFAULT_VGPU_CONFIG": "default"}),
        "securityContext": {"privileged": True},
        "volumeMounts": [_mount("host-root", "/host"), _mount("driver-install-dir", "/driver-root")],
    }
    volumes = [
        _host_volume("host-root", "/"),
        _host_volume("driver-install-dir", "/run/nvidia/driver"),
        _host_volume("validations", VALIDATIONS),
    ]
    return _pod("nvidia-vgpu-device-manager", initContainers=[wait], containers=[manager], volumes=volumes)


def operator_validator_pod(image: str = VALIDATOR_IMAGE) -> Json:
    plugin = validator("plugin", image, WITH_WAIT="false", WITH_WORKLOAD="false", VALIDATOR_IMAGE=image)
    plugin["env"].append(_from_field("OPERATOR_NAMESPACE", "metadata.namespace"))
    return _pod(
        "nvidia-operator-validator",
        initContainers=[validator("toolkit", image), plugin],
        containers=[{"name": "idle", "image": image, "command": ["sleep", "86400"]}],
        volumes=[_host_volume("validations", VALIDATIONS)],
    )


def device_plugin_pod(
    image: str = PLUGIN_IMAGE, config_map: str = "plugin-configs", default_config: str = "default"
) -> Json:
    mounts = [_mount("config", "/config"), _mount("configs", "/available-configs")]

    def config_manager(name: str, **variables: str) -> Json:
        shared = {
            "KUBECONFIG": "",
            "NODE_LABEL": "nvidia.com/device-plugin.config",
            "CONFIG_FILE_SRCDIR": "/available-configs",
            "CONFIG_FILE_DST": "/config/config.yaml",
            "DEFAULT_CONFIG": default_config,
            "FALLBACK_STRATEGIES": "empty",
        }
        return {
            "name": name,
            "image": image,
            "command": ["config-manager"],
            "env": _env(shared | variables),
            "volumeMounts": [dict(mount) for mount in mounts],
        }

    init = config_manager("config-manager-init", ONESHOT="true", SEND_SIGNAL="false", SIGNAL="")
    sidecar = config_manager(
        "config-manager",
        ONESHOT="false",
        SEND_SIGNAL="true",
        SIGNAL="1",
        PROCESS_TO_SIGNAL="nvidia-device-plugin",
    )
    plugin = {
        "name": "nvidia-device-plugin",
        "image": image,
        "command": ["nvidia-device-plugin"],
        "env": _env({"CONFIG_FILE": "/config/config.yaml"}),
        "securityContext": {"privileged": True},
        "volumeMounts": mounts,
    }
    return _pod(
        "nvidia-device-plugin",
        shareProcessNamespace=True,
        initContainers=[_waiter("toolkit-validation", "toolkit-ready", image), init],
        containers=[plugin, sidecar | {"securityContext": {"privileged": True}}],
        volumes=[
            {"name": "config", "emptyDir": {}},
            {"name": "configs", "configMap": {"name": config_map}},
            _host_volume("validations", VALIDATIONS),
        ],
    )


def gpu_pod(resources: Json | None = None, image: str = "registry.example/train:1", **spec: object) -> Json:
    """A user's pod with one container, which asks for one GPU unless `resources` says otherwise."""
    asked = {"limits": {"nvidia.com/gpu": "1"}} if resources is None else resources
    return _pod("train", **{"containers": [{"name": "train", "image": image, "resources": asked}], **spec})


def claiming_pod(kind: str, name: str) -> Json:
    """A user's pod that gets its device through DRA, from a ResourceClaim or a ResourceClaimTemplate."""
    source = "resourceClaimName" if kind == "ResourceClaim" else "resourceClaimTemplateName"
    return gpu_pod({"claims": [{"name": "device"}]}, resourceClaims=[{"name": "device", source: name}])


def resource_claim(kind: str, name: str, request: Json) -> Json:
    spec = {"devices": {"requests": [{"name": "device", **request}]}}
    return _dra_object(kind, name, spec if kind == "ResourceClaim" else {"spec": spec})


def device_class(name: str, selector: str | None) -> Json:
    return _dra_object(
        "DeviceClass", name, {"selectors": [{"cel": {"expression": selector}}] if selector else []}
    )


def validator(component: str, image: str = VALIDATOR_IMAGE, **variables: str) -> Json:
    return _script(f"{component}-validation", "nvidia-validator", image) | {
        "env": _env({"COMPONENT": component, **variables})
    }


def pod_review(pod: Json, namespace: str = "gpu-operator") -> Json:
    """The AdmissionReview of a controller's creating this pod."""
    return {
        "kind": "AdmissionReview",
        "apiVersion": "admission.k8s.io/v1",
        "request": {
            "uid": "0b1d6c52-3a57-4c1e-8f4e-7d2a9c5e1f60",
            "kind": {"group": "", "version": "v1", "kind": "Pod"},
            "resource": {"group": "", "version": "v1", "resource": "pods"},
            "namespace": namespace,
            "operation": "CREATE",
            "userInfo": {"username": "system:serviceaccount:kube-system:daemon-set-controller"},
            "object": pod,
            "oldObject": None,
            "dryRun": False,
        },
    }


def _pod(name: str, **spec: object) -> Json:
    metadata = {"generateName": f"{name}-", "labels": {"app": name}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _dra_object(kind: str, name: str, spec: Json) -> Json:
    return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def _waiter(name: str, file: str, image: str) -> Json:
    return _script(name, f"until [ -f {VALIDATIONS}/{file} ]; do echo no {file} yet; sleep 5; done", image)


def _script(name: str, script: str, image: str) -> Json:
    return {
        "name": name,
        "image": image,
        "command": ["sh", "-c"],
        "args": [script],
        "securityContext": {"privileged": True, "runAsUser": 0},
        "volumeMounts": [_mount("validations", VALIDATIONS) | {"mountPropagation": "Bidirectional"}],
    }


def _env(variables: Mapping[str, str]) -> list[Json]:
    literal = [{"name": name, "value": value} for name, value in variables.items()]
    return [*literal, _from_field("NODE_NAME", "spec.nodeName")]


def _from_field(name: str, path: str) -> Json:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _mount(volume: str, path: str) -> Json:
    return {"name": volume, "mountPath": path}


def _host_volume(name: str, path: str) -> Json:
    return {"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}}
