"""Rules on which operands are on together."""

from collections.abc import Iterable, Iterator

from gpuconfig.cluster_policy import ClusterPolicy, runs
from gpuconfig.outcomes import Severity
from gpuconfig.rules import PolicyRule
from gpulabels.keys import ALLOCATION_MODE, WORKLOAD_CONFIG, Labels, deploy_key
from gpulabels.operands import (
    ALL_OPERANDS,
    CONTAINER,
    OPERANDS_OF,
    SELF_VALIDATING,
    WAITERS_OF,
    WORKLOAD_OPERANDS,
    setting_of,
)
from webhook.policy.flaws import Flaw


def operand_flaws(labels: Labels, policy: ClusterPolicy | None) -> Iterator[Flaw]:
    if labels.get(ALL_OPERANDS) != "false":
        yield from validator_flaws(labels, policy)
        yield from _plugin_and_dra(labels, policy)
        yield from workload_flaws(labels, policy)


def validator_flaws(labels: Labels, policy: ClusterPolicy | None) -> Iterator[Flaw]:
    for validator, waiters in WAITERS_OF.items():
        if setting_of(labels, validator) == "false" and (waiting := _on(labels, waiters, policy)):
            key = deploy_key(validator)
            problem = f'{key} is "false", so {", ".join(waiting)} would wait for its files for ever'
            cure = 'set it to "true", or set those operands to "false" as well'
            if causes := frozenset(waiting) - {SELF_VALIDATING}:
                severity = Severity.FAULT
            else:
                severity, causes = Severity.WARNING, frozenset(waiting)
                problem += ", unless its pod validates for itself"
            yield Flaw(PolicyRule.VALIDATOR_NEEDED, severity, key, causes, problem, cure, {key: "true"})


def _plugin_and_dra(labels: Labels, policy: ClusterPolicy | None) -> Iterator[Flaw]:
    both = ("device-plugin", "dra-driver")
    if all(runs(operand, labels, policy) for operand in both):
        key = deploy_key("device-plugin" if labels.get(ALLOCATION_MODE) == "dra" else "dra-driver")
        problem = "device-plugin and dra-driver are both on, so each can hand out the same GPU"
        cure = 'set the deploy label of one to "false"'
        yield Flaw(
            PolicyRule.PLUGIN_AND_DRA,
            Severity.WARNING,
            deploy_key("dra-driver"),
            frozenset(both),
            problem,
            cure,
            {key: "false"},
        )


def workload_flaws(labels: Labels, policy: ClusterPolicy | None) -> Iterator[Flaw]:
    workload = labels.get(WORKLOAD_CONFIG, "")
    if workload not in OPERANDS_OF:
        if policy is None:
            return
        workload = policy.default_workload
    misfits = _on(labels, (name for name in WORKLOAD_OPERANDS if name not in OPERANDS_OF[workload]), policy)
    if not misfits:
        return
    fix: dict[str, str | None]
    if policy and not policy.sandbox_workloads and workload != CONTAINER:
        cure = f"turn on sandboxWorkloads in ClusterPolicy, without which {WORKLOAD_CONFIG} is ignored"
        fix = {WORKLOAD_CONFIG: None}
    else:
        cure = f"let the operator remove their deploy labels, or change {WORKLOAD_CONFIG}"
        fix = dict.fromkeys(map(deploy_key, misfits))
    problem = f"the node's workload is {workload}, which has no use for {', '.join(misfits)}"
    yield Flaw(
        PolicyRule.WORKLOAD_MISMATCH,
        Severity.WARNING,
        WORKLOAD_CONFIG,
        frozenset(misfits),
        problem,
        cure,
        fix,
    )


def _on(labels: Labels, operands: Iterable[str], policy: ClusterPolicy | None) -> list[str]:
    return [operand for operand in operands if runs(operand, labels, policy)]
