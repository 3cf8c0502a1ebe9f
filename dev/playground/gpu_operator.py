"""The objects of an installed GPU Operator. Kubernetes itself starts and stops the pods of its DaemonSets."""

from dev.control_plane import ControlPlane
from dev.fleet_objects import OPERANDS, operand_pod
from dev.operator_objects import CLUSTER_POLICIES, cluster_policy, define, mig_config_map
from gpulabels.controller import QUARANTINE_TAINT, STARTUP_TAINT
from kubeio.objects import Json

NAMESPACE = "gpu-operator"
# As on a cloud's GPU nodes. It keeps the controller off them, where its pod would hold up a repair.
GPU_TAINT = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
PLUGIN_APP = "nvidia-device-plugin-daemonset"
_APPS = f"/apis/apps/v1/namespaces/{NAMESPACE}"
_POLICY: Json = {"mig": {"strategy": "mixed"}, "migManager": {"config": {"name": "layouts"}}}


def _workload(name: str, pod: Json) -> Json:
    labels = {"app": PLUGIN_APP if name == "nvidia-device-plugin" else name}
    template = {"metadata": {"labels": labels}, "spec": pod}
    return {
        "metadata": {"name": name, "labels": labels},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }


def install_operator(plane: ControlPlane) -> None:
    plane.service_account(NAMESPACE, "gpu-operator")
    define(plane, CLUSTER_POLICIES, "ClusterPolicy")
    plane.admin.create(CLUSTER_POLICIES, cluster_policy(_POLICY))
    plane.admin.create(f"/api/v1/namespaces/{NAMESPACE}/configmaps", mig_config_map("layouts"))
    operator = {
        "serviceAccountName": "gpu-operator",
        "containers": [{"name": "gpu-operator", "image": "operator"}],
    }
    plane.admin.create(f"{_APPS}/deployments", _workload("gpu-operator", operator))
    plane.service_account(NAMESPACE, "nvidia-driver")
    taints = (GPU_TAINT["key"], QUARANTINE_TAINT, STARTUP_TAINT)
    tolerations = [{"key": key, "operator": "Exists"} for key in taints]
    for operand in (*OPERANDS, "mig-manager"):
        pod = operand_pod(operand, node="")["spec"] | {"tolerations": tolerations}
        plane.ensure_account(NAMESPACE, pod["serviceAccountName"])
        plane.admin.create(f"{_APPS}/daemonsets", _workload(f"nvidia-{operand}", pod))
