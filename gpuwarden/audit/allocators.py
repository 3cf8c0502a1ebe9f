"""Nodes that have moved between the device plugin and DRA while pods held their GPUs."""

from gpuconfig.gpu_pods import Allocator
from gpuconfig.rules import AuditRule
from gpuwarden.audit.finding import Findings, finding
from gpuwarden.fleet.fleet import NodeView, NotChecked
from gpuwarden.fleet.quarantine import is_closed
from kubeio.logs import named


def offered_twice(view: NodeView) -> Findings:
    workloads, held = view.cluster.workloads.get(view.name), []
    if view.has_moved_to_dra:
        if workloads is None:
            yield NotChecked("whether DRA offers GPUs that pods hold", "the pods on its nodes are not known")
        if pods := [str(pod) for pod in workloads or () if pod.allocator is Allocator.PLUGIN]:
            held.append(f"DRA offers GPUs that the device plugin has given to the pods {named(pods)}")
    if claims := [claim.name for claim in view.cluster.claims.get(view.name, ())]:
        held.append(f"the device plugin offers GPUs that DRA has given to the claims {named(claims)}")
    if held:
        message = f"{'; '.join(held)}, so two jobs can get one GPU: keep new pods off until those have ended"
        command = view.cures.pods_on(view.name)
        if not (view.node.is_cordoned or is_closed(view.node)):
            command = view.cures.kubectl("cordon", view.name)
        yield finding(AuditRule.GPUS_OFFERED_TWICE, view.name, message, command)
