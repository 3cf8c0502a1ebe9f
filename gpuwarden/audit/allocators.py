"""Nodes whose GPUs two programs hand out."""

from gpuconfig.gpu_pods import Allocator
from gpuconfig.rules import AuditRule
from gpuwarden.audit.finding import Findings, finding
from gpuwarden.fleet.fleet import NodeView, NotChecked
from gpuwarden.fleet.quarantine import is_closed
from gpuwarden.objects.roles import Role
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


def two_plugins(view: NodeView) -> Findings:
    # Volcano's has resources of its own, and a DaemonSet that is being updated may have two pods here.
    owners = {
        f"{pod.namespace}/{pod.name.rpartition('-')[0]}"
        for pod in view.plugin_pods
        if pod.part in ("device-plugin", Role.PLUGIN) and pod.is_ready and "volcano" not in pod.name
    }
    if len(owners) > 1:
        message = (
            f"two device plugins register nvidia.com/gpu ({named(sorted(owners))}), and the kubelet follows "
            "whichever started last: keep one of them off this node"
        )
        facts = {"plugins": sorted(owners)}
        yield finding(AuditRule.TWO_PLUGINS, view.name, message, view.cures.pods_on(view.name), facts=facts)
