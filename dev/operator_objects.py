"""What an installed GPU Operator leaves in the API server, cut down to what gpuwarden reads."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import yaml

from dev.control_plane import ControlPlane
from dev.processes import wait_until
from kubeio.objects import Json

CLUSTER_POLICIES = "/apis/nvidia.com/v1/clusterpolicies"
NODE_POOLS = "/apis/karpenter.sh/v1/nodepools"
_CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"

CONTAINER_NODE = {
    "nvidia.com/gpu.present": "true",
    **{
        f"nvidia.com/gpu.deploy.{operand}": "true"
        for operand in (
            "driver",
            "container-toolkit",
            "operator-validator",
            "device-plugin",
            "gpu-feature-discovery",
            "dcgm",
            "dcgm-exporter",
            "node-status-exporter",
            "client",
        )
    },
}
MIG_LAYOUTS: Mapping[str, Mapping[str, int]] = {
    "all-disabled": {},
    "all-1g.10gb": {"1g.10gb": 7},
    "all-3g.40gb": {"3g.40gb": 2},
    "all-balanced": {"1g.10gb": 2, "2g.20gb": 1, "3g.40gb": 1},
}


def config_map(name: str, data: Mapping[str, str]) -> Json:
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": dict(data)}


def mig_config_map(name: str, layouts: Mapping[str, Mapping[str, int]] = MIG_LAYOUTS) -> Json:
    configs = {
        layout: [{"devices": "all", "mig-enabled": bool(profiles), "mig-devices": dict(profiles)}]
        for layout, profiles in layouts.items()
    }
    return config_map(name, {"config.yaml": yaml.safe_dump({"version": "v1", "mig-configs": configs})})


def vgpu_config_map(name: str, *types: str) -> Json:
    configs = {each: [{"devices": "all", "vgpu-devices": {each: 2}}] for each in types}
    return config_map(name, {"config.yaml": yaml.safe_dump({"version": "v1", "vgpu-configs": configs})})


def cluster_policy(spec: Json, namespace: str = "gpu-operator") -> Json:
    return {
        "apiVersion": "nvidia.com/v1",
        "kind": "ClusterPolicy",
        "metadata": {"name": "cluster-policy"},
        "spec": spec,
        "status": {"namespace": namespace, "state": "ready"},
    }


def node_pool(name: str, labels: Mapping[str, str], *requirements: Json) -> Json:
    template = {"metadata": {"labels": dict(labels)}, "spec": {"requirements": list(requirements)}}
    return {
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodePool",
        "metadata": {"name": name},
        "spec": {"template": template},
    }


def manager_pod(account: str, node: str, namespace: str = "gpu-operator") -> Json:
    """As it is before its kubelet reports. A `nvidia-driver` pod has the driver manager as init container."""
    spec: Json = {
        "nodeName": node,
        "serviceAccountName": account,
        "containers": [{"name": "main", "image": "operand"}],
    }
    if account == "nvidia-driver":
        spec["initContainers"] = [{"name": "k8s-driver-manager", "image": "operand"}]
    metadata = {"name": f"{account}-{uuid.uuid4().hex[:5]}", "namespace": namespace}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def define(plane: ControlPlane, collection: str, kind: str) -> None:
    """A cluster-wide custom resource that takes any fields."""
    group, version, plural = collection.split("/")[2:]
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Cluster",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    plane.ensure(_CRDS, {"metadata": {"name": f"{plural}.{group}"}, "spec": spec})
    wait_until(lambda: plane.admin.find(collection), f"the API server to serve {plural}")


@contextmanager
def existing(plane: ControlPlane, collection: str, body: Json) -> Iterator[str]:
    """The object exists during the block. Yields its path."""
    path = f"{collection}/{plane.admin.create(collection, body)['metadata']['name']}"
    try:
        yield path
    finally:
        if plane.admin.find(path):
            plane.admin.delete(path, {"gracePeriodSeconds": 0})


@contextmanager
def installed_operator(plane: ControlPlane, spec: Json, namespace: str = "gpu-operator") -> Iterator[str]:
    """Yields the path of the ClusterPolicy."""
    plane.ensure_account(namespace)
    define(plane, CLUSTER_POLICIES, "ClusterPolicy")
    with existing(plane, CLUSTER_POLICIES, cluster_policy(spec, namespace)) as path:
        yield path
