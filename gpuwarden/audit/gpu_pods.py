"""What the fate of its GPU pods tells of a node that offers its GPUs."""

from dataclasses import replace

from gpuconfig.gpu_pods import Allocator
from gpuconfig.rules import AuditRule
from gpuwarden.audit.finding import Findings, finding, warning
from gpuwarden.fleet.evidence import Diagnosis, Lead, Quote
from gpuwarden.fleet.fleet import NodeView
from gpuwarden.fleet.leads import lead_of_job, unstarted_on
from gpuwarden.fleet.pitfalls import may_need_runtime_class, needs_runtime_class
from gpuwarden.fleet.rejections import failed_starts, rejects_all, standing_rejections
from gpuwarden.objects.failed_pod import speaks_of_gpus
from gpuwarden.objects.pod import Workload


def rejected(view: NodeView) -> Findings:
    if not (rejections := standing_rejections(view)) or not view.supply.resources or not view.service.is_open:
        return
    last = rejections[-1]
    diagnosis = view.cluster.evidence.diagnose(Lead((Quote("status of the last such pod", last.message),)))
    message = f"its kubelet has rejected the last {len(rejections):,} GPU pods ({last.reason})"
    if not rejects_all(view):
        message += ": the scheduler does not know its topology policy"
        found = warning(AuditRule.GPU_PODS_REJECTED, view.name, message, view.cures.pods_on(view.name))
    else:
        message += ". If its GPUs are free, restart the kubelet" * speaks_of_gpus(last.message)
        found = finding(
            AuditRule.GPU_PODS_REJECTED, view.name, message, view.cures.kubectl("cordon", view.name)
        )
        found = replace(found, effect="it offers GPUs that no new pod gets")
    yield replace(
        found,
        diagnosis=diagnosis,
        gist=last.reason,
        facts={"reason": last.reason, "rejected": len(rejections)},
    )


def without_gpus(view: NodeView) -> Findings:
    pods = [pod for pod in view.cluster.workloads.get(view.name, ()) if pod.allocator]
    is_needed, may_be_needed = (
        bool(pods) and needs_runtime_class(view),
        bool(pods) and may_need_runtime_class(view),
    )
    failed = failed_starts(view)
    for pod in pods:
        command = view.cures.kubectl("describe", "pod", "-n", pod.namespace, pod.name)
        if not view.broken_link and (told := _why_unstarted(pod, view)):
            found = (finding if pod in failed else warning)(
                AuditRule.GPU_PODS_CANNOT_START,
                str(pod),
                f"{view.name} cannot give it its GPUs",
                command,
                "Pod",
            )
            yield replace(found, diagnosis=told, gist="start", facts={"node": view.name})
        elif (
            pod.allocator is Allocator.PLUGIN
            and not pod.runtime_class
            and (is_needed or (may_be_needed and pod.is_crashing))
        ):
            why = (
                "NVIDIA's runtime is not the default, so it sees none"
                if is_needed
                else "it crashes, while the device plugin names one"
            )
            message = f"it holds a GPU but names no RuntimeClass, and {why}: set runtimeClassName to nvidia"
            yield finding(
                AuditRule.RUNTIME_CLASS_MISSING, str(pod), message, command, "Pod", {"node": view.name}
            )


def _why_unstarted(pod: Workload, view: NodeView) -> Diagnosis | None:
    """None where that has nothing to do with GPUs, as with a volume that is missing."""
    if not pod.start_failure and (not pod.unstarted_since or pod not in unstarted_on(view)):
        return None
    found = view.cluster.evidence.diagnose(lead_of_job(pod))
    return found if pod.start_failure or any(speaks_of_gpus(each.text) for each in found.quotes) else None
