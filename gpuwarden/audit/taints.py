"""Where the controller's taints do harm, and the nodes that it leaves to a person."""

from collections.abc import Iterable

from gpuconfig.rules import AuditRule
from gpulabels.controller import (
    HANDS_OFF_ANNOTATION,
    OWN_TAINTS,
    QUARANTINE_TAINT,
    RECORD_ANNOTATION,
    SELECTOR,
    SOFT,
    STARTUP_TAINT,
)
from gpuwarden.audit.finding import Findings, finding, warning
from gpuwarden.fleet.cluster import Cluster
from gpuwarden.fleet.cures import Cures
from gpuwarden.fleet.fleet import Fleet, NodeView, NotChecked
from gpuwarden.fleet.quarantine import awaits_release, closed_by, describe_closure, health_of, seems_closed_by
from gpuwarden.fleet.tolerations import (
    daemon_sets_for,
    intolerant,
    not_tolerated_by,
    values_to_add,
    why_not_hard,
)
from gpuwarden.objects.controller_record import record_on, why_unreadable
from gpuwarden.objects.node import Node
from gpuwarden.objects.pool_template import WHERE_IT_BELONGS
from gpuwarden.objects.taints import Taint
from gpuwarden.repair.record import repair_on


def taints_on_nodes(fleet: Fleet) -> Findings:
    cluster, cures = fleet.cluster, fleet.cluster.cures
    for node in (*fleet.nodes, *fleet.held_before_discovery):
        if taints := [each for each in node.taints if each.key in OWN_TAINTS]:
            command = cures.kubectl("taint", "node", node.name, f"{STARTUP_TAINT}-")
            yield from _of_taints(cluster, taints, node.name, "Node", command, node)
            if node.has_startup_taint and record_on(node).opened:
                message = (
                    f"its start-up taint was removed and has come back: {WHERE_IT_BELONGS}, and remove it"
                )
                yield finding(AuditRule.STARTUP_TAINT_RETURNS, node.name, message, command)
        if (
            closed_by(node) == SOFT
            and cluster.daemon_sets
            and (why := why_not_hard(cluster, node, QUARANTINE_TAINT))
        ):
            message = f"the controller's taint is only {SOFT}, so it can still take pods, as {why}"
            yield warning(AuditRule.TAINT_NOT_TOLERATED, node.name, message, _daemon_sets(cures))


def taints_in_templates(fleet: Fleet) -> Findings:
    for each in fleet.templates:
        kind, command = each.resource.kind, fleet.cluster.cures.edit(each)
        taints = (taint for taint in each.taints if taint.key == STARTUP_TAINT)
        yield from _of_taints(fleet.cluster, taints, str(each), kind, command)
        if any(taint.key == STARTUP_TAINT for taint in each.lasting_taints):
            message = f"its platform will put the start-up taint back on each node: {WHERE_IT_BELONGS}"
            yield finding(AuditRule.STARTUP_TAINT_RETURNS, str(each), message, command, kind)


def _of_taints(
    cluster: Cluster, taints: Iterable[Taint], name: str, kind: str, removal: str, node: Node | None = None
) -> Findings:
    for taint in (each for each in taints if each.effect != SOFT):
        # A new node does not have its labels yet.
        ours = daemon_sets_for(cluster, node) if node and taint.key != STARTUP_TAINT else cluster.daemon_sets
        if cluster.daemon_sets is None and not cluster.operator.is_absent:
            yield NotChecked("who tolerates our taints", "the operator's DaemonSets are not known")
        elif names := intolerant(ours or (), taint):
            message = f"{not_tolerated_by(names)} tolerate its taint {taint}: {values_to_add(taint.key)}"
            command, facts = _daemon_sets(cluster.cures), {"taint": taint._asdict(), "daemonSets": names}
            yield finding(AuditRule.TAINT_NOT_TOLERATED, name, message, command, kind, facts)
        if taint.key == STARTUP_TAINT and cluster.enforced is not None and "startup" not in cluster.enforced:
            is_down = "startup" in cluster.meant_to_be_enforced
            advice = (
                "it is set to, but has no working pod"
                if is_down
                else "set controller.startup.mode to enforce and trial to false, or take the taint away"
            )
            message = f"it has the start-up taint, and no running controller will remove that: {advice}"
            yield finding(
                AuditRule.STARTUP_TAINT_STAYS,
                name,
                message,
                _controllers(cluster.cures) if is_down else removal,
                kind,
            )


def _controllers(cures: Cures) -> str:
    return cures.kubectl("get", "pods", "-A", "-l", SELECTOR)


def _daemon_sets(cures: Cures) -> str:
    columns = "NAME:.metadata.name,TOLERATES:.spec.template.spec.tolerations[*].key"
    return cures.kubectl("get", "daemonsets", "-n", cures.namespace, "-o", f"custom-columns={columns}")


def left_to_people(view: NodeView) -> Findings:
    if cause := why_unreadable(view.node):
        command = view.cures.kubectl("annotate", "node", view.name, f"{RECORD_ANNOTATION}-")
        message = f"the controller leaves it alone, as {cause}"
        yield finding(AuditRule.CONTROLLER_WAITS, view.name, message, command)
    elif (
        awaits_release(view.node)
        and not repair_on(view.node)
        and health_of(view.node, view.cluster.clock.now) == "True"
    ):
        message = f"it is healthy, and only a person may reopen it: {describe_closure(view.node)}"
        yield finding(AuditRule.CONTROLLER_WAITS, view.name, message, view.cures.release(view.name))


def unattended_closure(view: NodeView) -> Findings:
    if not seems_closed_by(view.node):
        return
    command = view.cures.release(view.name)
    if HANDS_OFF_ANNOTATION in view.node.annotations:
        why = f"it has the annotation {HANDS_OFF_ANNOTATION}"
    elif view.cluster.enforced is not None and "quarantine" not in view.cluster.enforced:
        is_down = "quarantine" in view.cluster.meant_to_be_enforced
        why = "the controller has no working pod" if is_down else "no running controller enforces quarantine"
        command = _controllers(view.cures) if is_down else command
    else:
        return
    message = f"it stays closed until a person reopens it, as {why}: {describe_closure(view.node)}"
    yield finding(AuditRule.CLOSURE_UNATTENDED, view.name, message, command)
