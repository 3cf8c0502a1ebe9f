"""What the node agents and other monitors report, and the GPU nodes from which no report comes."""

from collections.abc import Iterator
from dataclasses import replace

from gpuconfig.rules import AuditRule
from gpulabels.agent import (
    CONFIDENTIAL,
    DRIVER_NOT_READY,
    FAILURE_LABEL,
    GPU_WITHDRAWN,
    HEALTHY_CONDITION,
    MAINTENANCE,
    PASSTHROUGH,
    STARTING,
    STUCK_CONDITION,
)
from gpulabels.managers import Pause
from gpuwarden.audit.facts import condition_facts
from gpuwarden.audit.finding import AuditFinding, Findings, finding, warning
from gpuwarden.fleet.causes import of_link
from gpuwarden.fleet.evidence import Lead
from gpuwarden.fleet.fleet import NodeView, NotChecked
from gpuwarden.fleet.leads import alarms_on
from gpuwarden.fleet.node_state import NodeState, is_vouched_for, peer_alarm
from gpuwarden.fleet.pauses import Owner
from gpuwarden.fleet.quarantine import is_closed
from gpuwarden.objects.agent_record import faults_on
from gpuwarden.objects.node import SILENT_AFTER, Condition
from gpuwarden.objects.pod import AGENT_SELECTOR
from kubeio.logs import shorten
from kubeio.objects import Json

# The agent keeps away from the GPUs on purpose.
_NOT_PROBED = (PASSTHROUGH, MAINTENANCE)
# What the agent says of a node whose driver has yet to come up.
_BEFORE_THE_DRIVER = (STARTING, DRIVER_NOT_READY, CONFIDENTIAL)


def agent_reports(view: NodeView) -> Findings:
    if health := view.node.conditions.get(HEALTHY_CONDITION):
        yield from (replace(each, facts=_health_facts(view, health)) for each in _health(view, health))
    if (stuck := view.node.conditions.get(STUCK_CONDITION)) and stuck.status == "True":
        found = _stuck(view, f"{STUCK_CONDITION} is True: {stuck.message}")
        yield replace(found, facts=condition_facts(STUCK_CONDITION, stuck))


def _health_facts(view: NodeView, health: Condition) -> Json:
    faults = [
        {
            "reason": each.reason,
            "xid": each.xid,
            "gpu": each.gpu,
            "uuid": each.uuid or None,
            "remedy": each.remedy,
        }
        for each in faults_on(view.node)
    ]
    failure = view.node.all_labels.get(FAILURE_LABEL)
    return condition_facts(HEALTHY_CONDITION, health) | {"failureId": failure, "faults": faults}


def _health(view: NodeView, health: Condition) -> Iterator[AuditFinding]:
    message = f"{HEALTHY_CONDITION} is {health.status}: {health.message}"
    if health.status == "False":
        found = finding(AuditRule.GPU_UNHEALTHY, view.name, message, _cure_of_failure(view))
        yield replace(found, diagnosis=view.cluster.evidence.diagnose(Lead(tuple(alarms_on(view)))))
    elif health.status != "True" and health.reason not in _NOT_PROBED:
        if _awaits_driver(view, health):
            return
        command = view.cures.pods_on(view.name, "-n", view.cures.namespace)
        # The finding of a broken link quotes this condition.
        deeper = of_link(view.broken_link, view).rule if view.broken_link else ""
        yield replace(warning(AuditRule.GPU_UNHEALTHY, view.name, message, command), explained_by=deeper)
    elif health.status == "True" and health.reason not in ("Healthy", ""):
        message = f"the agent warns of {health.reason}: {health.message}"
        found = finding(
            AuditRule.GPU_WARNING, view.name, message, view.cures.kubectl("describe", "node", view.name)
        )
        if health.reason == GPU_WITHDRAWN:
            restart = view.cures.restart_plugin(view.name, view.plugin_pods)
            found = replace(found, command=restart, explained_by=AuditRule.GPUS_NOT_OFFERED)
        yield found


def _awaits_driver(view: NodeView, health: Condition) -> bool:
    """An upgrade takes the driver away on purpose, and the agent sees the new one only at its next probe."""
    if view.node.is_upgrading or Pause.DRIVER in view.managers_at_work:
        return True
    is_expected = view.service.state in (NodeState.STARTING, NodeState.PAUSED, NodeState.OPTED_OUT)
    is_settling = view.chain.may_offer_soon or view.is_just_relabelled
    return health.reason in _BEFORE_THE_DRIVER and (is_expected or is_settling)


def other_monitors(view: NodeView) -> Findings:
    if not (alarm := peer_alarm(view)) or view.node.has_failed or view.node.is_upgrading:
        return
    is_cordoned = view.node.is_cordoned
    message = f"another monitor reports a GPU's fault in the condition {shorten(alarm.type)}"
    make = warning if is_vouched_for(view) and not is_cordoned else finding
    command = view.cures.kubectl("describe", "node", view.name)
    found = make(
        AuditRule.MONITOR_ALARM,
        view.name,
        message + ", and it is cordoned" * is_cordoned,
        command,
        facts={"condition": alarm.type},
    )
    yield replace(found, diagnosis=view.cluster.evidence.diagnose(Lead(tuple(alarms_on(view)))))


def _cure_of_failure(view: NodeView) -> str:
    """A cordon on top of a closure only holds up driver upgrades."""
    if not (is_closed(view.node) or view.node.is_cordoned):
        return view.cures.kubectl("cordon", view.name)
    remedies = ", ".join(sorted({fault.remedy for fault in faults_on(view.node)}))
    return f"# once it is mended{remedies and f' ({remedies})'}: {view.cures.release(view.name)}"


def _stuck(view: NodeView, message: str) -> AuditFinding:
    holds = view.holds
    # A driver upgrade may rightly wait hours for jobs, and the condition outlives a pause for a moment.
    harmless = all(hold.pause is Pause.DRIVER and hold.owner is Owner.WORKING for hold in holds)
    command = view.cures.gpuwarden("unpause", view.name)
    return (warning if harmless else finding)(AuditRule.OPERANDS_STUCK, view.name, message, command)


def absent_agent(view: NodeView) -> Findings:
    if view.has_silent_agent:
        rule = AuditRule.AGENT_SILENT
        message = (
            f"the agent has not reported for over {SILENT_AFTER.seconds // 60} minutes, so its "
            "conditions may be out of date: look at its pod"
        )
    elif view.node.conditions or not view.node.is_labelled_with_gpu:
        return
    elif not view.cluster.has_agents:
        yield NotChecked("GPU health and missing agents", "no gpuwarden agent was found")
        return
    elif view.service.state is NodeState.STARTING:
        return
    else:
        rule = AuditRule.AGENT_MISSING
        message = "no agent has reported from this GPU node: look at its pod, or at the DaemonSet's selector"
    yield finding(rule, view.name, message, view.cures.pods_on(view.name, "-A", "-l", AGENT_SELECTOR))


def cards_to_replace(view: NodeView) -> Findings:
    """By their history, in whichever node they are now. Repeats only warn, since the card may work today."""
    for uuid in view.node.gpu_uuids if view.cluster.replacements else ():
        if why := view.cluster.replacements.get(uuid):
            message = f"replace the card {uuid}{why.serial and f' (serial {why.serial})'}: {why}"
            command = view.cures.ticket(uuid)
            facts = {
                "uuid": uuid,
                "serial": why.serial or None,
                "lastingFlag": why.lasting_flag or None,
                "mostIn28Days": why.repeats,
            }
            yield (finding if why.lasting_flag else warning)(
                AuditRule.GPU_TO_REPLACE, view.name, message, command, facts=facts
            )
