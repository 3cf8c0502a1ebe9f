"""The operator's own objects, and the nodes that it has lost sight of."""

from dataclasses import replace

from gpuconfig.rules import AuditRule
from gpulabels.keys import DEPLOY_PREFIX, UPGRADE_STATE
from gpulabels.upgrade import UPGRADE_REQUIRED
from gpuwarden.audit.facts import label_facts
from gpuwarden.audit.finding import Findings, finding, warning
from gpuwarden.evidence.masking import masked
from gpuwarden.fleet.causes import why_unlabelled
from gpuwarden.fleet.evidence import Lead, Quote
from gpuwarden.fleet.fleet import Fleet, NodeView, NotChecked
from gpuwarden.fleet.node_facts import NFD_LABELS
from gpuwarden.fleet.node_state import is_cordoned_on_purpose
from gpuwarden.objects.roles import Role
from kubeio.logs import shorten
from kubeio.objects import dig, listed, moment


def node_of_the_operator(view: NodeView) -> Findings:
    if view.has_lost_nfd_label and (deepest := why_unlabelled(view)):
        message = (
            f"it has GPUs, but not {NFD_LABELS[0]} or its two other spellings, so the operator runs "
            "nothing on it: look at its NFD worker, and at that worker's sources.pci.deviceLabelFields"
        )
        command = view.cures.pods_on(view.name)
        deeper = "" if deepest.rule == AuditRule.NFD_LABEL_LOST else deepest.rule
        yield replace(finding(AuditRule.NFD_LABEL_LOST, view.name, message, command), explained_by=deeper)
    if names := view.overlapping_drivers:
        message = (
            f"the NVIDIADrivers {shorten(' and '.join(names), 200)} each select it, so the operator "
            "installs no driver: make their nodeSelectors exclude each other"
        )
        command = view.cures.kubectl("describe", "nvidiadrivers.nvidia.com", *names)
        yield finding(AuditRule.DRIVERS_OVERLAP, view.name, message, command, facts={"drivers": names})


def labels_without_operator(view: NodeView) -> Findings:
    place = view.cluster.operator
    if place.namespace or view.policy or not (left := view.node.starting_labels):
        return
    if not place.is_absent:
        yield NotChecked("whether the deploy labels are left over", place.problem)
        return
    operands = ", ".join(key.removeprefix(DEPLOY_PREFIX) for key in left)
    message = (
        f"no GPU Operator was found, but deploy labels are left for {operands}: remove them, "
        "unless a DaemonSet of your own selects nodes by them"
    )
    yield finding(
        AuditRule.OPERATOR_MISSING,
        view.name,
        message,
        view.cures.relabel(view.name, dict.fromkeys(left)),
        facts=label_facts(view.labels, *left),
    )


def cluster_policy(fleet: Fleet) -> Findings:
    """It is not ready while any operand's pod is not, which is often no fault."""
    policy = fleet.cluster.policy
    if policy is None or policy.status.get("state") != "notReady":
        return
    conditions = listed(policy.status, "conditions")
    error = next(
        (each for each in conditions if (dig(each, "type"), dig(each, "status")) == ("Error", "True")), None
    )
    is_of_pods = dig(error, "reason") in (None, "OperandNotReady")
    if is_of_pods and (
        fleet.cluster.clock.is_recent(moment(error, "lastTransitionTime"))
        or any(map(_is_on_its_way, fleet.views))
    ):
        return
    if is_of_pods and any(
        link.operand not in tuple(Role)
        for view in fleet.views
        for link in view.chain.broken
        if not is_cordoned_on_purpose(view)
    ):
        return  # That operand has a finding of its own.
    said = str(dig(error, "message") or "an operand's pod is not ready")
    detail, known = shorten(masked(said), 300), fleet.cluster.evidence.diagnose(Lead((Quote("", said),)))
    is_explained = is_of_pods and (not fleet.is_whole or any(map(_may_hold_it_up, fleet.views)))
    command = fleet.cluster.cures.kubectl("describe", "clusterpolicies.nvidia.com", policy.name)
    found = (warning if is_explained else finding)(
        AuditRule.CLUSTER_POLICY_NOT_READY, policy.name, f"it is notReady: {detail}", command, "ClusterPolicy"
    )
    yield replace(found, diagnosis=replace(known, quotes=()))


def _may_hold_it_up(view: NodeView) -> bool:
    return not view.node.is_ready or view.node.is_cordoned or bool(view.chain.broken)


def _is_on_its_way(view: NodeView) -> bool:
    is_queued = view.labels.get(UPGRADE_STATE) == UPGRADE_REQUIRED
    return (
        view.is_new
        or view.is_just_relabelled
        or view.chain.is_settling
        or bool(view.managers_at_work)
        or is_queued
        or view.node.is_upgrading
    )
