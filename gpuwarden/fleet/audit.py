"""Runs the checks over a survey. Another source of findings is one more entry in `FLEET_CHECKS`."""

from collections.abc import Sequence
from dataclasses import replace

from gpuwarden.fleet import agent_checks, label_checks, pod_checks, state_checks
from gpuwarden.fleet.problems import Check, Problem
from gpuwarden.fleet.survey import Survey
from webhook.outcomes import Action, Severity

# These read only `survey.nodes`, so `explain` runs them for its one node.
NODE_CHECKS: Sequence[Check] = (
    label_checks.node_labels,
    state_checks.pauses,
    state_checks.states,
    agent_checks.agent_reports,
    agent_checks.absent_agents,
)
FLEET_CHECKS: Sequence[Check] = (*NODE_CHECKS, label_checks.pool_templates, pod_checks.injections)


def find_problems(survey: Survey, checks: Sequence[Check]) -> list[Problem]:
    """Faults first. `trial` is ignored: it is there to spare writes, and an audit refuses none."""
    problems = [
        replace(problem, severity=Severity.WARNING) if action is Action.WARN else problem
        for check in checks
        for problem in check(survey)
        if (action := survey.config.rules.get(problem.rule)) is not Action.OFF
    ]
    return sorted(problems, key=lambda each: (each.severity is not Severity.FAULT, each.rule, each.name))


def count_faults(problems: Sequence[Problem]) -> int:
    return sum(problem.severity is Severity.FAULT for problem in problems)
