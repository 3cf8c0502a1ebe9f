"""Sends a plan's writes, each under the version lock of the node as it was judged."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum

from gpuconfig.settings.config import Config
from gpulabels.controller import COMPONENT
from gpulabels.deploy import UNPAUSE_MANAGER
from gpuwarden.actions.release import node_path
from gpuwarden.controller.cache import Cache
from gpuwarden.controller.steps import Act
from gpuwarden.objects.kinds import PODS
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import OperandPod
from kubeio.client import Client
from kubeio.errors import ApiError, KubeError
from kubeio.updates import patch_locked

log = logging.getLogger(__name__)

_AT_ONCE = 8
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
    stored: Node | None = None
    may_have_landed: bool = False


class PlanWriter:
    def __init__(self, client: Client, config: Config) -> None:
        self._client, self._config = client.with_timeout(_TIMEOUT), config
        self._pool = ThreadPoolExecutor(_AT_ONCE, "write")

    def write(self, acts: Sequence[Act], memory: Cache, may_write: Callable[[], bool]) -> list[WriteOutcome]:
        """An act is dropped once `may_write` is false. `memory` must not change meanwhile."""
        return list(filter(None, self._pool.map(lambda act: self._write(act, memory, may_write), acts)))

    def _write(self, act: Act, memory: Cache, may_write: Callable[[], bool]) -> WriteOutcome | None:
        is_sent = False
        try:
            if may_write() and not self._is_still_proven(act, memory):
                return WriteOutcome(act, WriteResult.CONFLICT)
            if not may_write():
                return None
            # The policy warns of a lifted pause, unless it comes under the name that lifts on evidence.
            params = {"fieldManager": UNPAUSE_MANAGER if act.pause else COMPONENT}
            is_sent, node = True, act.node
            stored = patch_locked(self._client, node_path(node.name), node.version, act.patch, params=params)
        except KubeError as error:
            log.warning("cannot write", extra={"node": act.node.name, "act": act.what, "cause": str(error)})
            is_refused = isinstance(error, ApiError) and error.status < 500
            return WriteOutcome(act, WriteResult.FAILED, may_have_landed=is_sent and not is_refused)
        return (
            WriteOutcome(act, WriteResult.WRITTEN, Node.of(stored))
            if stored
            else WriteOutcome(act, WriteResult.CONFLICT)
        )

    def _is_still_proven(self, act: Act, memory: Cache) -> bool:
        """The node's lock does not cover its pods, and their watch may lag, so a lift reads them again."""
        if act.pause is None:
            return True
        path = PODS.path("v1", self._config.operator_namespace)
        pods: dict[str, OperandPod] = {}
        # As in the watch, a pod that waits to be scheduled counts. One that is bound meanwhile comes twice.
        for bound_to in ("", act.node.name):
            for item in self._client.items(path, {"fieldSelector": f"spec.nodeName={bound_to}"}):
                if (pod := OperandPod.of(item, self._config.writer_table)).node == act.node.name:
                    pods[pod.name] = pod
        return memory.still_proves(act.node, act.pause, list(pods.values()))
