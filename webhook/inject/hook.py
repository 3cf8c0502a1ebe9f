"""`/mutate/pods`: picks the injections for an operand or for a user's pod. It never denies."""

from collections.abc import Iterator
from dataclasses import replace

import msgspec

from gpuconfig.outcomes import Outcome
from gpuconfig.settings.config import Config
from gpuconfig.settings.injection import InjectionSettings
from kubeio.logs import shorten
from webhook.findings import Finding, Ruling, Verdict, apply_actions
from webhook.inject.bounds import BoundsByNamespace
from webhook.inject.facts import NO_FACTS, Facts
from webhook.inject.gpus import gpu_container
from webhook.inject.patches import append
from webhook.inject.pod import Container, Pod
from webhook.inject.preflight import has_preflight, inject_preflight
from webhook.inject.quantity import QuantityError
from webhook.inject.record import write_record
from webhook.inject.rules import USES_OUR_IMAGE, skipped
from webhook.inject.takeover import inject_config_sync, inject_plugin_validator
from webhook.inject.vgpu import inject_vgpu_validator
from webhook.review import Request

UNREADABLE = "unreadable-pod"
UNREADABLE_ERRORS = (msgspec.ValidationError, QuantityError, RecursionError)


def inject_pod(
    request: Request, config: Config, limit_ranges: BoundsByNamespace, facts: Facts = NO_FACTS
) -> Verdict:
    writer = "operand" if request.namespace in operand_namespaces(config) else "workload"
    if request.operation != "CREATE" or request.sub_resource or request.object is None:
        return Verdict(writer)
    try:
        pod = Pod.of(request.namespace, request.object)
        writer = "operand" if is_operand(pod, config) else "workload"
        rulings = apply_actions(find_injections(pod, config, limit_ranges, facts), config.action_of)
    except UNREADABLE_ERRORS as error:
        finding = Finding(UNREADABLE, Outcome.WARNED, shorten(str(error), 200))
        return Verdict(writer, (Ruling(finding, Outcome.WARNED),))
    if writer == "workload" and has_preflight(pod.spec):
        return Verdict(writer, rulings)  # A copy keeps its container, so what is recorded of that stays true.
    return Verdict(writer, _with_shared_changes(rulings, pod, config.injection))


def operand_namespaces(config: Config) -> tuple[str, ...]:
    return (config.operator_namespace, *config.injection.extra_namespaces)


def is_operand(pod: Pod, config: Config) -> bool:
    """Beside the operands a user's GPU pod may run, and it gets preflight as anywhere else."""
    if pod.namespace not in operand_namespaces(config):
        return False
    # On a node with one failed GPU, preflight would hold up the validator, and so a driver upgrade.
    is_validators_workload = any(each.runs == ("vectorAdd",) for each in pod.spec.init_containers)
    # Several operands hold a DRA claim. They are all a DaemonSet's pods, and only those have this label.
    has_a_users_claim = pod.spec.resource_claims and "pod-template-generation" not in pod.labels
    return (
        not (has_a_users_claim or gpu_container(pod.spec, config.injection.gpu_resources))
        or is_validators_workload
        or any(map(_has_an_operands_mark, pod.spec.all_containers))
    )


def _has_an_operands_mark(container: Container) -> bool:
    """The chart sends such a pod even from a namespace that has not asked for preflight."""
    words = " ".join((*container.command, *container.args))
    return (
        "config-manager" in words
        or "vgpu-manager-ready" in words
        or any((each.name, each.value) == ("COMPONENT", "plugin") for each in container.env)
    )


def find_injections(
    pod: Pod, config: Config, limit_ranges: BoundsByNamespace, facts: Facts = NO_FACTS
) -> Iterator[Finding]:
    """What the pod still lacks. The API server, not we, knows whether its namespace asks for preflight."""
    if is_left_alone(pod):
        return
    settings = config.injection
    if is_operand(pod, config):
        findings = [
            *inject_vgpu_validator(pod.spec, settings.vgpu_validator_env, facts.policy_spec),
            *inject_plugin_validator(pod.spec, settings),
            *inject_config_sync(pod.spec, settings),
        ]
    else:
        findings = [*inject_preflight(pod, settings, limit_ranges.bounds(pod.namespace), facts)]
        if has_preflight(pod.spec):  # Only its affinity can change, which needs no image.
            yield from findings
            return
    for finding in findings:
        if finding.patch and finding.rule in USES_OUR_IMAGE and not settings.can_pull_in(pod.namespace):
            reason = f"our image needs a pull secret, and {pod.namespace} is not in pullSecretNamespaces"
            yield skipped(finding.rule, reason)
        else:
            yield finding


def is_left_alone(pod: Pod) -> bool:
    """Our own pods, the API's copies of static pods, and pods that cannot run a Linux image."""
    return (
        pod.labels.get("app.kubernetes.io/name") == "gpuwarden"
        or "kubernetes.io/config.mirror" in pod.annotations
        or "windows" in (pod.spec.os.name, pod.spec.node_selector.get("kubernetes.io/os"))
    )


def _with_shared_changes(
    rulings: tuple[Ruling, ...], pod: Pod, settings: InjectionSettings
) -> tuple[Ruling, ...]:
    """The annotation and the pull secrets follow from all that is enforced, so the last of it adds them."""
    applied = [ruling for ruling in rulings if ruling.outcome is Outcome.INJECTED]
    if not applied:
        return rulings
    rules = {str(ruling.finding.rule) for ruling in applied}
    uses_our_image = not rules.isdisjoint(USES_OUR_IMAGE)
    shared = write_record(pod, rules, settings.image if uses_our_image else "")
    if uses_our_image:
        present = {secret.name for secret in pod.spec.image_pull_secrets}
        missing = [{"name": name} for name in dict.fromkeys(settings.pull_secrets) if name not in present]
        shared += append("/spec/imagePullSecrets", present, missing)
    last = applied[-1]
    completed = replace(last, finding=replace(last.finding, patch=(*last.finding.patch, *shared)))
    return tuple(completed if ruling is last else ruling for ruling in rulings)
