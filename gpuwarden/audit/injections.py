"""Pods whose injection is missing, outdated or cannot be pulled, and pods that a failed node holds up."""

import shlex
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import msgspec

from gpuconfig.rules import AuditRule
from gpuconfig.settings.config import Config
from gpulabels.agent import HEALTHY_LABEL
from gpuwarden.audit import injection_drift as drift
from gpuwarden.audit.finding import Findings, finding
from gpuwarden.fleet.clock import in_utc
from gpuwarden.fleet.fleet import Fleet, NodeView, NotChecked
from gpuwarden.objects.pod import OperandPod
from gpuwarden.objects.pod_spec import Shape
from webhook.inject.hook import UNREADABLE_ERRORS, is_left_alone, is_operand
from webhook.inject.pod import Pod
from webhook.inject.record import INJECTED_ANNOTATION
from webhook.review import Object

_LONGER_THAN_A_CHECK = timedelta(seconds=10)
_LET_IT_RUN = "# nothing to do: the pods that follow are injected anew"
_CREATE_AGAIN = "# create the pod again from its manifest: no controller would replace it"


@dataclass(frozen=True)
class _Drift:
    """What holds for all the pods of one shape."""

    is_users: bool = False
    is_mps_daemon: bool = False
    missed: str = ""
    outdated: str = ""


def injections(fleet: Fleet) -> Findings:
    nodes, config = {node.name for node in fleet.nodes}, fleet.injections.config or fleet.cluster.config
    if "operator_namespace" not in config.model_fields_set:
        config = config.model_copy(update={"operator_namespace": fleet.cluster.cures.namespace})
    drift_of = cache(lambda namespace, shape: _drift_of(_decoded(namespace, shape), config, fleet))
    shapes = {pod.shape for pod in fleet.injections.pods if pod.shape}
    is_installed = fleet.injections.config is not None or any(
        INJECTED_ANNOTATION.encode() in shape.json for shape in shapes
    )
    if is_installed and any(pod.is_sketch for pod in fleet.injections.pods):
        yield NotChecked(
            "the injections of operands that run well", "`gpuwarden audit` reads every pod whole"
        )
    for pod in fleet.injections.pods:
        # A manifest without a namespace is no pod yet.
        is_active = pod.namespace and not (pod.is_terminating or pod.has_ended or pod.is_sketch)
        if is_active and (not fleet.selector or pod.node in nodes):
            try:
                found = drift_of(pod.namespace, pod.shape)
                # A namespace that asks for preflight counts on the webhook, whether or not it is there.
                if found and found.missed and not (is_installed or found.is_users):
                    yield NotChecked("missed injections", "no gpuwarden webhook was found")
                elif found:
                    yield from _findings(pod, found, fleet)
            except (*UNREADABLE_ERRORS, ValueError) as error:
                yield NotChecked(f"the pod {pod.namespace}/{pod.name}", str(error))


def _decoded(namespace: str, shape: Shape | None) -> Pod:
    if shape is None:
        raise ValueError("it holds what no pod can")
    return Pod.of(namespace, msgspec.json.decode(shape.json, type=Object))


def _drift_of(pod: Pod, config: Config, fleet: Fleet) -> _Drift | None:
    if is_left_alone(pod):
        return None
    facts, policy, is_users = fleet.injections, fleet.cluster.policy, not is_operand(pod, config)
    is_selected = not is_users or pod.namespace in facts.opted_in
    return _Drift(
        is_users,
        any(container.runs[:1] == ("mps-control-daemon",) for container in pod.spec.containers),
        ", ".join(drift.missed(pod, config, facts, facts.find)) if is_selected else "",
        ", ".join(drift.outdated(pod, config, policy.spec if policy else None)),
    )


def _findings(pod: OperandPod, found: _Drift, fleet: Fleet) -> Findings:
    name = f"{pod.namespace}/{pod.name}"
    if failure := _pull_failure(pod):
        caution, restart = _restart(pod, found, fleet)
        advice = "first mend the image or its pull secrets, or turn the injection off"
        yield finding(AuditRule.INJECTION_CANNOT_PULL, name, f"{failure}: {advice}{caution}", restart, "Pod")
        return
    has_passed_preflight = found.is_users and pod.phase == "Running"
    if not (outdated := "" if has_passed_preflight else found.outdated) and not found.missed:
        return
    # Even a pod that has not started may cost its Job a retry.
    caution, restart = ("; let the pod run", _LET_IT_RUN) if found.is_users else _restart(pod, found, fleet)
    if found.missed:
        yield finding(AuditRule.INJECTION_MISSED, name, found.missed + caution, restart, "Pod")
    if fleet.injections.config is None:
        why = "the webhook's config was not found, so its defaults are assumed; pass it with --config"
        yield NotChecked("outdated injections", why)
    elif outdated:
        yield finding(AuditRule.INJECTION_OUTDATED, name, outdated + caution, restart, "Pod")


def _pull_failure(pod: OperandPod) -> str | None:
    if not pod.pull_failures:
        return None
    return next(drift.pull_failures(_decoded(pod.namespace, pod.shape), dict(pod.pull_failures)), None)


def _restart(pod: OperandPod, found: _Drift, fleet: Fleet) -> tuple[str, str]:
    """What to mind, and the command."""
    if not pod.has_controller:
        return "", _CREATE_AGAIN
    command = fleet.cluster.cures.kubectl("delete", "pod", "-n", pod.namespace, pod.name)
    if found.is_mps_daemon:
        return "; the node's MPS jobs end with this pod", f"# once no MPS job runs there: {command}"
    return "", command


def pods_on_failed_node(view: NodeView) -> Findings:
    is_failed = view.node.all_labels.get(HEALTHY_LABEL) == "false"
    for pod in view.cluster.workloads.get(view.name, ()):
        since = pod.in_preflight_since
        if view.node.has_failed and since and view.cluster.clock.now - since > _LONGER_THAN_A_CHECK:
            message = (
                f"it has waited in its preflight check since {in_utc(since)}, as a GPU of {view.name} has "
                "failed: it starts when that failure clears"
            )
            yield finding(
                AuditRule.PREFLIGHT_WAITING,
                str(pod),
                message,
                view.cures.gpuwarden("explain", view.name),
                "Pod",
            )
        if is_failed and pod.requires_health:
            message = (
                f"its affinity excludes its own node {view.name}, where {HEALTHY_LABEL} is false, so a "
                "restart of that kubelet would end it: let it finish first"
            )
            command = f"# do not restart the kubelet of {shlex.quote(view.name)} while this pod runs"
            yield finding(AuditRule.AFFINITY_ON_HEALTH, str(pod), message, command, "Pod")
