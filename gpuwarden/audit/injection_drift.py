"""How a stored pod differs from what would be injected today, for `gpuwarden audit`."""

from collections.abc import Iterator, Mapping

from gpuconfig.outcomes import Action
from gpuconfig.rules import Injection
from gpuconfig.settings.config import Config
from gpuwarden.objects.pod_status import PULL_FAILURES
from kubeio.logs import shown
from kubeio.objects import Json
from webhook.inject.bounds import BoundsByNamespace
from webhook.inject.claims import Find
from webhook.inject.facts import Facts
from webhook.inject.hook import find_injections
from webhook.inject.pod import Container, Pod
from webhook.inject.preflight import AGENT_URL, has_preflight
from webhook.inject.record import read_record
from webhook.inject.rules import USES_OUR_IMAGE
from webhook.inject.takeover import AGENT, SUBCOMMAND_OF
from webhook.inject.vgpu import COMPONENT, extra_variables


def missed(pod: Pod, config: Config, limit_ranges: BoundsByNamespace, find: Find) -> Iterator[str]:
    for finding in find_injections(pod, config, limit_ranges, Facts(finder=lambda: find)):
        if finding.rule == Injection.PREFLIGHT and has_preflight(pod.spec):
            continue  # A pod's affinity is right for the moment of its creation.
        if finding.patch and config.action_of(finding.rule) is Action.ENFORCE:
            yield f"{finding.rule} is missing"


def pull_failures(pod: Pod, waiting: Mapping[str, str]) -> Iterator[str]:
    """`waiting` holds the reason of each container that waits."""
    for injection in sorted(USES_OUR_IMAGE):
        for container in _containers_of(injection, pod):
            if waiting.get(container.name) in PULL_FAILURES:
                yield f"{shown(container.name)} cannot pull {container.image}"


def outdated(pod: Pod, config: Config, policy_spec: Json | None) -> Iterator[str]:
    """`policy_spec` is ClusterPolicy's, whose variables the vGPU validator gets too."""
    if (record := read_record(pod)) is None:
        return
    settings = config.injection
    for injection in Injection:
        if injection not in record.injections or not (containers := _containers_of(injection, pod)):
            continue
        variables = {
            Injection.VGPU_VALIDATOR: extra_variables(settings.vgpu_validator_env, policy_spec),
            Injection.PREFLIGHT: {AGENT_URL: settings.agent_url} if pod.spec.resolves_services else {},
        }.get(injection, {})
        if config.action_of(injection) is not Action.ENFORCE:
            yield f"{injection} is no longer enforced"
        elif injection in USES_OUR_IMAGE and record.image != settings.image:
            yield f"{injection} runs {record.image}, not {settings.image}"
        elif stale := [name for name, value in variables.items() if containers[0].variable(name) != value]:
            yield f"{injection} lacks the configured {stale[0]}"


def _containers_of(injection: Injection, pod: Pod) -> list[Container]:
    if injection is Injection.VGPU_VALIDATOR:
        return [each for each in pod.spec.init_containers if each.validates(COMPONENT)]
    return [each for each in pod.spec.all_containers if each.runs[:2] == (AGENT, SUBCOMMAND_OF[injection])]
