"""Nodes that offer fewer GPUs than they have."""

from dataclasses import replace

from gpuconfig.rules import AuditRule
from gpulabels.agent import GPU_WITHDRAWN, HEALTHY_CONDITION
from gpuwarden.audit.finding import Findings, finding, warning
from gpuwarden.fleet.causes import RootCause, by_peer, known_fault, of_link
from gpuwarden.fleet.fleet import NodeView, NotChecked
from gpuwarden.fleet.gpu_counts import Supply
from gpuwarden.fleet.leads import lead_of_supply
from gpuwarden.fleet.node_state import NodeState, peer_alarm


def gpus_on_offer(view: NodeView) -> Findings:
    if view.uses_dra and view.cluster.slices is None:
        yield NotChecked("the GPUs of nodes that use DRA", "their ResourceSlices are not known")
    service = view.service
    supply = service.supply
    if service.state not in (NodeState.NOT_SERVING, NodeState.PARTLY_SERVING) or supply.resources is None:
        return
    if not view.node.is_ready and view.is_new:
        return  # It may be rebooting.
    what = _shortage(supply) if service.is_open and supply.resources else f"it serves none of {_its(supply)}"
    deeper = _deeper(view)
    is_on_purpose = supply.taint_rules and not supply.driver_taints and not deeper.cause
    make = warning if is_on_purpose else finding
    yield replace(
        make(AuditRule.GPUS_NOT_OFFERED, view.name, f"{what}: {service.cause}", _next_step(view, deeper)),
        diagnosis=view.cluster.evidence.diagnose(lead_of_supply(view)),
        gist=service.cause,
        explained_by=deeper.rule,
        effect=what,
        facts={
            "shortfall": {
                name: {"offered": has, "expected": due} for name, (has, due) in supply.shortfall.items()
            }
        },
    )


def _deeper(view: NodeView) -> RootCause:
    if (alarm := peer_alarm(view)) and view.node.is_cordoned:
        return by_peer(alarm)
    if not view.node.is_ready:
        return RootCause()
    if view.service.state is NodeState.PARTLY_SERVING:
        return of_link(view.broken_link, view) if view.broken_link else RootCause()
    return known_fault(view)


def _next_step(view: NodeView, deeper: RootCause) -> str:
    cures = view.cures
    if not view.node.is_ready:
        return cures.kubectl("describe", "node", view.name)
    if deeper.cause:
        return cures.gpuwarden("explain", view.name)
    if (health := view.node.conditions.get(HEALTHY_CONDITION)) and health.reason == GPU_WITHDRAWN:
        return cures.restart_plugin(view.name, view.plugin_pods)
    if plugin := next(iter(view.plugin_pods), None):
        return cures.kubectl(
            "logs", "-n", plugin.namespace or cures.namespace, plugin.name, "--all-containers"
        )
    return cures.pods_on(view.name)


def _its(supply: Supply) -> str:
    return f"its {supply.present} GPUs" if (supply.present or 0) > 1 else "its GPUs"


def _shortage(supply: Supply) -> str:
    counts = ", ".join(f"{count} of {wanted} {name}" for name, (count, wanted) in supply.shortfall.items())
    return f"it offers only {counts}"
