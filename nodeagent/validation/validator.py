"""Waits until the plugin offers a GPU, or turns out to be off, and runs the workload."""

import logging
import threading
import time
from collections.abc import Iterator

from kubeio.client import Client
from kubeio.errors import KubeError
from nodeagent.node_watch import NODES, Follower
from nodeagent.operand import StateLog
from nodeagent.validation.plugin_state import Plugin, PluginState, plugin_state
from nodeagent.validation.workload import ValidationPod, describe

log = logging.getLogger(__name__)


class ValidationError(Exception):
    """The plugin is meant to run here, and does not work."""


class Validator:
    def __init__(self, client: Client, node_name: str) -> None:
        self._client = client
        self._changed = threading.Event()
        self._node = Follower(client, NODES, node_name, self._changed)
        self._status = StateLog()

    def wait_for_plugin(self, seconds: float, *, needs_allocatable: bool) -> PluginState:
        """A state that is `OFF` or `READY`."""
        for _ in self._changes(seconds):
            seen = self._node.latest
            obstacle = seen.problem
            if seen.item:
                state = plugin_state(seen.item, needs_allocatable=needs_allocatable)
                if state.plugin is not Plugin.AWAITED:
                    return state
                obstacle = "; ".join(filter(None, (state.reason, seen.problem)))
            if seen.item or seen.missing:
                self._status.report(f"waiting for the device plugin: {obstacle}")
        raise ValidationError(f"gave up on the device plugin after {seconds:g} s: {obstacle}")

    def run_workload(self, workload: ValidationPod, resource: str, seconds: float) -> PluginState:
        """`READY` once the pod has succeeded, or `OFF` if the plugin is turned off before that."""
        name = workload.start(self._client, resource)
        pod = Follower(self._client, workload.pods, name, self._changed)
        for _ in self._changes(seconds):
            if (node := self._node.latest.item) and (state := plugin_state(node)).plugin is Plugin.OFF:
                self._abandon(workload)
                return state
            seen = pod.latest
            phase = seen.item.get("status", {}).get("phase") if seen.item else None
            if phase == "Succeeded":
                return PluginState(Plugin.READY, f"the pod {name} ran vectorAdd on {resource}", resource)
            obstacle = seen.problem or describe(seen.item or {})
            if phase == "Failed" or seen.missing:
                raise ValidationError(f"the workload did not finish: {obstacle}")
            if seen.item:
                self._status.report(f"waiting for the workload: {obstacle}")
        raise ValidationError(f"gave up on the workload after {seconds:g} s: {obstacle}")

    def _abandon(self, workload: ValidationPod) -> None:
        try:
            workload.remove(self._client)
        except KubeError as error:
            log.warning("could not remove the workload", extra={"cause": str(error)})

    def _changes(self, seconds: float) -> Iterator[None]:
        """Yields at once, then after each change, until the time is up."""
        deadline = time.monotonic() + seconds
        while True:
            self._changed.clear()
            yield
            if (left := deadline - time.monotonic()) <= 0:
                return
            self._changed.wait(left)
