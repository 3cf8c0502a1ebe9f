"""Where the controller's taints do harm, and the nodes that it leaves to a person."""

from collections.abc import Iterable, Iterator

from gpuconfig.rules import AuditRule
from gpulabels.controller import QUARANTINE_TAINT, RECORD_ANNOTATION, SOFT, STARTUP_TAINT
from gpuwarden.audit.finding import Problem, problem, warning
from gpuwarden.audit.labels import templates_of
from gpuwarden.fleet.cures import Cures
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.quarantine import awaits_release, closed_by, describe_closure, health_of
from gpuwarden.fleet.tolerations import intolerant, not_tolerated_by, values_to_add, why_not_hard
from gpuwarden.objects.controller_record import why_unreadable
from gpuwarden.objects.kinds import DAEMON_SETS
from gpuwarden.objects.taints import Taint


def taints_on_nodes(fleet: Fleet) -> Iterator[Problem]:
    for node in (*fleet.nodes, *fleet.held_before_discovery):
        if taints := [each for each in node.taints if each.key in (STARTUP_TAINT, QUARANTINE_TAINT)]:
            command = fleet.cures.kubectl("taint", "node", node.name, f"{STARTUP_TAINT}-")
            yield from _of_taints(fleet, taints, node.name, "Node", command)
        if closed_by(node) == SOFT and fleet.daemon_sets and (why := why_not_hard(fleet, QUARANTINE_TAINT)):
            message = f"the controller's taint is only {SOFT}, so it can still take pods, as {why}"
            yield warning(AuditRule.TAINT_NOT_TOLERATED, node.name, message, _daemon_sets(fleet.cures))


def taints_in_templates(fleet: Fleet) -> Iterator[Problem]:
    for each in templates_of(fleet):
        kind, scope = each.resource, ["-n", each.namespace] if each.namespace else []
        command = fleet.cures.kubectl("edit", f"{kind.plural}.{kind.group}", each.name, *scope)
        taints = (taint for taint in each.taints if taint.key == STARTUP_TAINT)
        yield from _of_taints(fleet, taints, str(each), kind.kind, command)


def _of_taints(
    fleet: Fleet, taints: Iterable[Taint], name: str, kind: str, removal: str
) -> Iterator[Problem]:
    for taint in (each for each in taints if each.effect != SOFT):
        if fleet.records(DAEMON_SETS) is None and not fleet.operator.is_absent:
            fleet.could_not_check("who tolerates our taints", "the operator's DaemonSets are not known")
        elif names := intolerant(fleet.daemon_sets, taint):
            message = f"{not_tolerated_by(names)} tolerate its taint {taint}: {values_to_add(taint.key)}"
            yield problem(AuditRule.TAINT_NOT_TOLERATED, name, message, _daemon_sets(fleet.cures), kind)
        if taint.key == STARTUP_TAINT and fleet.opens_new_nodes is False:
            message = (
                "it has the start-up taint, and no running controller will remove that: set "
                "controller.startup.mode to enforce and trial to false, or take the taint away"
            )
            yield problem(AuditRule.STARTUP_TAINT_STAYS, name, message, removal, kind)


def _daemon_sets(cures: Cures) -> str:
    columns = "NAME:.metadata.name,TOLERATES:.spec.template.spec.tolerations[*].key"
    return cures.kubectl("get", "daemonsets", "-n", cures.namespace, "-o", f"custom-columns={columns}")


def nodes_left_to_people(fleet: Fleet) -> Iterator[Problem]:
    for node in fleet.nodes:
        if cause := why_unreadable(node):
            command = fleet.cures.kubectl("annotate", "node", node.name, f"{RECORD_ANNOTATION}-")
            message = f"the controller leaves it alone, as {cause}"
            yield problem(AuditRule.CONTROLLER_WAITS, node.name, message, command)
        elif awaits_release(node) and health_of(node, fleet.clock.now) == "True":
            message = f"it is healthy, and only a person may reopen it: {describe_closure(node)}"
            cures = Cures(fleet.cures.namespace, fleet.cures.target)  # `release` takes no namespace.
            yield problem(
                AuditRule.CONTROLLER_WAITS, node.name, message, cures.gpuwarden("release", node.name)
            )
