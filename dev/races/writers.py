"""What each of NVIDIA's programs reads and writes, as steps that can be interleaved.

A step is a read, which takes a snapshot of the labels, or a write computed from that snapshot.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from itertools import pairwise

from dev.writes import LabelPatch

Snapshot = Mapping[str, str]

DRIVER_PAUSE = "paused-for-driver-upgrade"
MIG_PAUSE = "paused-for-mig-change"
VGPU_PAUSE = "paused-for-vgpu-change"
CC_PAUSE = "paused-for-cc-mode-change"
MIG_CONFIG = "nvidia.com/mig.config"
UPGRADE_STATE = "nvidia.com/gpu-driver-upgrade-state"
PERSON = "admin"


def deploy(operands: str) -> tuple[str, ...]:
    return tuple(f"nvidia.com/gpu.deploy.{operand}" for operand in operands.split())


CONTAINER = deploy(
    "driver container-toolkit device-plugin gpu-feature-discovery dcgm dcgm-exporter "
    "node-status-exporter operator-validator client mig-manager"
)
VGPU = deploy("sandbox-device-plugin sandbox-validator vgpu-manager vgpu-device-manager cc-manager client")
PASSTHROUGH = deploy("sandbox-device-plugin sandbox-validator vfio-manager kata-manager cc-manager client")
DRA = deploy("driver dra-driver dra-validator dcgm-dra dcgm-exporter-dra")
# Other people's pods, and those that the CC manager's selectors miss.
_NEVER_AWAITED = deploy("client nvsm vfio-manager vgpu-manager")


class Intent(Enum):
    READ = "reads"
    WRITE = "writes"
    PAUSE = "pauses"
    RESUME = "resumes"


class Timeout(Enum):
    """What a manager does when a pod that it waits for stays."""

    GIVES_UP = "gives up, and leaves its pause"
    STARTS_AGAIN = "exits, and is started again"
    GOES_ON = "goes on regardless"


@dataclass(frozen=True)
class Step:
    intent: Intent
    patch: Callable[[Snapshot], LabelPatch] = lambda _: {}
    awaits: tuple[str, ...] = ()
    """After this write, the actor waits for the pods of these labels to go, if they were in the write."""


READ = Step(Intent.READ)


@dataclass(frozen=True, eq=False)
class Actor:
    name: str
    account: str
    steps: tuple[Step, ...]
    pause: str | None = None
    own_label: str | None = None
    """Its pod runs only while this label is `true`."""
    resumes_after_restart: bool = True
    on_timeout: Timeout = Timeout.GIVES_UP


def admin(patch: LabelPatch) -> Actor:
    return Actor("admin", PERSON, (Step(Intent.WRITE, lambda _: patch),))


def operator(wanted: tuple[str, ...], *, blink: bool = False) -> Actor:
    """A labelling pass. With `blink`, a pass that saw no GPU comes before it."""
    known = {*CONTAINER, *VGPU, *PASSTHROUGH, *DRA}

    def label(seen: Snapshot) -> LabelPatch:
        patch: dict[str, str | None] = {key: None for key in seen if key in known and key not in wanted}
        patch |= {key: "true" for key in wanted if not seen.get(key)}
        if wanted == CONTAINER:
            if seen.get(mig_manager := deploy("mig-manager")[0]) == "":
                del patch[mig_manager]
            if not seen.get(MIG_CONFIG):
                patch[MIG_CONFIG] = "all-disabled"
        return patch

    sweep = (READ, Step(Intent.WRITE, lambda seen: {key: None for key in seen if key in known}))
    return Actor("operator", "gpu-operator", (*(sweep if blink else ()), READ, Step(Intent.WRITE, label)))


def orphan_pass() -> Actor:
    """The operator, from its cache, asks for an upgrade of a driver pod that has no owner."""

    def request(seen: Snapshot) -> LabelPatch:
        return (
            {UPGRADE_STATE: "upgrade-required"} if seen.get(UPGRADE_STATE, "") in ("", "upgrade-done") else {}
        )

    return Actor("operator's orphan pass", "gpu-operator", (READ, Step(Intent.WRITE, request)))


def upgrade_controller() -> Actor:
    path = ("upgrade-done", "upgrade-required", "cordon-required", "wait-for-jobs-required")
    following = dict(pairwise(path))

    def advance(seen: Snapshot) -> LabelPatch:
        state = following.get(seen.get(UPGRADE_STATE, ""))
        return {UPGRADE_STATE: state} if state else {}

    return Actor("operator's upgrade", "gpu-operator", (READ, Step(Intent.WRITE, advance)) * 3)


def _writes(
    intent: Intent, value: Callable[[str], str], always: tuple[str, ...], if_set: tuple[str, ...] = ()
) -> Step:
    def patch(seen: Snapshot) -> LabelPatch:
        return {key: value(seen.get(key, "")) for key in (*always, *filter(seen.get, if_set))}

    awaited = tuple(key for key in (*always, *if_set) if key not in _NEVER_AWAITED)
    return Step(intent, patch, awaited if intent is Intent.PAUSE else ())


def _appending(pause: str) -> tuple[Callable[[str], str], Callable[[str], str]]:
    """How the driver and CC managers pause and resume a value."""

    def paused(value: str) -> str:
        if value in ("", "false") or pause in value:
            return value
        return pause if value == "true" else f"{value}_{pause}"

    def resumed(value: str) -> str:
        return "true" if value == pause else value.replace(f"{pause}_", "").replace(pause, "").strip("_")

    return paused, resumed


def driver_manager(host: str = "driver", *, driver_loaded: bool = True) -> Actor:
    """The init container of the driver's, the vGPU manager's or the VFIO manager's pod."""
    always = deploy(
        "operator-validator container-toolkit device-plugin gpu-feature-discovery dcgm dcgm-exporter nvsm "
        "sandbox-validator sandbox-device-plugin vgpu-device-manager dra-validator dcgm-dra dcgm-exporter-dra"
    )
    if_set, dra_driver = deploy("mig-manager client"), deploy("dra-driver")
    paused, resumed = _appending(DRIVER_PAUSE)
    pauses = (_writes(Intent.PAUSE, paused, always, if_set), _writes(Intent.PAUSE, paused, (), dra_driver))
    resume = _writes(Intent.RESUME, resumed, always + dra_driver, if_set)
    steps = (READ, *(pauses if driver_loaded else ()), resume)
    return Actor(
        "driver manager",
        f"nvidia-{host}",
        steps,
        DRIVER_PAUSE,
        deploy(host)[0],
        on_timeout=Timeout.STARTS_AGAIN,
    )


def mig_manager(*, applied: bool = False, read_fails: bool = False) -> Actor:
    """It resumes even when its config is `applied` already, and when its read fails."""
    always, if_set = deploy("device-plugin gpu-feature-discovery dcgm dcgm-exporter nvsm"), deploy("client")
    pause = _writes(Intent.PAUSE, lambda value: value if value == "false" else MIG_PAUSE, always, if_set)
    resume = _writes(Intent.RESUME, lambda value: value if value == "false" else "true", always, if_set)
    steps = (resume,) if read_fails else (READ, resume) if applied else (READ, pause, resume)
    return Actor("MIG manager", "nvidia-mig-manager", steps, MIG_PAUSE, deploy("mig-manager")[0])


def vgpu_device_manager() -> Actor:
    keys = deploy("sandbox-device-plugin sandbox-validator")
    pause = _writes(Intent.PAUSE, lambda value: value if value in ("", "false") else VGPU_PAUSE, keys)
    resume = _writes(Intent.RESUME, lambda value: value if value in ("", "false") else "true", keys)
    actor = Actor("vGPU device manager", "nvidia-vgpu-device-manager", (READ, pause, resume), VGPU_PAUSE)
    # After a restart it finds its devices in order, and returns before the resume.
    return replace(actor, own_label=deploy("vgpu-device-manager")[0], resumes_after_restart=False)


def cc_manager() -> Actor:
    keys = deploy("vfio-manager vgpu-manager sandbox-validator sandbox-device-plugin vgpu-device-manager")
    paused, resumed = _appending(CC_PAUSE)
    steps = (READ, _writes(Intent.PAUSE, paused, keys), _writes(Intent.RESUME, resumed, keys))
    return Actor(
        "CC manager",
        "nvidia-cc-manager",
        steps,
        CC_PAUSE,
        deploy("cc-manager")[0],
        on_timeout=Timeout.GOES_ON,
    )
