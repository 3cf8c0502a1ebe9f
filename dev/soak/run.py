"""One soak with gpuwarden, and one without."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from dev.chart import WITH_REPAIR_POLICY
from dev.control_plane import MUTATING_POLICY_FLAGS, ControlPlane
from dev.controller import LocalController, enforcing
from dev.deployment import Deployment
from dev.processes import wait_until
from dev.soak import aftermath
from dev.soak.aftermath import Duty, NodeState, settled_fleet
from dev.soak.audit_log import AuditLog, audit_flags, read_audit_log
from dev.soak.cure import Cure, audit_and_unpause
from dev.soak.faults import ALL_DOWN, Faults, leader_of
from dev.soak.gpus import Gpus
from dev.soak.strandings import Stranding, Strandings
from dev.soak.traffic import Race, Traffic, Write
from dev.usage import pss_mib
from kubeio.objects import Json

_PHASES = 9
_CHANGING = "replicas stopping or starting"
# No node controller is here to remove the taint that this plugin gives each new node.
_NO_NOT_READY_TAINT = "--disable-admission-plugins=TaintNodesByCondition"


@dataclass(frozen=True)
class Soak:
    has_repair_policy: bool
    races: list[Race]
    kubelet_statuses: list[int]
    joined: list[str]
    strandings: list[Stranding]
    health_reports: Mapping[str, list[str]]
    peoples_marks: set[tuple[str, str]]
    fleet: Mapping[str, NodeState]
    """After the controller's work, and before any person's."""
    cure: Cure
    log: AuditLog
    memory_mib: list[float]


def soak_with_gpuwarden(
    seconds: float, node_count: int, announce: Callable[[str], object], *, repair_policy: bool
) -> Soak:
    each = seconds / _PHASES
    controller_waits = math.ceil(each / 4)
    values = _values(controller_waits) | (WITH_REPAIR_POLICY if repair_policy else {})
    gates = MUTATING_POLICY_FLAGS if repair_policy else ()
    with (
        tempfile.TemporaryDirectory() as folder,
        ControlPlane(*audit_flags(Path(folder)), *gates, _NO_NOT_READY_TAINT) as plane,
    ):
        strandings = Strandings(plane)
        traffic = Traffic(plane, node_count, strandings)
        gpus = Gpus(traffic, controller_waits)
        with Deployment(plane, replicas=2, values=values) as deployment, _controllers(plane, values) as both:
            with traffic.running(gpus.run):
                memory = _play_phases(traffic, Faults(traffic, deployment, both, each), each, announce)
            announce("the controller catches up")
            fleet = settled_fleet(plane, list(_duties(traffic, gpus, strandings)))
            announce("audit and unpause")
            cure = audit_and_unpause(plane, traffic.races)
        return Soak(
            repair_policy,
            traffic.races,
            traffic.kubelet_statuses,
            traffic.joined,
            list(strandings.by_node.values()),
            gpus.reports,
            gpus.marks,
            fleet,
            cure,
            read_audit_log(Path(folder)),
            memory,
        )


def soak_without_gpuwarden(seconds: float, node_count: int) -> list[Race]:
    with ControlPlane() as plane:
        traffic = Traffic(plane, node_count)
        with traffic.running():
            time.sleep(seconds)
            wait_until(lambda: len(traffic.races) >= 200, "200 races", timeout=180)
    return traffic.races


def _values(controller_waits: int) -> Json:
    """A rotation of the CA, and a node's way from failed to reopened, must each fit into a phase."""
    after = {"afterSeconds": controller_waits}
    quarantine = {**after, "releaseAfterSeconds": controller_waits, "maxNodes": "100%"}
    return {"certificates": {"builtIn": {"certLifetime": "12s"}}} | enforcing(
        quarantine=quarantine, pauses=after
    )


@contextmanager
def _controllers(plane: ControlPlane, values: Json) -> Iterator[list[LocalController]]:
    both = [LocalController(plane, values) for _ in range(2)]
    with ExitStack() as cleanup:
        for controller in both:
            controller.start()
            cleanup.callback(controller.stop)
        leader_of(both)
        yield both


def _play_phases(
    traffic: Traffic, faults: Faults, seconds_each: float, announce: Callable[[str], object]
) -> list[float]:
    """Returns a replica's memory after each phase that it lives through."""

    def phase(name: str, fault: Callable[[], object] = lambda: None) -> None:
        announce(name)
        traffic.phase, ends = name, time.monotonic() + seconds_each
        fault()
        time.sleep(max(0, ends - time.monotonic()))

    memory = []
    for name, fault in {"steady": lambda: None, **faults.while_one_replica_lives()}.items():
        phase(name, fault)
        memory.append(pss_mib(faults.lasting_replica.process.pid))
    traffic.phase = _CHANGING
    with faults.every_replica_down():
        phase(ALL_DOWN, lambda: _until_policies_are_tried(traffic))
        traffic.phase = _CHANGING
    phase("recovered")
    return memory


def _until_policies_are_tried(traffic: Traffic) -> None:
    """So that even a short run puts the stale-write policy and the repair policy to the test."""

    def until(is_it: Callable[[Write], bool], what: str) -> None:
        def has_come() -> bool:
            writes = (write for race in traffic.races[-400:] for write in race.writes)
            return any(write.phase == ALL_DOWN and is_it(write) for write in writes)

        wait_until(has_come, what, timeout=180, interval=0.2)

    until(
        lambda write: write.status == 422 and write.actor.account == "gpu-operator", "a stale write's refusal"
    )
    until(lambda write: bool(write.actor.pause) and write.is_harmful_as_sent, "a manager's harmful write")


def _duties(traffic: Traffic, gpus: Gpus, strandings: Strandings) -> Iterator[tuple[str, Duty]]:
    for node, reports in gpus.reports.items():
        yield node, aftermath.is_closed if reports[-1:] == ["False"] else aftermath.is_reopened
    yield from ((node, aftermath.is_opened) for node in traffic.joined)
    yield from (
        (each.node, aftermath.is_unpaused) for each in strandings.by_node.values() if each.is_provable
    )
