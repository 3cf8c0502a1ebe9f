"""Managers that stop between pause and resume, and what each leaves for the controller and `audit` to see."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from dev.control_plane import ControlPlane
from dev.fleet_objects import operand_pod
from dev.races.world import pauses_in
from dev.races.writers import CC_PAUSE, DRIVER_PAUSE, MIG_PAUSE, VGPU_PAUSE, Actor, Snapshot
from kubeio.objects import Json

PODS = "/api/v1/namespaces/gpu-operator/pods"
_CC_MODE, _CC_STATE = "nvidia.com/cc.mode", "nvidia.com/cc.mode.state"
_STATE_KEY = {MIG_PAUSE: "nvidia.com/mig.config.state", VGPU_PAUSE: "nvidia.com/vgpu.config.state"}
_DRIVER_UNDER = {MIG_PAUSE: "driver", VGPU_PAUSE: "vgpu-manager"}


class Fate(Enum):
    FINISHED = "killed, and its pods or its state show that the work has ended"
    GONE = "killed with its pod, in the middle of the work"
    SLOW = "alive, and at work until after the soak"


@dataclass(frozen=True)
class Stranding:
    node: str
    pause: str
    fate: Fate
    labels: Snapshot
    """As the race left them."""

    @property
    def is_provable(self) -> bool:
        """The CC manager's proof is a change that one leader saw, so a new leader or a new list ends it."""
        return self.fate is Fate.FINISHED and self.pause != CC_PAUSE


def pauses_on(labels: Snapshot) -> set[str]:
    return {pause for value in labels.values() for pause in pauses_in(value)}


class Strandings:
    """Each kind of manager meets the fates in turn."""

    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._fates: Mapping[str, itertools.cycle[Fate]] = defaultdict(lambda: itertools.cycle(Fate))
        self.by_node: dict[str, Stranding] = {}

    def has_each_fate(self) -> bool:
        so_far = list(self.by_node.values())
        return {each.fate for each in so_far} == set(Fate) and any(each.is_provable for each in so_far)

    def stage(self, node: str, manager: Actor, labels: Snapshot) -> None:
        """Call it once the node's other writers have finished. It may be repeated after an outage."""
        pause = manager.pause or ""
        if pause not in pauses_on(labels):
            return  # A person has overwritten it.
        if node not in self.by_node:
            # A second pause, stranded by a write that failed open, would spoil every proof.
            fate = next(self._fates[pause]) if pauses_on(labels) == {pause} else Fate.GONE
            self.by_node[node] = Stranding(node, pause, fate, labels)
        fate = self.by_node[node].fate
        self._plane.set_labels(node, _states(pause, fate))
        for pod in _pods(node, manager, fate):
            self._plane.ensure(PODS, pod)
            self._plane.admin.patch(f"{PODS}/{pod['metadata']['name']}/status", {"status": pod["status"]})


def _states(pause: str, fate: Fate) -> dict[str, str]:
    if pause == CC_PAUSE:
        return {_CC_STATE: "on"} if fate is Fate.FINISHED else {_CC_MODE: "on", _CC_STATE: "off"}
    if pause == DRIVER_PAUSE:
        return {}
    return {_STATE_KEY[pause]: "success" if fate is Fate.FINISHED else "pending"}


def _pods(node: str, manager: Actor, fate: Fate) -> list[Json]:
    """A ready driver lies under the MIG and vGPU managers in every fate, so only their own signs differ."""
    operand, under = manager.account.removeprefix("nvidia-"), _DRIVER_UNDER.get(manager.pause or "")
    pods = [_driver_pod(under, node, is_done=True)] if under else []
    if fate is Fate.GONE:
        return pods
    if manager.pause == DRIVER_PAUSE:
        return [_driver_pod(operand, node, is_done=fate is Fate.FINISHED)]
    own = operand_pod(operand, node)
    if manager.pause == CC_PAUSE:
        own["spec"]["containers"][0]["env"] = [{"name": "DEFAULT_CC_MODE", "value": "on"}]
    return [*pods, own]


def _driver_pod(operand: str, node: str, *, is_done: bool) -> Json:
    pod = operand_pod(operand, node, None if is_done else {"state": {"running": {}}})
    for step in (*pod["spec"]["initContainers"], *pod["status"]["initContainerStatuses"]):
        step["name"] = "k8s-driver-manager"
    return pod
