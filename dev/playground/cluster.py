"""Starts the control plane and the nodes, and keeps the stand-ins moving."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dev.control_plane import NODES, ControlPlane
from dev.machines import tenants_pod
from dev.playground.gpu_node import GpuNode
from dev.playground.gpu_operator import GPU_TAINT, install_operator
from dev.playground.kubelet import Kubelet
from dev.playground.network import Network
from dev.processes import Process, wait_until
from dev.races.gpu_pool import pool_node
from dev.races.writers import DRIVER_PAUSE
from dev.tools import tool
from kubeio.errors import ApiError, KubeError
from kubeio.objects import Json

_POOLS = {"gpu-1": "training", "gpu-2": "training", "gpu-3": "inference", "gpu-4": "inference"}
_STRANDED, _BUSY = "gpu-1", "gpu-2"
_PROGRAMS = {
    "kube-scheduler": [],
    "kube-controller-manager": [
        "--controllers=daemonset,deployment,replicaset,job,serviceaccount,namespace,garbagecollector"
    ],
}
_STEP_SECONDS = 0.25


class Cluster:
    def __init__(self, plane: ControlPlane, kubelet: Kubelet, gpu_nodes: list[GpuNode]) -> None:
        self.plane, self._kubelet, self._gpu_nodes = plane, kubelet, gpu_nodes
        self._last_error = ""

    def step(self) -> None:
        try:
            nodes = {each["metadata"]["name"]: each for each in self.plane.admin.items(NODES)}
            pods = [each for each in self.plane.admin.items("/api/v1/pods") if each["spec"].get("nodeName")]
            self._kubelet.step(pods)
            for each in self._gpu_nodes:
                if each.name in nodes:
                    each.step(nodes[each.name], [pod for pod in pods if pod["spec"]["nodeName"] == each.name])
        except KubeError as error:
            has_raced = isinstance(error, ApiError) and error.status in (404, 409)
            if not has_raced and str(error) != self._last_error:
                print(f"A stand-in will try again: {error}", file=sys.stderr)
                self._last_error = str(error)
        time.sleep(_STEP_SECONDS)

    def settle(self) -> None:
        """Until the operator's pods all run."""

        def is_settled() -> bool:
            self.step()
            sets = self.plane.admin.items("/apis/apps/v1/daemonsets")
            return all(
                0 < each["status"]["numberReady"] == each["status"]["desiredNumberScheduled"] for each in sets
            )

        wait_until(is_settled, "the operator's pods", timeout=180)
        self.step()


def _join(plane: ControlPlane, network: Network, node: Json, *taints: Json) -> None:
    name = node["metadata"]["name"]
    node["metadata"]["labels"] |= {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}
    for resources in ("capacity", "allocatable"):
        node["status"].setdefault(resources, {}).update(cpu="96", memory="256Gi", pods="110")
    node["status"] |= network.kubelet_address
    plane.admin.create(NODES, node, {"fieldManager": "gpu-operator"})
    # The API server adds not-ready, which no node controller is here to remove.
    plane.admin.patch(f"{NODES}/{name}", {"spec": {"taints": taints}})


@contextmanager
def practice_cluster(folder: Path) -> Iterator[Cluster]:
    """Four GPU nodes. A pause is abandoned on one, and a job runs on another."""
    with ExitStack() as stack:
        network = Network(folder)
        plane = stack.enter_context(ControlPlane(network.apiserver_flag))
        for program, flags in _PROGRAMS.items():
            common = (f"--kubeconfig={plane.kubeconfig}", "--secure-port=0", "--leader-elect=false")
            stack.enter_context(Process([tool(program), *common, *flags], folder / f"{program}.log"))
        gpu_nodes = [GpuNode(plane, name, folder / "nodes" / name) for name in _POOLS]
        kubelet = Kubelet(plane, folder / "pods", gpu_nodes)
        stack.callback(kubelet.stop)
        stack.enter_context(network.serving(plane.pki.server(), kubelet))
        ready = {"conditions": [{"type": "Ready", "status": "True"}]}
        _join(plane, network, {"metadata": {"name": "cpu-1", "labels": {}}, "status": ready})
        for name, pool in _POOLS.items():
            _join(plane, network, pool_node(name, pool), GPU_TAINT)
        pause = {"metadata": {"labels": {"nvidia.com/gpu.deploy.device-plugin": DRIVER_PAUSE}}}
        plane.admin.patch(f"{NODES}/{_STRANDED}", pause, params={"fieldManager": "driver-manager"})
        install_operator(plane)
        plane.ensure_account("default")
        plane.admin.create("/api/v1/namespaces/default/pods", tenants_pod("train", _BUSY, owner=""))
        cluster = Cluster(plane, kubelet, gpu_nodes)
        cluster.settle()
        yield cluster
