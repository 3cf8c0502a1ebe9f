"""Fills a control plane with nodes of real size, each with eight real-sized operand pods that are ready.

One node and its pods go through the API server. The rest are copies of what that stored, put straight into
etcd, which takes a minute where 85,000 requests would take twenty. It also lets them be a day old.
"""

import base64
import json
import time
import uuid
import zlib
from collections.abc import Iterator
from datetime import datetime

import urllib3

from dev.bench.real_size import real_size_node
from dev.control_plane import NODES, ControlPlane
from dev.fleet_objects import LONG_AGO, OPERANDS, operand_pod, waiting
from dev.processes import wait_until
from kubeio.client import Params
from kubeio.objects import Json

NAMESPACE = "gpu-operator"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
_ORIGINAL = "gpu-00000"
_ALL_OPERANDS = (*OPERANDS, "mig-manager")
_TOKEN_VOLUME = "kube-api-access-00000"
_TOKEN_FOLDER = "/var/run/secrets/kubernetes.io/serviceaccount"
_A_DAY = 86400
_PUTS_AT_ONCE = 32


def node_name(number: int) -> str:
    return f"gpu-{number:05}"


def fill(plane: ControlPlane, count: int) -> None:
    """The operator's namespace must exist."""
    originals = [("/registry/minions/", plane.admin.create(NODES, real_size_node(_ORIGINAL, 150)))]
    for operand in _ALL_OPERANDS:
        pod = _real_size_pod(operand)
        plane.ensure_account(NAMESPACE, pod["spec"]["serviceAccountName"])
        plane.admin.create(PODS, pod)
        stored = plane.admin.patch(f"{PODS}/{pod['metadata']['name']}/status", {"status": pod["status"]})
        originals.append((f"/registry/pods/{NAMESPACE}/", stored))
    _copy_to_all(plane, originals, count)


def break_every_node(plane: ControlPlane, count: int) -> None:
    """Each driver crashes, so no pod is ready and no node offers a GPU."""
    none = {"nvidia.com/gpu": "0"}
    node = plane.admin.patch(f"{NODES}/{_ORIGINAL}/status", {"status": {"allocatable": none}})
    originals = [("/registry/minions/", node)]
    for operand in _ALL_OPERANDS:
        crashes, waits = waiting("CrashLoopBackOff", 30), {"state": {"running": {"startedAt": LONG_AGO}}}
        pod = operand_pod(operand, _ORIGINAL, *((None, crashes) if operand == "driver" else (waits,)))
        stored = plane.admin.get(path := f"{PODS}/{pod['metadata']['name']}")
        stored = plane.admin.replace(f"{path}/status", stored | {"status": pod["status"]})
        originals.append((f"/registry/pods/{NAMESPACE}/", stored))
    _copy_to_all(plane, originals, count)


def _copy_to_all(plane: ControlPlane, originals: list[tuple[str, Json]], count: int) -> None:
    etcd = urllib3.PoolManager(timeout=120)
    for prefix, original in originals:
        key = prefix + original["metadata"]["name"]
        value = base64.b64decode(
            _ask(etcd, plane, "range", {"key": _encoded(key.encode())})["kvs"][0]["value"]
        )
        puts = list(_copies(key, value, original["metadata"], count))
        for start in range(0, count, _PUTS_AT_ONCE):
            _ask(etcd, plane, "txn", {"success": puts[start : start + _PUTS_AT_ONCE]})
    last = {"fieldSelector": f"spec.nodeName={node_name(count - 1)}"}
    stored = plane.admin.get(f"{PODS}/{_ALL_OPERANDS[-1]}-{node_name(count - 1)}")
    wait_until(
        lambda: any(
            each["metadata"]["uid"] == stored["metadata"]["uid"]
            for each in plane.admin.cached_list(PODS, last)["items"]
        ),
        "the API server's cache",
        600,
        1,
    )


def bare_read(plane: ControlPlane) -> tuple[float, int, float]:
    """Seconds, pods and their mean KB. Pages of 500 as kubectl asks for them, uncompressed and not parsed."""
    started, pods, size = time.perf_counter(), 0, 0
    for path in (NODES, PODS):
        token, size = "", 0
        while True:
            query: Params = {"limit": 500, "continue": token}
            data = plane.admin.request(
                "GET", path, params=query, headers={"Accept-Encoding": "identity"}
            ).data
            pods, size = pods + data.count(b'"nodeName":'), size + len(data)
            if not (token := data[:2000].partition(b'"continue":"')[2].partition(b'"')[0].decode()):
                break
    return time.perf_counter() - started, pods, size / pods / 1000


def _copies(key: str, value: bytes, metadata: Json, count: int) -> Iterator[Json]:
    """Each replacement has the length of what it replaces, so the protobuf stays whole."""
    created = int(datetime.fromisoformat(metadata["creationTimestamp"]).timestamp())
    value = value.replace(_varint(created), _varint(created - _A_DAY))
    for name in map(node_name, range(count)):
        copy = value.replace(_ORIGINAL.encode(), name.encode()).replace(
            metadata["uid"].encode(), str(uuid.uuid4()).encode()
        )
        copy = copy.replace(_TOKEN_VOLUME.encode(), f"{_TOKEN_VOLUME[:-5]}{name[-5:]}".encode())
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
    pod["metadata"]["labels"] = {
        "app": f"nvidia-{operand}",
        "app.kubernetes.io/managed-by": "gpu-operator",
        "controller-revision-hash": f"{zlib.crc32(operand.encode()):x}",
    }
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": operand, "uid": "1", "controller": True}
    pod["metadata"]["ownerReferences"] = [owner]
    folders = [f"folder-{number}" for number in range(12)]
    pod["spec"]["volumes"] = [{"name": name, "hostPath": {"path": f"/run/nvidia/{name}"}} for name in folders]
    for container in (*pod["spec"]["initContainers"], *pod["spec"]["containers"]):
        container["env"] = [
            {"name": f"SETTING_NUMBER_{number}", "value": f"/usr/local/nvidia/{number}"}
            for number in range(14)
        ]
        container["volumeMounts"] = [{"name": name, "mountPath": f"/host/{name}"} for name in folders]
        container["volumeMounts"].append({"name": _TOKEN_VOLUME, "mountPath": _TOKEN_FOLDER})
    # As the API server would add it, under a name that differs from pod to pod.
    token = {"sources": [{"serviceAccountToken": {"path": "token"}}]}
    pod["spec"]["volumes"].append({"name": _TOKEN_VOLUME, "projected": token})
    return pod
