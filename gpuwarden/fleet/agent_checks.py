"""What the node agents report, and the GPU nodes from which no report comes."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from gpulabels.agent import HEALTHY_CONDITION, HEALTHY_LABEL, HEARTBEAT_SECONDS, STUCK_CONDITION
from gpulabels.deploy import Pause
from gpulabels.keys import GPU_PRESENT, GPU_PRODUCT
from gpuwarden.fleet.nodes import Node
from gpuwarden.fleet.pauses import Owner
from gpuwarden.fleet.problems import Problem
from gpuwarden.fleet.source import DAEMON_SETS, NODES
from gpuwarden.fleet.survey import Survey
from kubeio.errors import ApiError
from webhook.outcomes import Severity
from webhook.rules import AuditRule

_SILENT_AFTER = timedelta(seconds=3 * HEARTBEAT_SECONDS)
_AGENT = "app.kubernetes.io/name=gpuwarden,app.kubernetes.io/component=agent"


def agent_reports(survey: Survey) -> Iterator[Problem]:
    for node in survey.nodes:
        if (health := node.conditions.get(HEALTHY_CONDITION)) and health.status != "True":
            failed = health.status == "False"
            message = f"{HEALTHY_CONDITION} is {health.status}: {health.message}"
            if failed:
                severity, command = Severity.FAULT, survey.cures.kubectl("cordon", node.name)
            else:
                severity, command = Severity.WARNING, _pods_on(node, survey, "-n", survey.cures.namespace)
            yield Problem(AuditRule.GPU_UNHEALTHY, severity, node.name, message, command)
        if (stuck := node.conditions.get(STUCK_CONDITION)) and stuck.status == "True":
            yield _stuck(node, f"{STUCK_CONDITION} is True: {stuck.message}", survey)


def _stuck(node: Node, message: str, survey: Survey) -> Problem:
    holds = survey.holds.get(node.name, [])
    # A driver upgrade may rightly wait hours for jobs, and the condition outlives a pause for a moment.
    harmless = all(hold.pause is Pause.DRIVER and hold.owner is Owner.WORKING for hold in holds)
    command = survey.cures.gpuwarden("unpause", node.name)
    severity = Severity.WARNING if harmless else Severity.FAULT
    return Problem(AuditRule.OPERANDS_STUCK, severity, node.name, message, command)


def absent_agents(survey: Survey) -> Iterator[Problem]:
    now = _now(survey)
    for node in survey.nodes:
        beats = [each.heartbeat for each in node.conditions.values() if each.heartbeat]
        if beats and now - max(beats) > _SILENT_AFTER:
            message = (
                f"the agent has not reported for over {_SILENT_AFTER.seconds // 60} minutes, so its "
                "conditions may be out of date: look at its pod"
            )
            command = _pods_on(node, survey, "-A", "-l", _AGENT)
            yield Problem(AuditRule.AGENT_SILENT, Severity.WARNING, node.name, message, command)
    without = [node for node in survey.nodes if not node.conditions and _has_gpu(node)]
    if without and not _is_installed(survey):
        survey.could_not_check("GPU health and missing agents", "no gpuwarden agent was found")
        return
    for node in without:
        message = "no agent has reported from this GPU node: look at its pod, or at the DaemonSet's selector"
        command = _pods_on(node, survey, "-A", "-l", _AGENT)
        yield Problem(AuditRule.AGENT_MISSING, Severity.WARNING, node.name, message, command)


def _now(survey: Survey) -> datetime:
    """A file is judged as of when it was saved, which the kubelets' heartbeats tell."""
    saved = [] if survey.source.is_live else [node.kubelet_heartbeat for node in survey.nodes]
    return max(filter(None, saved), default=datetime.now(UTC))


def _has_gpu(node: Node) -> bool:
    return node.labels.get(GPU_PRESENT, "true" if GPU_PRODUCT in node.labels else "") == "true"


def _is_installed(survey: Survey) -> bool:
    if any(node.conditions for node in survey.nodes):
        return True
    for resource, selector in ((DAEMON_SETS, _AGENT), (NODES, HEALTHY_LABEL)):
        with suppress(ApiError):
            if next(survey.source.items(resource, labels=selector), None):
                return True
    return False


def _pods_on(node: Node, survey: Survey, *scope: str) -> str:
    return survey.cures.kubectl("get", "pods", *scope, f"--field-selector=spec.nodeName={node.name}")
