"""MIG layouts and sharing configs that a node's label names, and that its resources do not show."""

from gpuconfig.cluster_policy import may_run
from gpuconfig.plugin_config import read_plugin_config
from gpuconfig.rules import AuditRule, PolicyRule
from gpulabels import keys
from gpulabels.managers import SUCCESS
from gpulabels.mig import published_profiles
from gpulabels.operands import setting_of
from gpulabels.settings import MIG_DISABLED
from gpuwarden.audit.facts import label_facts
from gpuwarden.audit.finding import Findings, finding
from gpuwarden.fleet.fleet import Fleet, NodeView
from gpuwarden.fleet.mig_in_effect import offered_instead
from gpuwarden.fleet.sharing_in_effect import sharing_mismatches
from kubeio.logs import named, shown


def layout_in_effect(view: NodeView) -> Findings:
    name, state = view.labels.get(keys.MIG_CONFIG), view.labels.get(keys.MIG_CONFIG_STATE) or None
    # Where no manager runs, `config-unread` says so.
    if (
        state not in (None, SUCCESS)
        or _is_in_change(view)
        or not may_run("mig-manager", view.labels, view.policy)
    ):
        return
    facts = label_facts(view.labels, keys.MIG_CONFIG, keys.MIG_CONFIG_STATE)
    if _awaits_manager(view):
        message = (
            f"{keys.MIG_CONFIG} is {shown(name)}, which nothing will apply: the operator has started no "
            f"mig-manager here, as {keys.MIG_CAPABLE} is {shown(view.labels.get(keys.MIG_CAPABLE))}"
        )
        yield finding(AuditRule.CONFIG_NOT_APPLIED, view.name, message, _look_at_manager(view), facts=facts)
    elif instead := offered_instead(view):
        progress = f'its state is "{SUCCESS}", but' if state else "that layout is not applied:"
        message = f"{keys.MIG_CONFIG} is {shown(name)}, and {progress} the node offers {instead}"
        yield finding(AuditRule.CONFIG_NOT_APPLIED, view.name, message, _look_at_manager(view), facts=facts)


def _awaits_manager(view: NodeView) -> bool:
    """The operator starts one only once it knows that the GPUs can be split."""
    labels = view.labels
    is_asked = labels.get(keys.MIG_CONFIG, "") not in ("", MIG_DISABLED) and not labels.get(
        keys.MIG_CONFIG_STATE
    )
    is_unknown = keys.MIG_CAPABLE not in labels and not setting_of(labels, "mig-manager")
    return (
        is_asked
        and is_unknown
        and not published_profiles(labels)
        and view.node.is_managed
        and view.node.allocatable is not None
    )


def sharing_in_effect(view: NodeView) -> Findings:
    catalog = view.cluster.catalog
    _, config = catalog.plugin_config(view.labels)
    if (
        not config.replicas
        or not view.has_operators_plugin
        or not view.supply.is_complete
        or _is_in_change(view)
    ):
        return
    if mismatch := next(sharing_mismatches(view), ""):
        message = (
            f"{mismatch}. The plugin does not read a ConfigMap again that was edited in place: restart it"
        )
        yield finding(
            AuditRule.CONFIG_NOT_APPLIED,
            view.name,
            message,
            view.cures.restart_plugin(view.name, view.plugin_pods),
            facts=label_facts(view.labels, keys.PLUGIN_CONFIG),
        )


def unused_sharing(fleet: Fleet) -> Findings:
    policy, catalog = fleet.cluster.policy, fleet.cluster.catalog
    if not fleet.is_whole or not policy or not (source := policy.config_maps.get(keys.PLUGIN_CONFIG)):
        return
    offer, served = catalog.offer(source), [view for view in fleet.views if view.has_operators_plugin]
    sharing = [
        name for name, text in (offer.texts if offer else {}).items() if read_plugin_config(text).replicas
    ]
    if sharing and served and not any(catalog.plugin_config(view.labels)[0] for view in served):
        message = (
            f"no node shares its GPUs by the config {named(sharing)} of the ConfigMap {source}: set "
            f"devicePlugin.config.default, or the label {keys.PLUGIN_CONFIG} on the nodes"
        )
        command = fleet.cluster.cures.kubectl("describe", "clusterpolicies.nvidia.com", policy.name)
        yield finding(PolicyRule.CONFIG_UNREAD, policy.name, message, command, "ClusterPolicy")


def _is_in_change(view: NodeView) -> bool:
    is_settling = view.chain.may_offer_soon or view.is_new or view.is_just_relabelled
    return is_settling or view.node.is_cordoned or view.node.is_upgrading or bool(view.managers_at_work)


def _look_at_manager(view: NodeView) -> str:
    pods = view.pods
    if pod := next((each for each in pods if each.operand == "mig-manager"), None):
        return view.cures.kubectl("logs", "-n", view.cures.namespace, pod.name)
    selector = f"--field-selector=spec.nodeName={view.name},spec.serviceAccountName=nvidia-mig-manager"
    return view.cures.kubectl("get", "pods", "-n", view.cures.namespace, selector)
