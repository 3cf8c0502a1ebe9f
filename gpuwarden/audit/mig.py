"""MIG layouts that a node's label names, and that its resources do not show."""

from gpuconfig.cluster_policy import may_run
from gpuconfig.rules import AuditRule
from gpulabels import keys
from gpulabels.managers import SUCCESS
from gpuwarden.audit.finding import Findings, finding
from gpuwarden.fleet.fleet import NodeView
from gpuwarden.fleet.mig_in_effect import offered_instead
from kubeio.logs import shown


def layout_in_effect(view: NodeView) -> Findings:
    name, state = view.labels.get(keys.MIG_CONFIG), view.labels.get(keys.MIG_CONFIG_STATE) or None
    is_settling = view.chain.may_offer_soon or view.is_new
    is_excused = is_settling or view.node.is_cordoned or view.node.is_upgrading or view.managers_at_work
    # Where no manager runs, `config-unread` says so.
    if state not in (None, SUCCESS) or is_excused or not may_run("mig-manager", view.labels, view.policy):
        return
    if instead := offered_instead(view):
        progress = f'its state is "{SUCCESS}", but' if state else "that layout is not applied:"
        message = f"{keys.MIG_CONFIG} is {shown(name)}, and {progress} the node offers {instead}"
        yield finding(AuditRule.CONFIG_NOT_APPLIED, view.name, message, _look_at_manager(view))


def _look_at_manager(view: NodeView) -> str:
    pods = view.pods
    if pod := next((each for each in pods if each.operand == "mig-manager"), None):
        return view.cures.kubectl("logs", "-n", view.cures.namespace, pod.name)
    selector = f"--field-selector=spec.nodeName={view.name},spec.serviceAccountName=nvidia-mig-manager"
    return view.cures.kubectl("get", "pods", "-n", view.cures.namespace, selector)
