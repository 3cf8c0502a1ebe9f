"""Does the controller run, and can its taints be used without stranding an operand or a new node?"""

from collections.abc import Iterator, Sequence

from gpuconfig.settings.config import Config
from gpulabels.controller import HARD, QUARANTINE_TAINT, SOFT, STARTUP_TAINT
from gpuwarden.doctor.results import CheckResult, Status
from gpuwarden.fleet.tolerations import intolerant, not_tolerated_by, values_to_add
from gpuwarden.objects.kinds import NODES
from gpuwarden.objects.taints import Taint
from gpuwarden.sources.find_controller import Installed, installed_controllers
from gpuwarden.sources.find_installation import Installation
from gpuwarden.sources.reader import FleetReader
from kubeio.errors import ApiError
from kubeio.objects import dig, listed

CONTROLLER, TOLERATIONS = "controller", "tolerations"


def check_controller(installation: Installation) -> Iterator[CheckResult]:
    """Nothing where there is no controller, and nothing needs one."""
    reader = FleetReader(installation.source, Config())
    try:
        installed = list(installed_controllers(installation))
    except ApiError as error:
        yield CheckResult(CONTROLLER, Status.SKIPPED, f"its Deployment could not be read: {error}")
        return
    if not installed and installation.is_hidden:
        yield CheckResult(
            CONTROLLER, Status.SKIPPED, "you may not search for gpuwarden; pass its --namespace"
        )
        return
    holder = _with_startup_taint(reader)
    if holder and not any(each.opens for each in installed):
        cure = "set controller.startup.mode to enforce and trial to false, or take the taint away"
        message = f"{holder} has the start-up taint, and no controller will remove that: {cure}"
        yield CheckResult(CONTROLLER, Status.FAILED, message)
    else:
        yield from map(_state_of, installed)
    yield from _tolerations(reader, installed, holder)


def _state_of(controller: Installed) -> CheckResult:
    modes = ", ".join(f"{feature} {mode}" for feature, mode in controller.modes.items())
    if controller.is_available:
        return CheckResult(CONTROLLER, Status.OK, f"{controller} runs, with {modes}")
    status = Status.FAILED if controller.enforces else Status.WARNING
    return CheckResult(CONTROLLER, status, f"{controller} has no available replica; it has {modes}")


def _with_startup_taint(reader: FleetReader) -> str:
    """A template or a node. A cloud's own templates cannot be seen from here, but their nodes can."""
    for template in reader.templates():
        if any(taint.key == STARTUP_TAINT for taint in template.taints):
            return f"the {template.resource.kind} {template}"
    with reader.lists.if_allowed("the nodes"):
        for node in reader.source.items(NODES):
            if any(dig(taint, "key") == STARTUP_TAINT for taint in listed(node, "spec", "taints")):
                return f"the node {node['metadata']['name']}"
    return ""


def _tolerations(reader: FleetReader, installed: Sequence[Installed], holder: str) -> Iterator[CheckResult]:
    harms = {}
    for each in (each for each in installed if each.closes and each.method != "cordon"):
        means = f"only with {SOFT}" if each.method == "taint" else "with a cordon, which only a person lifts"
        harms[QUARANTINE_TAINT] = Status.WARNING, f"so a failed node is closed {means}"
    if holder or any(each.opens for each in installed):
        harms[STARTUP_TAINT] = (
            (Status.FAILED, f"which {holder} has")
            if holder
            else (Status.WARNING, "so no pool may have it yet")
        )
    if (daemon_sets := reader.daemon_sets() if harms else []) is None:
        why = reader.operator.problem or "the operator's DaemonSets could not be read"
        yield CheckResult(TOLERATIONS, Status.SKIPPED, why)
        return
    for key, (status, harm) in harms.items():
        if names := intolerant(daemon_sets, Taint(key, "", HARD)):
            message = f"{not_tolerated_by(names)} tolerate {key}, {harm}: {values_to_add(key)}"
            yield CheckResult(TOLERATIONS, status, message)
        else:
            yield CheckResult(TOLERATIONS, Status.OK, f"every DaemonSet of the operator tolerates {key}")
