"""The programs of the GPU stack that serve more than one node."""

from dataclasses import replace

from gpuconfig.rules import AuditRule
from gpuwarden.audit.facts import pod_facts
from gpuwarden.audit.finding import Findings, finding, warning
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.leads import lead_of_pod
from gpuwarden.objects.pod_status import Symptom
from gpuwarden.objects.roles import Role

_WITHOUT = {
    Role.OPERATOR: "no new node gets its operands",
    Role.NFD_MASTER: "no new node's GPUs are found",
    Role.DRA_CONTROLLER: "no new ComputeDomain gets its daemons",
}


def central_programs(fleet: Fleet) -> Findings:
    cluster = fleet.cluster
    for role, loss in _WITHOUT.items():
        if pod := cluster.stack.broken(role, cluster.clock):
            name, message = f"{pod.namespace}/{pod.name}", f"{role}: {pod.trouble}, so {loss}"
            found = finding(AuditRule.OPERATOR_BROKEN, name, message, cluster.cures.look_at(pod), "Pod")
            yield replace(found, diagnosis=cluster.evidence.diagnose(lead_of_pod(pod)), facts=pod_facts(pod))


def compute_domains(fleet: Fleet) -> Findings:
    cluster, nodes = fleet.cluster, {node.name for node in fleet.nodes}
    for pod in cluster.stack.broken_imex_daemons(cluster.clock):
        if pod.node not in nodes or pod.trouble is None:
            continue
        domain = cluster.stack.domains.get(pod.domain)
        what = (
            f"the ComputeDomain {f'{domain.namespace}/{domain.name}' if domain else pod.domain} is not ready"
        )
        diagnosis, waits = cluster.evidence.diagnose(lead_of_pod(pod)), pod.trouble.symptom is Symptom.WAITING
        hint = (
            "It may wait for the domain's other nodes"
            if waits
            else "Often a second nvidia-imex runs on the host"
        )
        message = f"{what}, because of its IMEX daemon here: {pod.trouble}" + (
            "" if diagnosis.id else f". {hint}"
        )
        make = warning if waits else finding
        found = make(AuditRule.COMPUTE_DOMAIN_NOT_READY, pod.node, message, cluster.cures.look_at(pod))
        yield replace(found, diagnosis=diagnosis, gist=what, facts=pod_facts(pod))


def feature_discovery(fleet: Fleet) -> Findings:
    """A fault where the operator has no GPU node at all."""
    make = finding if fleet.is_whole and not fleet.nodes else warning
    for pod in fleet.blind_spots:
        message = f"{pod.role}: {pod.trouble}, so any GPU on {pod.node} stays unknown to the operator"
        found = make(
            AuditRule.OPERAND_BROKEN,
            f"{pod.namespace}/{pod.name}",
            message,
            fleet.cluster.cures.look_at(pod),
            "Pod",
        )
        yield replace(
            found,
            diagnosis=fleet.cluster.evidence.diagnose(lead_of_pod(pod)),
            gist=Role.NFD_WORKER,
            facts=pod_facts(pod),
        )
