"""Repairs that have been given up, or that nobody attends to."""

from gpuconfig.rules import AuditRule
from gpulabels.controller import HANDS_OFF_ANNOTATION
from gpulabels.repair import REPAIR_ANNOTATION, REPAIR_CONDITION, RepairStage
from gpuwarden.audit.finding import Findings, finding, warning
from gpuwarden.fleet.fleet import NodeView
from gpuwarden.repair.record import repair_on, why_repair_is_unreadable
from gpuwarden.repair.requests import is_requested


def repairs(view: NodeView) -> Findings:
    node, cures, record = view.node, view.cures, repair_on(view.node)
    if problem := why_repair_is_unreadable(node):
        command = cures.kubectl("annotate", "node", view.name, f"{REPAIR_ANNOTATION}-")
        yield warning(AuditRule.REPAIR_UNATTENDED, view.name, f"it is not repaired, as {problem}", command)
    why = _why_unattended(view)
    facts = {"stage": record and record.stage, "requestStands": is_requested(node)}
    if is_requested(node) and (why or record is None):
        message = (
            f"{REPAIR_CONDITION} asks for its reboot, and nothing would withdraw that if a pod arrived, as "
            f"{why or 'no repair is on record'}"
        )
        yield finding(AuditRule.REPAIR_UNATTENDED, view.name, message, cures.withdraw(view.name), facts=facts)
    elif record and record.stage is RepairStage.GIVEN_UP:
        message = f"it stays closed, as its repair was given up: {record.detail}"
        command = f"# once it is mended: {cures.release(view.name)}"
        yield finding(
            AuditRule.REPAIR_GIVEN_UP,
            view.name,
            message,
            cures.ticket(record.cards[0]) if record.cards else command,
            facts=facts,
        )
    elif record and record.keeps_closed and why:
        message = f"its repair stays at the stage {record.stage}, as {why}"
        yield warning(AuditRule.REPAIR_UNATTENDED, view.name, message, cures.release(view.name), facts=facts)


def _why_unattended(view: NodeView) -> str:
    cluster = view.cluster
    if HANDS_OFF_ANNOTATION in view.node.annotations:
        return f"it has the annotation {HANDS_OFF_ANNOTATION}"
    if cluster.enforced is None or "repair" in cluster.enforced:
        return ""
    is_down = "repair" in cluster.meant_to_be_enforced
    return "the controller has no working pod" if is_down else "no running controller enforces repair"
