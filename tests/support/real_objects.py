"""Objects that exist, for reviews that a test posts straight to the webhook and that it should believe."""

from dev.control_plane import NODES
from tests.support.controller import daemon_set

READ_NODES = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]}


def real_node(plane, name):
    plane.ensure(NODES, {"metadata": {"name": name}})
    return plane.admin.get(f"{NODES}/{name}")


def of_real_daemon_set(plane, pod):
    path = "/apis/apps/v1/namespaces/gpu-operator/daemonsets"
    plane.ensure_account("gpu-operator")
    plane.ensure(path, daemon_set("owner", []))
    uid = plane.admin.get(f"{path}/nvidia-owner")["metadata"]["uid"]
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "nvidia-owner", "uid": uid}
    return pod | {"metadata": pod["metadata"] | {"ownerReferences": [owner]}}
