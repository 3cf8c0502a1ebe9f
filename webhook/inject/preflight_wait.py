"""How long a pod's preflight waits on a failed GPU. An exit fails the pod, which its Job may count."""

from collections.abc import Sequence

from gpuconfig.settings.injection import InjectionSettings
from gpulabels.preflight import FOREVER, GPU_FAILED, WAIT_ANNOTATION, is_wait
from kubeio.objects import Json, dig, listed
from webhook.inject.facts import Facts
from webhook.inject.pod import Pod


def failure_wait(pod: Pod, container: str, settings: InjectionSettings, facts: Facts) -> str:
    if is_wait(asked := pod.annotations.get(WAIT_ANNOTATION, "").strip()):
        return asked
    # The replacement of a pod that names its node would come back to it, again and again.
    if (
        pod.job
        and not pod.spec.node_name
        and _ignores_exit(facts.failure_rules(pod.namespace, pod.job), container)
    ):
        return "0"
    return FOREVER if settings.preflight_wait_seconds is None else str(settings.preflight_wait_seconds)


def _ignores_exit(rules: Sequence[Json], container: str) -> bool:
    """The first rule that matches decides."""
    for rule in rules:
        is_ignored = dig(rule, "action") == "Ignore"
        if codes := dig(rule, "onExitCodes"):
            is_listed = GPU_FAILED in listed(codes, "values")
            if dig(codes, "containerName") in (None, container) and is_listed == (
                dig(codes, "operator") == "In"
            ):
                return bool(is_ignored)
        elif not is_ignored and any(
            dig(each, "type") != "DisruptionTarget" for each in listed(rule, "onPodConditions")
        ):
            return False  # It may match, as `Ready: False` does.
    return False
