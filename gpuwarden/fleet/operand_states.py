"""Why each operand runs on a node, or does not. No I/O."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuconfig.cluster_policy import ClusterPolicy, workload_of
from gpulabels.deploy import DeployValue
from gpulabels.keys import DEPLOY_PREFIX, DRA_OPERANDS, GPU_PRESENT, MIG_CAPABLE, Labels, deploy_key
from gpulabels.managers import Pause
from gpulabels.operands import (
    ALL_OPERANDS,
    OPERANDS,
    OPERANDS_OF,
    PRE_INSTALLED,
    SELF_VALIDATING,
    WAITERS_OF,
    WORKLOAD_OPERANDS,
    is_on,
    setting_of,
)
from gpuwarden.objects.pod import OperandPod
from kubeio.logs import shown

DOES_NOT_APPLY = "does not apply"
_NOT_SET = "the operator has not set it"


class Reason(NamedTuple):
    operand: str
    state: str
    why: str


def operand_reasons(
    labels: Labels, policy: ClusterPolicy | None, pods: Sequence[OperandPod] | None
) -> Iterator[Reason]:
    others = sorted(key.removeprefix(DEPLOY_PREFIX) for key in labels if key.startswith(DEPLOY_PREFIX))
    for operand in dict.fromkeys([*WORKLOAD_OPERANDS, *others]):
        if deploy_key(operand) == ALL_OPERANDS:
            continue
        state, why = _reason(operand, labels, policy)
        applies = bool(labels.get(deploy_key(operand))) or not _why_unset(operand, labels, policy)
        if pods is not None and operand in WORKLOAD_OPERANDS:
            own = [pod for pod in pods if pod.operand == operand]
            told = [
                f"pod {pod.name}: {pod.trouble}" if pod.trouble else f"pod {pod.name} is {pod.phase}"
                for pod in own
            ]
            why = "; ".join([why, *(told or (["it has no pod here"] if state == "on" else []))])
            if state == "on" and (not own or any(pod.trouble for pod in own)):
                state = "not ready" if own else "no pod"
            applies |= bool(own)
        yield Reason(operand, state, why) if applies else Reason(operand, DOES_NOT_APPLY, why)


def _reason(operand: str, labels: Labels, policy: ClusterPolicy | None) -> tuple[str, str]:
    label = labels.get(deploy_key(operand))
    if not label:
        return (
            "off",
            f"its label is {'absent' if label is None else 'empty'}: "
            + (_why_unset(operand, labels, policy) or _NOT_SET),
        )
    value = DeployValue.parse(label)
    if value.pauses:
        owners = " and the ".join(pause.owner for pause in Pause if pause in value.pauses)
        return "paused", f"held by the {owners}, over the setting {shown(value.setting)}"
    if operand not in OPERANDS:
        return "unknown", f"its label is {shown(label)}, but the operator has no such operand"
    if label == PRE_INSTALLED:
        return "off", 'its label is "pre-installed": the host has its own'
    if label != "true":
        return "off", f"its label is {shown(label)}" + (
            "" if label == "false" else ', and only "true" starts it'
        )
    if policy and (why := policy.why_disabled(operand)):
        return "off", f'its label is "true", but {why}'
    for validator, waiters in WAITERS_OF.items():
        if operand in waiters and setting_of(labels, validator) == "false":
            unless = ", unless its pod validates for itself" if operand == SELF_VALIDATING else ""
            return "waiting", f"it needs a file from {validator}, which is off{unless}"
    return "on", 'its label is "true"'


def _why_unset(operand: str, labels: Labels, policy: ClusterPolicy | None) -> str:
    workload = workload_of(labels, policy)
    if labels.get(GPU_PRESENT) != "true":
        return f"{GPU_PRESENT} is {shown(labels.get(GPU_PRESENT))}"
    if labels.get(ALL_OPERANDS) == "false":
        return f'{ALL_OPERANDS} is "false"'
    if operand not in WORKLOAD_OPERANDS:
        return "the operator runs no pod by it"
    if operand not in OPERANDS_OF[workload]:
        return f"not part of the {workload} workload"
    uses_dra = is_on(labels, "dra-driver")
    if operand != "driver" and (operand in DRA_OPERANDS) != uses_dra:
        return "the node uses the DRA driver" if uses_dra else "the node does not use the DRA driver"
    if operand == "mig-manager" and labels.get(MIG_CAPABLE) != "true":
        return f"{MIG_CAPABLE} is {shown(labels.get(MIG_CAPABLE))}"
    return ""
