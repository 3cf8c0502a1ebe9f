"""Fills a control plane with nodes of real size, each with eight real-sized operand pods that are ready.

One node and its pods go through the API server. The rest are copies of what that stored, put straight into
etcd, which takes a minute where 85,000 requests would take twenty. It also lets them be a day old.
"""

import base64
import json
import uuid
from collections.abc import Iterator
from datetime import datetime

import urllib3

from dev.bench.real_size import real_size_node
from dev.control_plane import NODES, ControlPlane
from dev.fleet_objects import OPERANDS, operand_pod
from dev.processes import wait_until
from kubeio.objects import Json

NAMESPACE = "gpu-operator"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
_ORIGINAL = "gpu-00000"
_A_DAY = 86400
_PUTS_AT_ONCE = 32


def node_name(number: int) -> str:
    return f"gpu-{number:05}"


def fill(plane: ControlPlane, count: int) -> None:
    """The operator's namespace must exist."""
    originals = [("/registry/minions/", plane.admin.create(NODES, real_size_node(_ORIGINAL, 150)))]
    for operand in (*OPERANDS, "mig-manager"):
        pod = _real_size_pod(operand)
        plane.ensure_account(NAMESPACE, pod["spec"]["serviceAccountName"])
        plane.admin.create(PODS, pod)
        stored = plane.admin.patch(f"{PODS}/{pod['metadata']['name']}/status", {"status": pod["status"]})
        originals.append((f"/registry/pods/{NAMESPACE}/", stored))
    etcd = urllib3.PoolManager(timeout=120)
    for prefix, original in originals:
        key = prefix + original["metadata"]["name"]
        value = base64.b64decode(
            _ask(etcd, plane, "range", {"key": _encoded(key.encode())})["kvs"][0]["value"]
        )
        puts = list(_copies(key, value, original["metadata"], count))
        for start in range(0, count, _PUTS_AT_ONCE):
            _ask(etcd, plane, "txn", {"success": puts[start : start + _PUTS_AT_ONCE]})
    last = {"fieldSelector": f"spec.nodeName={node_name(count - 1)}", "resourceVersion": "0"}
    wait_until(lambda: len(plane.admin.get(PODS, last)["items"]) == 8, "the API server's cache", 600, 1)


def _copies(key: str, value: bytes, metadata: Json, count: int) -> Iterator[Json]:
    """Each replacement has the length of what it replaces, so the protobuf stays whole."""
    created = int(datetime.fromisoformat(metadata["creationTimestamp"]).timestamp())
    value = value.replace(_varint(created), _varint(created - _A_DAY))
    for name in map(node_name, range(count)):
        copy = value.replace(_ORIGINAL.encode(), name.encode()).replace(
            metadata["uid"].encode(), str(uuid.uuid4()).encode()
        )
        yield {
            "requestPut": {"key": _encoded(key.replace(_ORIGINAL, name).encode()), "value": _encoded(copy)}
        }


def _varint(seconds: int) -> bytes:
    return bytes((seconds >> shift) & 0x7F | (0x80 if shift < 28 else 0) for shift in range(0, 35, 7))


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _ask(etcd: urllib3.PoolManager, plane: ControlPlane, verb: str, body: Json) -> Json:
    answer = etcd.request("POST", f"{plane.etcd_url}/v3/kv/{verb}", body=json.dumps(body))
    if answer.status != 200:
        raise RuntimeError(f"etcd answered {answer.status}: {answer.data[:300]!r}")
    return dict(answer.json())


def _real_size_pod(operand: str) -> Json:
    """About 12 KB once the API server has added its defaults and managed fields."""
    pod = operand_pod(operand, _ORIGINAL)
    pod["metadata"]["labels"] = {"app": f"nvidia-{operand}", "app.kubernetes.io/managed-by": "gpu-operator"}
    folders = [f"folder-{number}" for number in range(12)]
    pod["spec"]["volumes"] = [{"name": name, "hostPath": {"path": f"/run/nvidia/{name}"}} for name in folders]
    for container in (*pod["spec"]["initContainers"], *pod["spec"]["containers"]):
        container["env"] = [
            {"name": f"SETTING_NUMBER_{number}", "value": f"/usr/local/nvidia/{number}"}
            for number in range(14)
        ]
        container["volumeMounts"] = [{"name": name, "mountPath": f"/host/{name}"} for name in folders]
    return pod
