"""Nodes and operand pods as their kubelets report them, healthy or broken."""

from collections.abc import Mapping

from dev.operator_objects import CONTAINER_NODE
from kubeio.objects import Json

LONG_AGO = "2026-01-01T00:00:00Z"
# Those that run with ClusterPolicy's defaults, in the order in which they start.
OPERANDS = (
    "driver",
    "container-toolkit",
    "operator-validator",
    "device-plugin",
    "gpu-feature-discovery",
    "dcgm",
    "dcgm-exporter",
)
_FIRST_STEP = {
    "driver": "k8s-driver-manager",
    "container-toolkit": "driver-validation",
    "operator-validator": "driver-validation",
}


def serving_node(
    name: str, labels: Mapping[str, str | None] | None = None, offers: Mapping[str, int] | None = None
) -> Json:
    """Eight H100s. A label that is None is left out."""
    usual = CONTAINER_NODE | {
        "feature.node.kubernetes.io/pci-10de.present": "true",
        "nvidia.com/cuda.driver-version.full": "580.95.05",
        "nvidia.com/gpu.count": "8",
        "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3",
        "nvidia.com/gpu.replicas": "1",
    }
    counts = {"nvidia.com/gpu": 8} if offers is None else offers
    resources = {"cpu": "96", **{resource: str(count) for resource, count in counts.items()}}
    chosen = {key: value for key, value in {**usual, **(labels or {})}.items() if value is not None}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": chosen, "creationTimestamp": LONG_AGO},
        "spec": {},
        "status": {
            "capacity": dict(resources),
            "allocatable": resources,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


def operand_pod(operand: str, node: str, init: Json | None = None, main: Json | None = None) -> Json:
    """Ready, unless `init` or `main` gives that container another status."""
    step = (init or {}).get("name") or _FIRST_STEP.get(operand, "toolkit-validation")
    done = {"name": step, "ready": True, "restartCount": 0, "state": {"terminated": {"exitCode": 0}}}
    running = {"name": "main", "ready": True, "restartCount": 0, "state": {"running": {}}}
    if init:
        done, main = done | {"ready": False} | init, {"state": {"waiting": {"reason": "PodInitializing"}}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": f"{operand}-{node}", "namespace": "gpu-operator", "creationTimestamp": LONG_AGO},
        "spec": {
            "nodeName": node,
            "serviceAccountName": f"nvidia-{operand}",
            "nodeSelector": {f"nvidia.com/gpu.deploy.{operand}": "true"},
            "initContainers": [{"name": step, "image": "operand"}],
            "containers": [{"name": "main", "image": "operand"}],
        },
        "status": {
            "phase": "Pending" if init else "Running",
            "conditions": [{"type": "Ready", "status": str(not main)}],
            "initContainerStatuses": [done],
            "containerStatuses": [running | {"ready": False} | main if main else running],
        },
    }


def operand_pods(node: str, **replaced: Json | None) -> list[Json]:
    """All of a node's. A keyword, with `_` for `-`, gives `operand_pod` its arguments, or None for no pod."""
    usual: dict[str, Json | None] = {name: {} for name in OPERANDS}
    options = usual | {name.replace("_", "-"): each for name, each in replaced.items()}
    return [operand_pod(name, node, **each) for name, each in options.items() if each is not None]


def waiting(reason: str, restarts: int = 0) -> Json:
    return {"state": {"waiting": {"reason": reason}}, "restartCount": restarts}
