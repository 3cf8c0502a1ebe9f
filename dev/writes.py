"""A label write as a client sees it: the status, the message and the warnings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from urllib3 import BaseHTTPResponse

from dev.control_plane import NODES, ControlPlane
from kubeio.client import Client, PatchType
from kubeio.errors import ApiError
from kubeio.objects import Json

LabelPatch = Mapping[str, str | None]


@dataclass(frozen=True)
class Answer:
    status: int
    reason: str = ""
    message: str = ""
    warnings: tuple[str, ...] = ()


def write_labels(
    client: Client,
    node: str,
    labels: LabelPatch,
    *,
    subresource: str = "",
    version: str | None = None,
    audit_id: str = "",
) -> Answer:
    """A merge patch, with an optimistic lock only if `version` is given."""
    metadata = {"labels": dict(labels)} | ({"resourceVersion": version} if version else {})
    return _patch(
        client, f"{NODES}/{node}/{subresource}".rstrip("/"), {"metadata": metadata}, PatchType.MERGE, audit_id
    )


def heartbeat(kubelet: Client, node: str, number: int) -> Answer:
    """Each `number` gives another time, so the write is never a no-op."""
    time = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=number)).isoformat()
    status = {"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": time}]}
    return _patch(kubelet, f"{NODES}/{node}/status", {"status": status}, PatchType.STRATEGIC)


def _patch(client: Client, path: str, body: Json, kind: PatchType, audit_id: str = "") -> Answer:
    try:
        response = client.request(
            "PATCH", path, body=body, headers={"Content-Type": kind, "Audit-ID": audit_id}
        )
    except ApiError as error:
        return Answer(error.status, error.reason, str(error))
    return Answer(response.status, warnings=warnings_of(response))


def warnings_of(response: BaseHTTPResponse) -> tuple[str, ...]:
    quoted = (header.removeprefix("299 - ")[1:-1] for header in response.headers.getlist("Warning"))
    return tuple(re.sub(r"\\(.)", r"\1", text) for text in quoted)


def account_client(plane: ControlPlane, account: str, namespace: str = "gpu-operator") -> Client:
    """A client with a real token of this service account, which may write nodes."""
    return Client(str(plane.service_account(namespace, account)), timeout=60)
