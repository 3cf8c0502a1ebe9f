"""What proves that a pause is abandoned and safe to lift. No I/O.

`pauses.py` says whether a pause's owner will come back. That is enough for a person, who can look.
A lift with nobody watching needs more: that no operand can start on GPUs which are being changed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from gpuconfig.cluster_policy import ClusterPolicy, runs
from gpulabels.deploy import DeployValue, paused_keys
from gpulabels.keys import CC_MODE, CC_MODE_STATE, UPGRADE_STATE, deploy_key
from gpulabels.managers import FAILED, MANAGERS, Pause, announced_changes
from gpulabels.operands import PRE_INSTALLED, is_on, setting_of
from gpulabels.upgrade import STATES_UNDER_WAY
from gpuwarden.fleet.pauses import Owner, holds_on
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import OperandPod
from kubeio.objects import dig, listed

_CONFIDENTIAL_HOST = tuple(
    f"feature.node.kubernetes.io/cpu-security.{kind}.enabled" for kind in ("tdx", "sev.snp")
)


@dataclass(frozen=True, slots=True)
class Proof:
    keys: tuple[str, ...]
    """The labels from which the pause may be lifted. Empty if nothing is proven."""
    words: str
    """The evidence, or what is unproven."""


@dataclass(frozen=True)
class Scene:
    node: Node
    pods: Sequence[OperandPod]
    """The operator's on this node, read after the node."""
    policy: ClusterPolicy | None = None
    has_seen_cc_end: bool = False
    """`cc.mode.state` was seen to change under the CC manager's pause, and `cc.mode` never was."""

    def pods_of(self, pause: Pause) -> list[OperandPod]:
        return [pod for pod in self.pods if pod.pause is pause and not pod.has_ended]


def proof_of(pause: Pause, scene: Scene) -> Proof:
    if doubt := _common_doubt(pause, scene):
        return _unproven(doubt)
    return _PROOFS[pause](scene, tuple(paused_keys(scene.node.labels).get(pause, ())))


def _unproven(doubt: str) -> Proof:
    return Proof((), doubt)


def _common_doubt(pause: Pause, scene: Scene) -> str:
    node = scene.node
    if node.ready is None or not node.is_ready:
        return "the node is not Ready, so the status of its pods may be out of date"
    if any(pod.is_terminating for pod in scene.pods_of(pause)):
        return f"a pod of the {pause.owner} is terminating"
    for host in MANAGERS[pause].hosts:
        if others := DeployValue.parse(node.labels.get(deploy_key(host), "")).pauses - {pause}:
            return f"{min(others)} holds {host}, so the {pause.owner} will be back"
    if (state := node.labels.get(UPGRADE_STATE)) in STATES_UNDER_WAY:
        return f"a driver upgrade is under way ({state})"
    busy = next((other for other in Pause if other is not pause and _is_at_work(other, scene)), None)
    return f"the {busy.owner} may be at work" if busy else ""


def _is_at_work(manager: Pause, scene: Scene) -> bool:
    """One that has no pod is not, whatever its labels say. Its own pause stays, and is judged by itself."""
    labels, pods = scene.node.labels, scene.pods_of(manager)
    if manager is Pause.DRIVER:
        return not all(pod.driver_manager_done for pod in pods)
    if manager is Pause.CC and manager in paused_keys(labels):
        return bool(pods) or is_on(labels, "cc-manager")
    return manager in announced_changes(labels) and any(pod.is_initialised for pod in pods)


def _has_ready(scene: Scene, operand: str) -> bool:
    """Also where the host has that driver, so that the operator runs none."""
    if pods := scene.pods_of(Pause.DRIVER):
        return all(pod.is_ready for pod in pods)
    labels = scene.node.labels
    return setting_of(labels, operand) == PRE_INSTALLED or (
        is_on(labels, operand) and not runs(operand, labels, scene.policy)
    )


def _of_driver(scene: Scene, keys: tuple[str, ...]) -> Proof:
    if not (pods := scene.pods_of(Pause.DRIVER)):
        if setting_of(scene.node.labels, "driver") == PRE_INSTALLED:
            return Proof(keys, "the driver manager has no pod, and found a working driver on the host")
        return _unproven("the driver manager has no pod, and may have left the driver half unloaded")
    if not all(pod.driver_manager_done for pod in pods):
        return _unproven("the driver manager's init container has not completed")
    if not all(pod.is_ready for pod in pods):
        return _unproven("the driver is not ready")
    return Proof(keys, "the driver manager's init container has completed, and the driver is ready")


def _of_mig(scene: Scene, keys: tuple[str, ...]) -> Proof:
    manager = MANAGERS[Pause.MIG]
    if (state := scene.node.labels.get(manager.state_key)) not in manager.final_states:
        return _unproven(f"{manager.state_key} is {state or 'unset'}, so the change may be under way")
    if not _has_ready(scene, "driver"):
        return _unproven("the driver is not ready")
    return Proof(keys, f"{manager.state_key} is {state}, and the driver is ready")


def _of_vgpu(scene: Scene, keys: tuple[str, ...]) -> Proof:
    manager, labels = MANAGERS[Pause.VGPU], scene.node.labels
    state = labels.get(manager.state_key)
    is_deadlocked = state == "pending" and any(
        hold.pause is Pause.VGPU and hold.owner is Owner.DEADLOCKED for hold in holds_on(labels, scene.pods)
    )
    if state not in manager.final_states and not is_deadlocked:
        return _unproven(f"{manager.state_key} is {state or 'unset'}, so the change may be under way")
    if not _has_ready(scene, "vgpu-manager"):
        return _unproven("the vGPU manager is not ready")
    if is_deadlocked:
        words = "the vGPU device manager's only pod waits for sandbox-validator, which its own pause holds"
        return Proof((deploy_key("sandbox-validator"),), words)
    return Proof(keys, f"{manager.state_key} is {state}, and the vGPU manager is ready")


def _of_cc(scene: Scene, keys: tuple[str, ...]) -> Proof:
    if (state := scene.node.labels.get(CC_MODE_STATE)) == FAILED:
        return _unproven(f"{CC_MODE_STATE} is {FAILED}, which may be from the attempt before this one")
    if not scene.has_seen_cc_end:
        return _unproven(f"{CC_MODE_STATE} was not seen to change, so the GPUs may be in mid-reset")
    if state not in _desired_cc_modes(scene):
        return _unproven(f"{CC_MODE_STATE} is not the desired mode")
    return Proof(keys, f"{CC_MODE_STATE} changed to the desired mode, {state}, after the pause appeared")


def _desired_cc_modes(scene: Scene) -> list[str]:
    if mode := scene.node.labels.get(CC_MODE):
        return [mode]
    defaults = [
        str(variable.get("value"))
        for pod in scene.pods_of(Pause.CC)
        if pod.shape
        for container in listed(msgspec.json.decode(pod.shape.json), "spec", "containers")
        for variable in listed(container, "env")
        if dig(variable, "name") == "DEFAULT_CC_MODE"
    ]
    # On a host without TDX or SEV-SNP the manager ignores its default.
    is_capable = any(scene.node.all_labels.get(key) == "true" for key in _CONFIDENTIAL_HOST)
    return defaults if is_capable or not defaults else [*defaults, "off"]


_PROOFS: Mapping[Pause, Callable[[Scene, tuple[str, ...]], Proof]] = {
    Pause.DRIVER: _of_driver,
    Pause.MIG: _of_mig,
    Pause.VGPU: _of_vgpu,
    Pause.CC: _of_cc,
}
