"""Runs the checks over a fleet. Another source of findings is one more entry in one of the two lists."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gpuconfig.outcomes import Action, Severity
from gpuwarden.audit import (
    allocators,
    changes,
    configs_in_effect,
    gpu_pods,
    health,
    injections,
    labels,
    operands,
    operator,
    platform,
    pools,
    repairs,
    rollouts,
    stack,
    supply,
    taints,
    upgrades,
)
from gpuwarden.audit.finding import AuditFinding, Findings
from gpuwarden.audit.grouping import by_cause, compared, without_symptoms
from gpuwarden.fleet.fleet import Fleet, NodeView, NotChecked
from gpuwarden.fleet.node_state import NodeState, Service

Check = Callable[[Fleet], Findings]


def _on_each_node(check: Callable[[NodeView], Findings]) -> Check:
    return lambda fleet: (each for view in fleet.views for each in check(view))


# These are about the fleet's nodes alone, so `explain` runs them for its one node.
NODE_CHECKS: Sequence[Check] = (
    *map(_on_each_node, (labels.node_labels, changes.pauses, changes.states, health.agent_reports)),
    *map(_on_each_node, (health.absent_agent, operands.broken_operands, supply.gpus_on_offer)),
    *map(
        _on_each_node,
        (configs_in_effect.layout_in_effect, operator.node_of_the_operator, operator.labels_without_operator),
    ),
    *map(_on_each_node, (injections.pods_on_failed_node, taints.left_to_people, taints.unattended_closure)),
    *map(
        _on_each_node, (allocators.offered_twice, allocators.two_plugins, configs_in_effect.sharing_in_effect)
    ),
    *map(_on_each_node, (health.other_monitors, gpu_pods.rejected, gpu_pods.without_gpus, platform.settings)),
    *map(_on_each_node, (health.cards_to_replace, repairs.repairs)),
    stack.central_programs,
    stack.compute_domains,
    upgrades.upgrades,
    taints.taints_on_nodes,
    rollouts.rollouts,
    pools.drift,
)
FLEET_CHECKS: Sequence[Check] = (
    *NODE_CHECKS,
    operator.cluster_policy,
    stack.feature_discovery,
    configs_in_effect.unused_sharing,
    labels.pool_templates,
    pools.declared_pools,
    pools.config_maps,
    taints.taints_in_templates,
    injections.injections,
)


@dataclass(frozen=True)
class Audit:
    fleet: Fleet
    findings: Sequence[AuditFinding]
    """Faults first."""
    not_checked: Sequence[NotChecked]

    @cached_property
    def causes(self) -> list[list[AuditFinding]]:
        """The findings of all the objects that share a cause count as one."""
        return by_cause(self.findings)

    @property
    def faults(self) -> int:
        return sum(each[0].severity is Severity.FAULT for each in self.causes)

    @property
    def warnings(self) -> int:
        return len(self.causes) - self.faults

    def services(self) -> dict[str, Service]:
        """By node, with the causes that only a check has found."""
        services = {view.name: view.service for view in self.fleet.views}
        for each in self.findings:
            if each.cause and services[each.name].state in (NodeState.UPGRADING, NodeState.PAUSED):
                services[each.name] = replace(services[each.name], cause=each.cause)
        return services


def audit_of(fleet: Fleet, checks: Sequence[Check] = FLEET_CHECKS) -> Audit:
    """`trial` is ignored: it is there to spare writes, and an audit refuses none."""
    findings, gaps = [], dict.fromkeys(fleet.unread)
    if fleet.selector and not fleet.nodes and not fleet.templates:
        gaps[NotChecked("any node", f"no GPU node or template matches the selector {fleet.selector}")] = None
    for each in (each for check in checks for each in check(fleet)):
        if isinstance(each, NotChecked):
            gaps[each] = None
        elif (action := fleet.cluster.config.rules.get(each.rule)) is not Action.OFF:
            findings.append(replace(each, severity=Severity.WARNING) if action is Action.WARN else each)
    findings = compared(without_symptoms(findings), fleet)
    findings.sort(key=lambda each: (each.severity is not Severity.FAULT, each.rule, each.name))
    return Audit(fleet, findings, list(gaps))
