"""The first broken link of each node's GPU stack."""

from dataclasses import replace

from gpuconfig.rules import AuditRule
from gpulabels.controller import SOFT
from gpulabels.operands import WORKLOAD_OPERANDS, is_on, setting_of
from gpuwarden.audit.facts import link_facts, pod_facts
from gpuwarden.audit.finding import AuditFinding, Findings, finding, warning
from gpuwarden.fleet.causes import rule_of
from gpuwarden.fleet.clock import in_utc
from gpuwarden.fleet.fleet import NodeView, NotChecked
from gpuwarden.fleet.leads import lead_of_pod
from gpuwarden.fleet.node_state import (
    NodeState,
    is_cordoned_on_purpose,
)
from gpuwarden.fleet.operand_chain import Link
from gpuwarden.fleet.pitfalls import diagnosis_of
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import DRIVER_MANAGER
from gpuwarden.objects.pod_status import Symptom
from gpuwarden.objects.roles import Role


def broken_operands(view: NodeView) -> Findings:
    has_operands = view.known_pods is None and any(is_on(view.labels, name) for name in WORKLOAD_OPERANDS)
    if has_operands and not view.cluster.operator.is_absent:
        yield NotChecked("the operands' pods", view.cluster.why_no_pods)
    told: set[str] = set()
    for link in sorted(view.chain.broken, key=lambda each: not each.stops_gpus):
        if view.node.is_upgrading and link.stops_upgrade:
            continue  # `upgrade-stalled` reports it.
        if not is_cordoned_on_purpose(view) or _is_driver_manager_looping(link):
            make = warning if _is_minor(link, view) else finding
            found = with_diagnosis(make(rule_of(link), view.name, *describe(link, view)), link, view)
            # What keeps every pod of a node from starting breaks links that do not wait for each other.
            if (cause := found.diagnosis.id) not in told:
                yield found
            told |= {cause} - {""}
    if view.holds and (pod := view.slow_driver_manager) and pod.trouble and pod.trouble.runs_since:
        message = (
            f"{pod.operand}: the container {DRIVER_MANAGER} has run since {in_utc(pod.trouble.runs_since)}, "
            "and keeps the other operands paused: its log says what it waits for"
        )
        yield replace(
            warning(AuditRule.OPERAND_BROKEN, view.name, message, view.cures.look_at(pod)),
            cause="the driver manager has been at work for over an hour",
            diagnosis=view.cluster.evidence.diagnose(lead_of_pod(pod, view)),
            gist=DRIVER_MANAGER,
            facts={"operand": pod.operand, **pod_facts(pod)},
        )


def with_diagnosis(found: AuditFinding, link: Link, view: NodeView) -> AuditFinding:
    gist = f"{link.brief} {link.trouble.container} {link.trouble.exit_code}" if link.trouble else ""
    is_degraded = link.stops_new_jobs and view.service.state is NodeState.DEGRADED
    risk = "CUDA does not work on them" if link.is_cuda_test else "new jobs may fail"
    effect = f"it still offers its GPUs, but {risk}" if is_degraded else ""
    facts = (found.facts or {}) | link_facts(link)
    return replace(found, diagnosis=diagnosis_of(link, view), gist=gist, effect=effect, facts=facts)


def _is_minor(link: Link, view: NodeView) -> bool:
    is_beside = link.operand in (Role.NFD_WORKER, Role.NETWORK_DRIVER) and view.supply.is_complete
    return is_beside or _validates_plugin_that_is_off(link, view.node)


def _validates_plugin_that_is_off(link: Link, node: Node) -> bool:
    is_at_plugin = link.trouble is not None and link.trouble.container == "plugin-validation"
    return is_at_plugin and setting_of(node.labels, "device-plugin") == "false"


def _is_driver_manager_looping(link: Link) -> bool:
    """The cordon may then be its own."""
    trouble = link.trouble
    return trouble is not None and (trouble.container, trouble.symptom) == (
        DRIVER_MANAGER,
        Symptom.CRASH_LOOP,
    )


def describe(link: Link, view: NodeView) -> tuple[str, str]:
    """What is wrong, and the command that shows more."""
    if link.pod and _validates_plugin_that_is_off(link, view.node):
        why = "device-plugin is switched off here, so this step cannot pass, and no driver upgrade can end"
        return f"{link}. {why}", view.cures.look_at(link.pod)
    if link.pod:
        return str(link), view.cures.look_at(link.pod)
    if link.operand == "driver" and view.lacks_driver_object:
        command = view.cures.kubectl("describe", "nvidiadrivers.nvidia.com")
        return f"{link}. No NVIDIADriver selects the node", command
    own = view.daemon_sets_of(link.operand)
    namespace = own[0].namespace if own and own[0].namespace else view.cures.namespace
    names = [each.name for each in own if each.namespace in ("", namespace)]
    command = view.cures.kubectl("describe", "daemonsets", "-n", namespace, *names)
    # Kubernetes lets every DaemonSet past its own taints.
    hard = [
        each
        for each in view.node.taints
        if each.effect != SOFT and not each.key.startswith("node.kubernetes.io/")
    ]
    barring = next(
        (taint for taint in hard if own and not any(taint.is_tolerated_by(each.tolerations) for each in own)),
        None,
    )
    return (f"{link}. Its DaemonSet does not tolerate the taint {barring}" if barring else str(link)), command
