"""Nodes, operands and DaemonSets for the controller, as plain objects and on a control plane."""

import json
from datetime import UTC, datetime

from dev.control_plane import NODES
from dev.fleet_objects import serving_node
from dev.processes import wait_until

QUARANTINE = "status-taint.cluster-autoscaler.kubernetes.io/gpuwarden"
STARTUP = "startup-taint.cluster-autoscaler.kubernetes.io/gpuwarden"
RECORD = "gpuwarden.dev/controller"
CLOSED = {"key": QUARANTINE, "effect": "NoSchedule"}
HELD = {"key": STARTUP, "effect": "NoSchedule"}
FOREIGN = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
TOLERANT = [{"key": key, "operator": "Exists"} for key in ("nvidia.com/gpu", QUARANTINE, STARTUP)]
PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
PODS = "/api/v1/namespaces/gpu-operator/pods"
DAEMON_SETS = "/apis/apps/v1/namespaces/gpu-operator/daemonsets"


def health(status, at=None):
    reason, message = {
        "True": ("Healthy", "8 GPUs are healthy"),
        "False": ("Xid", "GPU 3: Xid 79"),
        "Unknown": ("DriverNotReady", "no driver answers"),
    }[status]
    heartbeat = f"{at or datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    condition = {"type": "GPUHealthy", "status": status, "reason": reason, "message": message}
    return condition | {"lastHeartbeatTime": heartbeat}


def gpu_node(name, status="True", labels=None, *, taints=(), annotations=None, offers=None, at=None, **spec):
    """`status` is that of GPUHealthy, or None for a node without an agent."""
    node = serving_node(name, labels, offers)
    node["metadata"] |= {"annotations": dict(annotations or {})}
    node["spec"] = {"taints": list(taints), **spec}
    node["status"]["conditions"] += [health(status, at)] if status else []
    return node


def record(**fields):
    return {RECORD: json.dumps({"version": 1, **fields})}


def closure(method="taint", **fields):
    return record(closed={"at": "2026-01-01T00:00:00Z", "method": method, "why": "Xid 79", **fields})


def daemon_set(operand, tolerations):
    labels = {"app": f"nvidia-{operand}"}
    spec = {
        "nodeSelector": {f"nvidia.com/gpu.deploy.{operand}": "true"},
        "tolerations": tolerations,
        "containers": [{"name": "main", "image": "operand"}],
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": f"nvidia-{operand}", "namespace": "gpu-operator"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        },
    }


class Site:
    """A control plane's nodes, as their kubelets and agents write them."""

    def __init__(self, plane):
        self.plane, self.admin = plane, plane.admin
        plane.ensure_account("gpu-operator")

    def clear(self):
        for path in (DAEMON_SETS, PODS, NODES, "/api/v1/namespaces/default/events"):
            self.admin.delete(path, {"gracePeriodSeconds": 0})

    def add(self, name, *arguments, **options):
        node = gpu_node(name, *arguments, **options)
        for resources in ("capacity", "allocatable"):
            node["status"][resources] |= {"pods": "110", "memory": "256Gi"}
        self.admin.create(NODES, node)
        # The API server adds not-ready, which no node controller is here to remove.
        taints = [each for each in self.node(name)["spec"]["taints"] if "not-ready" not in each["key"]]
        self.patch(name, spec={"taints": taints})

    def add_pod(self, pod):
        self.plane.ensure_account("gpu-operator", pod["spec"]["serviceAccountName"])
        self.admin.create(PODS, pod)
        self.admin.patch(f"{PODS}/{pod['metadata']['name']}/status", {"status": pod["status"]})

    def node(self, name):
        return self.admin.get(f"{NODES}/{name}")

    def patch(self, name, **parts):
        self.admin.patch(f"{NODES}/{name}", parts)

    def report(self, name, status):
        conditions = [{"type": "Ready", "status": "True"}, health(status)]
        self.admin.patch(f"{NODES}/{name}/status", {"status": {"conditions": conditions}})

    def taints(self, name):
        return self.node(name)["spec"].get("taints", [])

    def record(self, name):
        return json.loads(self.node(name)["metadata"].get("annotations", {}).get(RECORD, "{}"))

    def closed(self):
        return sorted(
            each["metadata"]["name"] for each in self.admin.items(NODES) if QUARANTINE in str(each["spec"])
        )

    def wait_for_taints(self, name, *taints):
        wait_until(lambda: self.taints(name) == list(taints), f"{name} to have just the taints {taints}")

    def event(self, name, reason):
        """The message of the controller's first such Event, once there is one."""
        fields = f"involvedObject.name={name},reason={reason},source=gpuwarden-controller"
        path = "/api/v1/namespaces/default/events"
        found = wait_until(
            lambda: self.admin.get(path, {"fieldSelector": fields})["items"], f"{reason} on {name}"
        )
        return found[0]["message"]
