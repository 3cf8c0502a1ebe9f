"""What the node agents report, and the GPU nodes from which no report comes."""

from collections.abc import Iterator
from datetime import timedelta

from gpuconfig.rules import AuditRule
from gpulabels.agent import HEALTHY_CONDITION, HEARTBEAT_SECONDS, STUCK_CONDITION
from gpulabels.keys import GPU_PRESENT, GPU_PRODUCT
from gpulabels.managers import Pause
from gpuwarden.audit.finding import Problem, problem, warning
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.node_state import NodeState, service_of
from gpuwarden.fleet.pauses import Owner
from gpuwarden.objects.node import Condition, Node
from gpuwarden.objects.pod import AGENT_SELECTOR

_SILENT_AFTER = timedelta(seconds=3 * HEARTBEAT_SECONDS)
# The agent keeps away from the GPUs on purpose.
_NOT_PROBED = ("Passthrough", "Maintenance")


def agent_reports(survey: Fleet) -> Iterator[Problem]:
    for node in survey.nodes:
        if health := node.conditions.get(HEALTHY_CONDITION):
            yield from _health(node, health, survey)
        if (stuck := node.conditions.get(STUCK_CONDITION)) and stuck.status == "True":
            yield _stuck(node, f"{STUCK_CONDITION} is True: {stuck.message}", survey)


def _health(node: Node, health: Condition, fleet: Fleet) -> Iterator[Problem]:
    message = f"{HEALTHY_CONDITION} is {health.status}: {health.message}"
    if health.status == "False":
        yield problem(AuditRule.GPU_UNHEALTHY, node.name, message, fleet.cures.kubectl("cordon", node.name))
    elif health.status != "True" and health.reason not in _NOT_PROBED:
        if health.reason == "DriverNotReady" and _is_starting(node, fleet):
            return
        command = _pods_on(node, fleet, "-n", fleet.cures.namespace)
        yield warning(AuditRule.GPU_UNHEALTHY, node.name, message, command)
    elif health.status == "True" and health.reason not in ("Healthy", ""):
        message = f"the agent warns of {health.reason}: {health.message}"
        yield problem(
            AuditRule.GPU_WARNING, node.name, message, fleet.cures.kubectl("describe", "node", node.name)
        )


def _stuck(node: Node, message: str, fleet: Fleet) -> Problem:
    holds = fleet.holds.get(node.name, [])
    # A driver upgrade may rightly wait hours for jobs, and the condition outlives a pause for a moment.
    harmless = all(hold.pause is Pause.DRIVER and hold.owner is Owner.WORKING for hold in holds)
    command = fleet.cures.gpuwarden("unpause", node.name)
    return (warning if harmless else problem)(AuditRule.OPERANDS_STUCK, node.name, message, command)


def is_silent(node: Node, fleet: Fleet) -> bool:
    """Its agent has reported once, and not for three heartbeats."""
    beats = [each.heartbeat for each in node.conditions.values() if each.heartbeat]
    return bool(beats) and fleet.clock.now - max(beats) > _SILENT_AFTER


def absent_agents(survey: Fleet) -> Iterator[Problem]:
    for node in survey.nodes:
        if is_silent(node, survey):
            message = (
                f"the agent has not reported for over {_SILENT_AFTER.seconds // 60} minutes, so its "
                "conditions may be out of date: look at its pod"
            )
            yield problem(
                AuditRule.AGENT_SILENT, node.name, message, _pods_on(node, survey, "-A", "-l", AGENT_SELECTOR)
            )
    without = [node for node in survey.nodes if not node.conditions and _has_gpu(node)]
    if without and not survey.has_agents:
        survey.could_not_check("GPU health and missing agents", "no gpuwarden agent was found")
        return
    for node in (each for each in without if not _is_starting(each, survey)):
        message = "no agent has reported from this GPU node: look at its pod, or at the DaemonSet's selector"
        yield problem(
            AuditRule.AGENT_MISSING, node.name, message, _pods_on(node, survey, "-A", "-l", AGENT_SELECTOR)
        )


def _is_starting(node: Node, fleet: Fleet) -> bool:
    return service_of(node, fleet).state is NodeState.STARTING


def _has_gpu(node: Node) -> bool:
    return node.labels.get(GPU_PRESENT, "true" if GPU_PRODUCT in node.labels else "") == "true"


def _pods_on(node: Node, fleet: Fleet, *scope: str) -> str:
    return fleet.cures.kubectl("get", "pods", *scope, f"--field-selector=spec.nodeName={node.name}")
