"""Managers that are killed in mid-change, beside the controller's real plans. The controller is killed too.

Each step takes longer than any wait of the controller's, so only its proofs keep it from doing harm.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cache

from dev.fleet_objects import operand_pod, waiting
from dev.races.changes import CC_MODE, Change, Site, Work
from dev.races.controlled import Controlled
from dev.races.stores import through_rules
from dev.races.world import pauses_in
from dev.races.writers import PERSON, VGPU_PAUSE, Intent, Snapshot, Step, deploy
from gpuconfig.settings.config import Config
from gpuwarden.controller.steps import Act
from gpuwarden.objects.kinds import PODS
from gpuwarden.objects.pod import OperandPod
from kubeio.objects import Json

NODE = "gpu-1"
_CONFIG = Config.model_validate({"controller": {"pauses": {"mode": "enforce"}}})
_GUARD = through_rules(_CONFIG)
_A_STEP = 1801
_VALIDATOR = deploy("sandbox-validator")[0]


class Fate(Enum):
    HANGS = "it stops, and its pod looks as before"
    GONE = "its pod is deleted, and none follows"
    RESTARTS = "its container starts again"
    REPLACED = "its pod is deleted, and another follows"


class Phase(Enum):
    ABSENT = "has no pod"
    DRIVER_MANAGER = "the driver manager runs"
    AWAITS_VALIDATOR = "waits for the sandbox validator's file"
    LOADING = "is not ready"
    READY = "is ready"


@dataclass(frozen=True)
class Kill:
    after_steps: int
    fate: Fate


@dataclass
class Manager:
    change: Change
    kill: Kill | None = None
    run: list[Step | Work] = field(default_factory=list)
    phase: Phase = Phase.READY
    pod_number: int = 0
    steps_taken: int = 0
    snapshot: Snapshot = field(default_factory=dict)
    is_in_change: bool = False
    """The GPUs are half changed, whether or not it lives."""
    is_done: bool = False
    is_gone: bool = False

    @property
    def is_driver_manager(self) -> bool:
        return Work.EXITS in self.change.rerun

    def start(self, run: Sequence[Step | Work] | None = None) -> None:
        self.run = list(run or (self.change.rerun_when_done if self.is_done else self.change.rerun))
        self.phase = Phase.DRIVER_MANAGER if self.is_driver_manager else Phase.READY


@dataclass
class Outcome:
    lifted: list[str] = field(default_factory=list)
    started_early: list[str] = field(default_factory=list)
    """The operands that a lift started on GPUs in mid-change."""
    reported: set[str] = field(default_factory=set)
    ignored: set[str] = field(default_factory=set)
    """The pauses that are left at the end, and are not reported."""
    steps: int = 0


@cache
def _pod(operand: str, number: int, phase: Phase) -> OperandPod:
    running: Json = {"state": {"running": {}}}
    step = {
        "name": "validation"
        if operand.endswith(("device-manager", "mig-manager", "cc-manager"))
        else "k8s-driver-manager"
    }
    pod = operand_pod(operand, NODE, step | running, None)
    if phase in (Phase.LOADING, Phase.READY):
        pod["status"] = operand_pod(operand, NODE, None, waiting("") if phase is Phase.LOADING else None)[
            "status"
        ]
        pod["status"]["initContainerStatuses"][0] |= step
    if phase is Phase.AWAITS_VALIDATOR:
        pod["spec"]["initContainers"][0]["args"] = ["until [ -f /run/nvidia/validations/vgpu-manager-ready ]"]
    pod["metadata"]["name"] += f"-{number}"
    return OperandPod.of(pod, _CONFIG.writer_table)


class Play:
    def __init__(self, site: Site, changes: Sequence[tuple[Change, Kill | None]]) -> None:
        self._site, self._outcome = site, Outcome()
        self._managers = [Manager(change, kill) for change, kill in changes]
        for each in self._managers:
            each.start(each.change.first_run)
        metadata = {"name": NODE, "labels": dict(site.labels)}
        status = {"conditions": [{"type": "Ready", "status": "True"}]}
        self._fleet = Controlled(_CONFIG, [{"kind": "Node", "metadata": metadata, "status": status}])
        self._watched: dict[str, OperandPod] = {}

    @property
    def _labels(self) -> dict[str, str]:
        return dict(self._fleet.nodes[NODE]["metadata"]["labels"])

    def play(self, chance: random.Random, controller_dies_at: int | None = None) -> Outcome:
        """By chance, a manager takes a step between the controller's plan and its write."""
        quiet = 0
        while quiet < 3:
            has_moved = self._move(chance)
            if self._outcome.steps == controller_dies_at:
                self._watch_pods()
                self._fleet.restart()
            self._outcome.steps += 1
            self._watch_pods()
            plan = self._fleet.plan(_A_STEP) if pauses_in(" ".join(self._labels.values())) else None
            for act in plan.writes if plan else ():
                if chance.random() < 0.5:
                    self._move(chance)
                self._lift(act)
            self._outcome.reported = {str(each.topic) for each in plan.notes} if plan else set()
            is_quiet = not has_moved and not (plan and plan.writes)
            quiet = quiet + 1 if is_quiet and self._outcome.steps - 1 != controller_dies_at else 0
        self._outcome.ignored = pauses_in(" ".join(self._labels.values())) - self._outcome.reported
        return self._outcome

    def _pods(self) -> Iterator[OperandPod]:
        present = {each.change.operand for each in self._managers}
        if self._site.driver not in present and self._labels[deploy(self._site.driver)[0]] == "true":
            yield _pod(self._site.driver, 0, Phase.READY)
        for each in self._managers:
            if each.phase is not Phase.ABSENT:
                yield _pod(each.change.operand, each.pod_number, each.phase)

    def _watch_pods(self) -> None:
        pods = {pod.name: pod for pod in self._pods()}
        for name in sorted(pods.keys() | self._watched.keys()):
            if pods.get(name) is not self._watched.get(name):
                self._fleet.put_record(PODS, name, pods.get(name))
        self._watched = pods

    def _move(self, chance: random.Random) -> bool:
        if self._follow_labels():
            return True
        if not (busy := [each for each in self._managers if each.run]):
            return False
        manager = chance.choice(busy)
        if manager.kill and manager.kill.after_steps == manager.steps_taken:
            self._kill(manager, manager.kill.fate)
        else:
            self._step(manager, manager.run.pop(0))
        manager.steps_taken += 1
        return True

    def _follow_labels(self) -> bool:
        """As a DaemonSet and a kubelet do. A new vGPU device manager waits for the sandbox validator."""
        labels = self._labels
        for each in self._managers:
            is_wanted = labels[str(each.change.actor.own_label)] == "true" and not each.is_gone
            if not is_wanted and each.phase is not Phase.ABSENT:
                each.run, each.phase = [], Phase.ABSENT
            elif is_wanted and each.phase is Phase.ABSENT:
                each.pod_number += 1
                if each.change.actor.pause == VGPU_PAUSE:
                    each.phase = Phase.AWAITS_VALIDATOR
                else:
                    each.start()
            elif each.phase is Phase.AWAITS_VALIDATOR and labels[_VALIDATOR] == "true":
                each.start()
            else:
                continue
            return True
        return False

    def _kill(self, manager: Manager, fate: Fate) -> None:
        manager.run, manager.is_gone = [], fate is Fate.GONE
        if fate is Fate.RESTARTS:
            manager.start()
        elif fate is not Fate.HANGS:
            manager.phase = Phase.ABSENT

    def _step(self, manager: Manager, step: Step | Work) -> None:
        if step in (Work.BEGINS, Work.ENDS):
            manager.is_in_change, manager.is_done = step is Work.BEGINS, step is Work.ENDS
        elif isinstance(step, Work):
            manager.phase = Phase.LOADING if step is Work.EXITS else Phase.READY
        elif step.intent is Intent.READ:
            manager.snapshot = self._labels
        else:
            patch = step.patch(manager.snapshot)
            account = PERSON if CC_MODE in patch else manager.change.actor.account
            if (stored := _GUARD(self._labels, account, patch)) is not None:
                self._fleet.patch(NODE, {"metadata": {"labels": dict.fromkeys(self._labels) | dict(stored)}})

    def _lift(self, act: Act) -> None:
        before = self._labels
        if self._fleet.nodes[NODE]["metadata"]["resourceVersion"] != act.node.version:
            return
        if act.holds_with and act.holds_with(list(self._pods())):
            self._fleet.write(act)
            self._outcome.lifted.append(str(act.topic))
            started = {key for key, value in self._labels.items() if value == "true" != before[key]}
            for manager in self._managers:
                self._outcome.started_early += sorted(started & _must_stay_off(manager, before))


def _must_stay_off(manager: Manager, labels: Snapshot) -> set[str]:
    """What it pauses, from its pause to the end of its work, or of a later process's."""
    upcoming = [each for each in manager.run if isinstance(each, Work) or each.intent is Intent.PAUSE]
    is_about_to_begin = upcoming[:1] == [Work.BEGINS]
    if not manager.is_in_change and not is_about_to_begin:
        return set()
    steps = (each for each in manager.change.actor.steps if each.intent is Intent.PAUSE)
    keys = {key for step in steps for key in step.patch(labels)}
    # The validator only reads, and a manager that has not started is not disturbed by it.
    return keys - {_VALIDATOR} if manager.phase is Phase.AWAITS_VALIDATOR else keys
