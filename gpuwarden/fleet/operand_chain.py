"""Finds the first broken link among a node's operands.

Each operand waits for files that those before it write, so one broken driver leaves six pods waiting.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from gpulabels.keys import deploy_key
from gpulabels.managers import MANAGERS
from gpulabels.operands import WAITERS_OF, setting_of
from gpuwarden.fleet.clock import ANSWER_TIME, Clock, in_utc
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import OperandPod
from gpuwarden.objects.pod_status import Symptom, Trouble
from gpuwarden.objects.roles import Role

_RUNTIME = ("driver", "container-toolkit")
_VALIDATED = (*_RUNTIME, "operator-validator")
_VM_HOST = ("vgpu-manager", "vfio-manager", "cc-manager")
_SANDBOXED = (*_VM_HOST, "vgpu-device-manager", "sandbox-validator")

# What each operand waits for, the first link first.
NEEDS: Mapping[str, tuple[str, ...]] = {
    **dict.fromkeys((Role.NFD_WORKER, Role.NETWORK_DRIVER, Role.DRIVER_INSTALLER), ()),
    **dict.fromkeys(("driver", "node-status-exporter", "kata-manager", *_VM_HOST), ()),
    "container-toolkit": ("driver",),
    "operator-validator": _RUNTIME,
    Role.MPS_DAEMON: _VALIDATED,
    "device-plugin": (*_VALIDATED, Role.MPS_DAEMON),
    Role.PLUGIN: (Role.DRIVER_INSTALLER, *_RUNTIME, Role.MPS_DAEMON),
    **dict.fromkeys((Role.DRA_DRIVER, Role.DOMAIN_DRIVER), (Role.DRIVER_INSTALLER, "driver")),
    **dict.fromkeys(("gpu-feature-discovery", "dcgm", "mig-manager"), _VALIDATED),
    "dcgm-exporter": (*_VALIDATED, "dcgm"),
    "sandbox-validator": _VM_HOST,
    "vgpu-device-manager": ("vgpu-manager", "sandbox-validator"),
    **dict.fromkeys(("sandbox-device-plugin", "kata-sandbox-device-plugin"), _SANDBOXED),
    "dra-driver": ("driver",),
    **dict.fromkeys(("dra-validator", "dcgm-dra", "dcgm-exporter-dra"), ("driver", "dra-driver")),
}
# A validator that has come this far has written the file that the others need, and may wait for one of them.
_LATE_STEPS: Mapping[str, tuple[str, ...]] = {
    "cuda-validation": (),
    "plugin-validation": ("device-plugin",),
    "nvidia-operator-validator": (),
    "vgpu-devices-validation": ("vgpu-device-manager",),
}
_TESTS_OF_A_CONTAINER = ("toolkit-validation", "cuda-validation")
_VALIDATORS = tuple(WAITERS_OF)
PLUGINS = ("device-plugin", "dra-driver", "sandbox-device-plugin", "kata-sandbox-device-plugin")
ALL_PLUGINS = (*PLUGINS, Role.PLUGIN, Role.DRA_DRIVER)
NEEDED_FOR_GPUS = frozenset(name for plugin in ALL_PLUGINS for name in (plugin, *NEEDS[plugin]))
# Their pods stay while they change a node, and the others' do not work then.
_MANAGERS = frozenset(host for manager in MANAGERS.values() for host in manager.hosts)
# No GPU on offer depends on these.
_MONITORS = frozenset(
    (
        "dcgm",
        "dcgm-exporter",
        "node-status-exporter",
        "dcgm-dra",
        "dcgm-exporter-dra",
        Role.NFD_WORKER,
        Role.NETWORK_DRIVER,
        Role.DOMAIN_DRIVER,
    )
)
# Beside the plugins of HAMi and GKE.
_METRICS_SIDECARS = ("vgpu-monitor", "nvidia-metrics-collector")
# No earlier link can cause these.
_OWN_SYMPTOMS = (Symptom.CANNOT_PULL, Symptom.UNSCHEDULABLE)
# The kubelet's back-off makes this many take as long as the grace.
_RESTARTS_PAST_GRACE = 8


@dataclass(frozen=True)
class Link:
    operand: str
    pod: OperandPod | None
    """None if it has none."""
    waiting: list[str] = field(default_factory=list)
    """The operands that wait for it."""
    lacks_host_driver: bool = False
    """It waits for a driver, and the operator runs none on this node."""
    also_missing: list[str] = field(default_factory=list)
    """The later operands that have no pod either."""

    @property
    def trouble(self) -> Trouble | None:
        return self.pod.trouble if self.pod else None

    @property
    def symptom(self) -> Symptom | None:
        return self.trouble.symptom if self.trouble else None

    @property
    def is_late_step(self) -> bool:
        return (
            self.operand in _VALIDATORS and self.trouble is not None and self.trouble.container in _LATE_STEPS
        )

    @property
    def is_cuda_test(self) -> bool:
        return self.is_late_step and self.trouble is not None and self.trouble.container == "cuda-validation"

    @property
    def has_own_cause(self) -> bool:
        """Neither an earlier link nor a label can be to blame."""
        return self.symptom in _OWN_SYMPTOMS

    @property
    def is_manager(self) -> bool:
        return self.operand in _MANAGERS

    @property
    def stops_gpus(self) -> bool:
        names = (self.operand, *self.waiting, *self.also_missing)
        return not NEEDED_FOR_GPUS.isdisjoint(names) and not self.is_late_step

    @property
    def stops_new_jobs(self) -> bool:
        """Even while its GPUs are still on offer. Of a validator, only a failed test matters then."""
        if self.trouble and self.trouble.container in _METRICS_SIDECARS:
            return False
        has_failed_test = (
            self.operand == "operator-validator"
            and self.trouble is not None
            and (self.symptom is Symptom.CRASH_LOOP or self.trouble.runs_since is not None)
            and self.trouble.container in _TESTS_OF_A_CONTAINER
        )
        is_needed = self.operand in (*_RUNTIME, *ALL_PLUGINS) and self.pod is not None
        return is_needed or has_failed_test or self.operand == Role.MPS_DAEMON

    @property
    def stops_upgrade(self) -> bool:
        """An upgrade ends when the new driver and the validator are ready."""
        return self.stops_gpus or self.operand in ("operator-validator", "dra-validator")

    @property
    def brief(self) -> str:
        """The same for every node that has this fault."""
        if self.lacks_host_driver:
            return f"{self.operand} finds no driver on the host, and the operator installs none"
        if self.is_cuda_test and self.symptom is Symptom.CRASH_LOOP:
            return "CUDA does not work on it"
        return f"{self.operand} {self.symptom or 'has no pod'}"

    def __str__(self) -> str:
        if self.trouble:
            since = self.trouble.runs_since
            what = f"{self.operand}: {self.trouble}" + (f" since {in_utc(since)}" if since else "")
        elif self.also_missing:
            what = f"{', '.join((self.operand, *self.also_missing))} are on, and have no pod"
        elif self.operand == Role.MPS_DAEMON:
            what = "the device plugin's config asks for MPS, and no MPS control daemon has a pod"
        else:
            what = f"{self.operand} is on, and has no pod"
        if self.lacks_host_driver:
            what += ", as it needs a driver on the host: the operator installs none on this node"
        verb = "waits" if len(self.waiting) == 1 else "wait"
        return f"{what}; {', '.join(self.waiting)} {verb} for it" if self.waiting else what


@dataclass(frozen=True)
class Chain:
    broken: Sequence[Link] = ()
    is_settling: bool = False
    """A pod has only just started or stopped."""
    may_offer_soon: bool = False
    """That pod is one that the node's resources depend on, so they may still follow."""


def trace(
    node: Node, pods: Sequence[OperandPod], expected: Collection[str], is_changing: bool, clock: Clock
) -> Chain:
    """`expected` are the operands that must have a pod here."""
    fresh = {
        pod.part
        for pod in pods
        if _is_on_the_move(pod, clock) and pod.part and (pod.operand or pod.part in NEEDS)
    }
    unwell = {*expected, *(pod.part for pod in pods if pod.trouble)}
    links = (_stalled(name, node, pods, expected) for name in NEEDS if name in unwell)
    stalled = {link.operand: link for link in links if link}
    first_links = []
    for link in stalled.values():
        if first := _first_link(link, stalled):
            (first.waiting if link.pod else first.also_missing).append(link.operand)
        else:
            first_links.append(link)
    broken = [link for link in first_links if _is_due(link, node, is_changing, fresh, clock)]
    return Chain(broken, bool(fresh), not fresh <= _MONITORS)


def _is_on_the_move(pod: OperandPod, clock: Clock) -> bool:
    return clock.is_recent(pod.created, pod.trouble.since if pod.trouble else pod.ready_since)


def _stalled(operand: str, node: Node, pods: Sequence[OperandPod], expected: Collection[str]) -> Link | None:
    own = [pod for pod in pods if pod.part == operand]
    if not own:
        return Link(operand, None) if operand in expected else None
    # A cloud's plugin waits for ever for the cloud's driver, where the operator's plugin serves the node.
    if operand == Role.PLUGIN and any(pod.part in ALL_PLUGINS and pod.is_ready for pod in pods):
        return None
    alive = [pod for pod in own if not (pod.has_ended or pod.is_terminating)] or own
    is_wanted = node.labels.get(deploy_key(own[0].operand or operand), "true") == "true"
    pod = next((each for each in alive if each.trouble and is_wanted), None)
    if pod is None or pod.trouble is None:
        return None
    has_driver = "driver" in expected or any(each.operand == "driver" for each in pods)
    looks_for_driver = pod.trouble.container == "driver-validation" and pod.trouble.has_log
    return Link(operand, pod, lacks_host_driver=looks_for_driver and not has_driver)


def _first_link(link: Link, stalled: Mapping[str, Link]) -> Link | None:
    """The earliest link that this one waits for."""
    if link.trouble is None:
        # What refuses one DaemonSet's pod mostly refuses them all.
        first = next(each for each in stalled.values() if each.pod is None)
        return None if first is link else first
    needs = (*NEEDS[link.operand], *(_LATE_STEPS[link.trouble.container] if link.is_late_step else ()))
    if (link.operand, link.symptom) == ("driver", Symptom.WAITING):
        needs = (Role.NETWORK_DRIVER,)
    earlier = (stalled[name] for name in needs if name in stalled and not stalled[name].is_late_step)
    if link.has_own_cause:
        # A registry that is down, or a node that is full, is still one fault.
        earlier = (each for each in earlier if each.symptom is link.symptom)
    before = next(earlier, None)
    return before and (_first_link(before, stalled) or before)


def _is_due(link: Link, node: Node, is_changing: bool, fresh: set[str], clock: Clock) -> bool:
    holds_up_manager = any(name in _MANAGERS for name in (*link.waiting, *link.also_missing))
    if is_changing and not link.is_manager and not holds_up_manager:
        return False
    if link.pod is None or (trouble := link.trouble) is None:
        is_awaited = clock.is_recent(node.asked_at, node.switched_at, within=ANSWER_TIME)
        return fresh <= _MONITORS and not clock.is_recent(node.started) and not is_awaited
    if trouble.symptom is Symptom.WAITING and (
        (is_changing and not holds_up_manager) or _waits_for_what_is_off(link.operand, node)
    ):
        return False
    if trouble.restarts >= _RESTARTS_PAST_GRACE and clock.is_recent(link.pod.created):
        return trouble.symptom is Symptom.CRASH_LOOP
    # What it needs has only just come up, and it may not have looked again yet.
    if not link.has_own_cause and any(name in fresh for name in NEEDS[link.operand]):
        return False
    return not clock.is_recent(trouble.since, node.started)


def _waits_for_what_is_off(operand: str, node: Node) -> bool:
    """`validator-needed` reports a validator that is off, and the pause's own check a pause."""
    return any(
        "paused" in node.labels.get(deploy_key(name), "")
        or (operand in WAITERS_OF.get(name, ()) and setting_of(node.labels, name) == "false")
        for name in NEEDS[operand]
    )
