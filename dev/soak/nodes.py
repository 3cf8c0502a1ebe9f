"""The soak's nodes, and the taints and cordons on them."""

from dev.fleet_objects import serving_node
from dev.races.writers import deploy
from kubeio.objects import Json

QUARANTINE = "status-taint.cluster-autoscaler.kubernetes.io/gpuwarden"
STARTUP = "startup-taint.cluster-autoscaler.kubernetes.io/gpuwarden"
GPU_TAINT, CORDON = "nvidia.com/gpu", "cordon"


def taint(key: str) -> Json:
    return {"key": key, "effect": "NoSchedule"}


def marks_on(node: Json) -> set[str]:
    """The keys of its taints, and CORDON."""
    spec = node.get("spec", {})
    return {each["key"] for each in spec.get("taints", ())} | (
        {CORDON} if spec.get("unschedulable") else set()
    )


def health_of(node: Json) -> str:
    return next((each["status"] for each in node["status"]["conditions"] if each["type"] == "GPUHealthy"), "")


def racing_node(name: str) -> Json:
    """Each race brings its own labels."""
    node = _healthy_node(name, GPU_TAINT)
    node["metadata"]["labels"] = {}
    return node


def joining_node(name: str) -> Json:
    """Ready for the controller to open: its driver is on the host, and it has opted out of the plugin."""
    node = _healthy_node(name, GPU_TAINT, STARTUP)
    driver, plugin = deploy("driver device-plugin")
    node["metadata"]["labels"] |= {driver: "pre-installed", plugin: "false"}
    return node


def _healthy_node(name: str, *taints: str) -> Json:
    node = serving_node(name)
    node["spec"]["taints"] = [taint(key) for key in taints]
    node["status"]["conditions"].append({"type": "GPUHealthy", "status": "True", "reason": "Healthy"})
    return node
