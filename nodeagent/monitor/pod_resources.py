"""Asks the kubelet for a pod's devices, at a pace that no number of callers can raise."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from importlib import import_module
from types import ModuleType

from nodeagent.monitor.devices import Device

# The check waits 2 s for the agent.
_ANSWER_SECONDS = 1.5
_SHORTEST_GAP = 0.1


def load_client() -> ModuleType:
    return import_module("nodeagent.monitor.kubelet")


class PodResources:
    def __init__(self, socket_path: str) -> None:
        self._socket_path = socket_path
        self._turn = asyncio.Lock()
        self._tried_at = self._asked_at = 0.0
        self._pods: Mapping[tuple[str, str], Sequence[Device]] = {}

    async def devices(self, namespace: str, name: str) -> Sequence[Device]:
        """Raises OSError without an answer. Callers share one, but never one older than their question."""
        arrived = time.monotonic()
        try:
            async with asyncio.timeout(_ANSWER_SECONDS), self._turn:
                if self._asked_at < arrived:
                    kubelet = await asyncio.to_thread(load_client)
                    await asyncio.sleep(self._tried_at + _SHORTEST_GAP - time.monotonic())
                    self._tried_at = time.monotonic()
                    self._pods = await kubelet.list_devices(self._socket_path)
                    self._asked_at = self._tried_at
        except TimeoutError as error:
            raise TimeoutError(f"nothing within {_ANSWER_SECONDS:g} s") from error
        return self._pods.get((namespace, name), ())
