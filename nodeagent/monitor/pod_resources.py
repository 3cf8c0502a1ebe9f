"""Asks the kubelet for a pod's devices, at a pace that no number of callers can raise."""

import asyncio
import math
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
        self._tried_at = self._asked_at = -math.inf
        self._pods: Mapping[tuple[str, str], Sequence[Device]] = {}
        self._problem = ""

    async def devices(self, pod: tuple[str, str], oldest: float = 0) -> Sequence[Device]:
        """Raises OSError without an answer. Callers share one, if it is at most `oldest` seconds old."""
        earliest = time.monotonic() - oldest
        try:
            async with asyncio.timeout(_ANSWER_SECONDS), self._turn:
                if self._asked_at < earliest:
                    if oldest and self._tried_at >= earliest:  # That try got no answer in time.
                        raise TimeoutError
                    await self._ask()
        except TimeoutError as error:
            raise TimeoutError(f"nothing within {_ANSWER_SECONDS:g} s") from error
        if self._problem:
            raise ConnectionError(self._problem)
        return self._pods.get(pod, ())

    async def _ask(self) -> None:
        kubelet = await asyncio.to_thread(load_client)
        await asyncio.sleep(max(0, self._tried_at + _SHORTEST_GAP - time.monotonic()))
        self._tried_at = time.monotonic()
        try:
            self._pods, self._problem = await kubelet.list_devices(self._socket_path), ""
        except OSError as error:
            self._problem = str(error) or repr(error)
        self._asked_at = self._tried_at
