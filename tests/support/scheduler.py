"""The real kube-scheduler on a control plane that has no kubelet, and nodes that it can use."""

from contextlib import contextmanager

from dev.control_plane import NODES
from dev.processes import Process, wait_until
from dev.tools import tool


@contextmanager
def running(plane, program, *flags):
    """`kube-scheduler` or `kube-controller-manager`. It listens on no port."""
    common = (f"--kubeconfig={plane.kubeconfig}", "--secure-port=0", "--leader-elect=false")
    with Process([tool(program), *common, *flags], plane.folder / f"{program}.log") as process:
        yield process


def schedulable_node(plane, labels=None, gpus=8, name=None):
    """With `name`, of a node that exists."""
    name = name or plane.create_node(labels)
    room = {"cpu": "64", "memory": "256Gi", "pods": "110", "nvidia.com/gpu": str(gpus)}
    status = {"capacity": room, "allocatable": room}
    plane.admin.patch(f"{NODES}/{name}/status", {"status": status})
    plane.admin.patch(f"{NODES}/{name}", {"spec": {"taints": None}})
    return name


def placed(plane, where, pod):
    """Creates the pod, and returns it once it has a node."""
    pods = f"/api/v1/namespaces/{where}/pods"
    path = f"{pods}/{plane.admin.create(pods, pod)['metadata']['name']}"
    return wait_until(
        lambda: (now := plane.admin.get(path))["spec"].get("nodeName") and now, "the scheduler", timeout=120
    )
