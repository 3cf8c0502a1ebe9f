"""One change by each manager, in full: its labels, its state, and the time in which it works on the GPUs."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from dev.races import writers
from dev.races.writers import READ, Actor, Intent, Step

MIG_STATE, VGPU_STATE = "nvidia.com/mig.config.state", "nvidia.com/vgpu.config.state"
CC_MODE, CC_STATE = "nvidia.com/cc.mode", "nvidia.com/cc.mode.state"


class Work(Enum):
    BEGINS = "begins to change the GPUs"
    ENDS = "has changed them"
    EXITS = "its init container exits 0"
    LOADS = "the driver becomes ready"


Run = tuple[Step | Work, ...]


@dataclass(frozen=True)
class Change:
    name: str
    actor: Actor
    first_run: Run
    rerun: Run
    """What a new process does."""
    rerun_when_done: Run
    """Likewise, if it finds that the GPUs are as they should be."""

    @property
    def operand(self) -> str:
        return str(self.actor.own_label).rpartition(".")[2]


@dataclass(frozen=True)
class Site:
    """A kind of node, and the changes that can come to it."""

    name: str
    labels: Mapping[str, str]
    driver: str
    changes: tuple[Change, ...]


def _sets(key: str, value: str) -> Step:
    return Step(Intent.WRITE, lambda _: {key: value})


def _driver(host: str) -> tuple[Change, ...]:
    actor = writers.driver_manager(host)
    *pause, resume = actor.steps
    whole: Run = (*pause, Work.BEGINS, Work.ENDS, resume, Work.EXITS, Work.LOADS)
    lossy = tuple(each for each in whole if each is not resume)
    return Change("driver", actor, whole, whole, whole), Change(
        "driver, resume lost", actor, lossy, whole, whole
    )


def _mig() -> tuple[Change, ...]:
    actor = writers.mig_manager()
    _, pause, resume = actor.steps
    pending, success, failed = (_sets(MIG_STATE, each) for each in ("pending", "success", "failed"))
    work: Run = (READ, pending, pause, Work.BEGINS, Work.ENDS)
    whole, done = (*work, resume, success), (READ, resume, success)
    rebooting: Run = (READ, pending, pause, Work.BEGINS, _sets(MIG_STATE, "rebooting"))
    return (
        Change("MIG", actor, whole, whole, done),
        Change("MIG, fails without resuming", actor, (*work, failed), whole, done),
        Change("MIG, asks for a reboot", actor, rebooting, whole, done),
    )


def _vgpu() -> tuple[Change, ...]:
    actor = writers.vgpu_device_manager()
    _, pause, resume = actor.steps
    pending, success, failed = (_sets(VGPU_STATE, each) for each in ("pending", "success", "failed"))
    work: Run = (READ, pending, pause, Work.BEGINS, Work.ENDS)
    whole = (*work, resume, success)
    return (
        Change("vGPU", actor, whole, whole, (success,)),
        Change("vGPU, resume lost", actor, (*work, success), whole, (success,)),
        Change("vGPU, times out", actor, (READ, pending, pause, failed), whole, (success,)),
    )


def _cc() -> tuple[Change, ...]:
    actor = writers.cc_manager()
    _, pause, resume = actor.steps
    on, off, failed = (_sets(CC_STATE, each) for each in ("on", "off", "failed"))
    # A person's writes to `cc.mode` stand among the manager's, at the moments that mislead most.
    wants_on, wants_off = _sets(CC_MODE, "on"), _sets(CC_MODE, "off")
    reset: Run = (READ, pause, Work.BEGINS, Work.ENDS)
    whole, back = (wants_on, *reset, on, resume), (wants_off, *reset, off, resume)
    put_back: Run = (wants_on, READ, pause, Work.BEGINS, wants_off, Work.ENDS, on, *back)
    return (
        Change("CC", actor, whole, whole, (wants_on, on)),
        Change("CC, the hardware had drifted", actor, back, back, (off,)),
        Change("CC, the mode is put back", actor, put_back, back, (wants_off, off)),
        Change(
            "CC, fails and is tried again", actor, (wants_on, *reset, failed, *whole), whole, (wants_on, on)
        ),
    )


def _site(
    name: str, operands: tuple[str, ...], driver: str, states: Mapping[str, str], *more: Change
) -> Site:
    return Site(name, {**dict.fromkeys(operands, "true"), **states}, driver, (*_driver(driver), *more))


_CC_OFF = {CC_MODE: "off", CC_STATE: "off"}
SITES = (
    _site("container", writers.CONTAINER, "driver", {MIG_STATE: "success"}, *_mig()),
    _site("vgpu", writers.VGPU, "vgpu-manager", {VGPU_STATE: "success", **_CC_OFF}, *_vgpu(), *_cc()),
    _site("passthrough", writers.PASSTHROUGH, "vfio-manager", _CC_OFF, *_cc()),
)
