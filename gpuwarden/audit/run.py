"""Runs the checks over a fleet. Another source of findings is one more entry in `FLEET_CHECKS`."""

from collections.abc import Sequence
from dataclasses import replace

from gpuconfig.outcomes import Action, Severity
from gpuwarden.audit import changes as state_checks
from gpuwarden.audit import health as agent_checks
from gpuwarden.audit import injections as pod_checks
from gpuwarden.audit import labels as label_checks
from gpuwarden.audit import mig as layout_checks
from gpuwarden.audit import operands as service_checks
from gpuwarden.audit import operator as operator_checks
from gpuwarden.audit import taints as controller_checks
from gpuwarden.audit import upgrades as upgrade_checks
from gpuwarden.audit.finding import Check, Problem
from gpuwarden.fleet.fleet import Fleet

# These are about the fleet's nodes alone, so `explain` runs them for its one node.
NODE_CHECKS: Sequence[Check] = (
    label_checks.node_labels,
    state_checks.pauses,
    state_checks.states,
    agent_checks.agent_reports,
    agent_checks.absent_agents,
    service_checks.operands,
    service_checks.gpus_on_offer,
    layout_checks.layouts_in_effect,
    upgrade_checks.upgrades,
    operator_checks.nodes_of_the_operator,
    operator_checks.labels_without_operator,
    pod_checks.affinities_on_health,
    controller_checks.taints_on_nodes,
    controller_checks.nodes_left_to_people,
)
FLEET_CHECKS: Sequence[Check] = (
    *NODE_CHECKS,
    operator_checks.cluster_policy,
    label_checks.pool_templates,
    controller_checks.taints_in_templates,
    pod_checks.injections,
)


def find_problems(survey: Fleet, checks: Sequence[Check]) -> list[Problem]:
    """Faults first. `trial` is ignored: it is there to spare writes, and an audit refuses none."""
    problems = [
        replace(problem, severity=Severity.WARNING) if action is Action.WARN else problem
        for check in checks
        for problem in check(survey)
        if (action := survey.config.rules.get(problem.rule)) is not Action.OFF
    ]
    if survey.selector and not survey.nodes and not survey.pools:
        survey.could_not_check("any node", f"no GPU node or template matches the selector {survey.selector}")
    return sorted(problems, key=lambda each: (each.severity is not Severity.FAULT, each.rule, each.name))


def count_faults(problems: Sequence[Problem]) -> int:
    return sum(problem.severity is Severity.FAULT for problem in problems)
