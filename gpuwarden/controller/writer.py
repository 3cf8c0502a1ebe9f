"""Sends a plan's writes, each under the version lock of its object as that was judged."""

import logging
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from urllib.parse import quote

from gpuconfig.settings.config import Config
from gpuwarden.controller.steps import Act
from gpuwarden.objects.kinds import PODS
from gpuwarden.objects.pod import OperandPod
from gpuwarden.sources.node_in_full import read_in_full
from kubeio.client import Client, PatchType
from kubeio.errors import ApiError, KubeError
from kubeio.objects import Json
from kubeio.updates import patch_locked

log = logging.getLogger(__name__)

AT_ONCE = 8
# Less than a Lease's duration minus its renewal deadline, so that no write outlives the hold.
_TIMEOUT = 4.0


class WriteResult(StrEnum):
    WRITTEN = "written"
    REPORTED = "reported"
    CONFLICT = "conflict"
    FAILED = "failed"


@dataclass(frozen=True)
class WriteOutcome:
    act: Act
    result: WriteResult
    stored: Json | None = None
    may_have_landed: bool = False
    error: str = ""


class PlanWriter:
    def __init__(self, client: Client, config: Config) -> None:
        self._client, self._config = client.with_timeout(_TIMEOUT), config
        self._reader = client
        self._pool = ThreadPoolExecutor(AT_ONCE, "write")

    def write(self, acts: Sequence[Act], may_write: Callable[[], bool]) -> list[WriteOutcome]:
        """An act is dropped once `may_write` is false."""
        return list(filter(None, self._pool.map(lambda act: self._write(act, may_write), acts)))

    def _write(self, act: Act, may_write: Callable[[], bool]) -> WriteOutcome | None:
        is_sent = False
        try:
            if may_write() and not self._is_still_proven(act):
                return WriteOutcome(act, WriteResult.CONFLICT)
            if not may_write():
                return None
            is_sent, params = (
                True,
                {"fieldManager": act.field_manager} | ({"force": "true"} if act.is_apply else {}),
            )
            kind = (
                PatchType.APPLY if act.is_apply else PatchType.STRATEGIC if act.is_status else PatchType.MERGE
            )
            path = act.target.path + "/status" * act.is_status
            stored = (
                self._client.delete(act.target.path)
                if act.is_delete
                else patch_locked(self._client, path, act.target.version, act.patch, kind, params)
            )
        except KubeError as error:
            log.warning("cannot write", extra={"node": act.node.name, "act": act.what, "cause": str(error)})
            is_refused = isinstance(error, ApiError) and error.status < 500
            return WriteOutcome(
                act, WriteResult.FAILED, may_have_landed=is_sent and not is_refused, error=str(error)
            )
        if stored:
            self._evict(act, may_write)
        return (
            WriteOutcome(act, WriteResult.WRITTEN, stored)
            if stored
            else WriteOutcome(act, WriteResult.CONFLICT)
        )

    def _evict(self, act: Act, may_write: Callable[[], bool]) -> None:
        """A pod that is refused, as by its disruption budget, is asked for again in a later act."""
        client, ends = self._client.without_waiting(), time.monotonic() + _TIMEOUT
        # In a new order each time, so that those at the end get their turn.
        for pod in random.sample(act.evictions, len(act.evictions)):
            if time.monotonic() > ends or not may_write():
                return
            namespace, name = pod.workload.namespace, pod.workload.name
            eviction = {
                "apiVersion": "policy/v1",
                "kind": "Eviction",
                "metadata": {"namespace": namespace, "name": name},
                "deleteOptions": {"preconditions": {"uid": pod.uid}},
            }
            details = {"node": act.node.name, "pod": str(pod)}
            try:
                client.create(f"{PODS.path('v1', namespace)}/{quote(name, safe='')}/eviction", eviction)
                log.info("evicted", extra=details)
            except KubeError as error:
                log.warning("cannot evict", extra=details | {"cause": str(error)})

    def _is_still_proven(self, act: Act) -> bool:
        """The node's lock does not cover its pods, and their watch may lag, so they are read again."""
        if act.holds_among:
            found = read_in_full(self._reader, act.node.name)
            if not (found and found.node.version == act.node.version and act.holds_among(found.occupants)):
                return False
        if act.holds_with is None:
            return True
        path = PODS.path("v1", self._config.operator_namespace)
        pods: dict[str, OperandPod] = {}
        # As in the watch, a pod that waits to be scheduled counts. One that is bound meanwhile comes twice.
        for bound_to in ("", act.node.name):
            for item in self._client.items(path, {"fieldSelector": f"spec.nodeName={bound_to}"}):
                if (pod := OperandPod.of(item, self._config.writer_table)).node == act.node.name:
                    pods[pod.name] = pod
        return act.holds_with(list(pods.values()))
