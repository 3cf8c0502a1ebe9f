"""Pods that missed an injection, carry an outdated one, or cannot pull our image."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec
from pydantic import ValidationError

from gpuwarden.fleet import drift
from gpuwarden.fleet.problems import Problem
from gpuwarden.fleet.source import CONFIG_MAPS, NAMESPACES, PODS, Resource
from gpuwarden.fleet.survey import Survey
from kubeio.documents import DocumentError, load_document
from kubeio.errors import ApiError
from kubeio.objects import Json, dig, listed
from kubeio.watch import Listed
from webhook.config import Config
from webhook.inject.hook import UNREADABLE_ERRORS, is_left_alone, is_operand, operand_namespaces
from webhook.inject.pod import Pod
from webhook.inject.preflight import OPTED_IN, PREFLIGHT_KEY
from webhook.outcomes import Severity
from webhook.review import Object
from webhook.rules import AuditRule
from webhook.watches.limit_ranges import LimitRanges

_LIMIT_RANGES = Resource("LimitRange", "limitranges")
_WEBHOOKS_CONFIG = "app.kubernetes.io/name=gpuwarden,app.kubernetes.io/component=webhook"
_LET_IT_RUN = "# nothing to do: the pods that follow are injected anew"
_CREATE_AGAIN = "# create the pod again from its manifest: no controller would replace it"


def injections(survey: Survey) -> Iterator[Problem]:
    check = _PodCheck(survey)
    namespaces = dict.fromkeys([*operand_namespaces(check.config), *sorted(check.opted_in)])
    nodes = {node.name for node in survey.nodes}
    for namespace in namespaces if survey.source.is_live else [None]:
        with survey.if_allowed(f"injections in {namespace}"):
            for item in survey.source.items(PODS, namespace):
                if _is_active(item) and (not survey.selector or str(dig(item, "spec", "nodeName")) in nodes):
                    yield from check.problems(item)


def _is_active(item: Json) -> bool:
    """A manifest without a name and a namespace is no pod yet."""
    return (
        all(isinstance(dig(item, "metadata", key), str) for key in ("name", "namespace"))
        and not dig(item, "metadata", "deletionTimestamp")
        and dig(item, "status", "phase") not in ("Succeeded", "Failed")
    )


def _webhooks_config(survey: Survey) -> Config | None:
    """`--config` if it has an `injection` section, or else the one that the chart installed."""
    if "injection" in survey.config.model_fields_set:
        return survey.config
    with suppress(ApiError, DocumentError, ValidationError):
        maps = survey.source.items(CONFIG_MAPS, labels=_WEBHOOKS_CONFIG)
        texts = {text for each in maps if isinstance(text := dig(each, "data", "config.yaml"), str)}
        if len(texts) == 1:
            return Config.model_validate(load_document(texts.pop().encode(errors="replace")))
    return None


class _PodCheck:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        known = _webhooks_config(survey)
        self._is_config_known = known is not None
        self.config = known or survey.config
        if "operator_namespace" not in self.config.model_fields_set:
            self.config = self.config.model_copy(update={"operator_namespace": survey.cures.namespace})
        self.opted_in: set[str] = set()
        self._limit_ranges = LimitRanges()
        with survey.if_allowed("preflight"):
            labelled = survey.source.items(NAMESPACES, labels=f"{PREFLIGHT_KEY}={OPTED_IN}")
            self.opted_in = {str(dig(each, "metadata", "name")) for each in labelled}
        if self.opted_in and survey.source.is_live:
            with survey.if_allowed("whether a LimitRange rules preflight out"):
                self._limit_ranges.apply(Listed(list(survey.source.items(_LIMIT_RANGES))))

    def problems(self, item: Json) -> list[Problem]:
        metadata = item["metadata"]
        name = f"{metadata['namespace']}/{metadata['name']}"
        try:
            read = {key: metadata.get(key) for key in ("labels", "annotations")}
            encoded = msgspec.json.encode({"metadata": read, "spec": item.get("spec")})
            pod = Pod.of(metadata["namespace"], msgspec.json.decode(encoded, type=Object))
            found = [] if is_left_alone(pod) else list(self._findings(pod, item))
        except (*UNREADABLE_ERRORS, TypeError, UnicodeEncodeError) as error:
            self._survey.could_not_check(f"the pod {name}", error)
            return []
        return [
            Problem(rule, severity, name, message, command, "Pod")
            for rule, severity, message, command in found
        ]

    def _findings(self, pod: Pod, item: Json) -> Iterator[tuple[AuditRule, Severity, str, str]]:
        caution, restart = self._restart(pod, item)
        if failure := next(drift.pull_failures(pod, _waiting(item)), None):
            advice = "first mend the image or its pull secrets, or turn the injection off"
            yield AuditRule.INJECTION_CANNOT_PULL, Severity.FAULT, f"{failure}: {advice}{caution}", restart
            return
        is_users = not is_operand(pod, self.config)
        if is_users:
            # Even a pod that has not started may cost its Job a retry.
            caution, restart = "; let the pod run", _LET_IT_RUN
        is_selected = not is_users or pod.namespace in self.opted_in
        missed = ", ".join(drift.missed(pod, self.config, self._limit_ranges)) if is_selected else ""
        has_passed_preflight = is_users and dig(item, "status", "phase") == "Running"
        outdated = "" if has_passed_preflight else ", ".join(drift.outdated(pod, self.config))
        if missed:
            yield AuditRule.INJECTION_MISSED, Severity.WARNING, missed + caution, restart
        if outdated and self._is_config_known:
            yield AuditRule.INJECTION_OUTDATED, Severity.WARNING, outdated + caution, restart
        if (missed or outdated) and not self._is_config_known:
            why = "the webhook's config was not found, so its defaults are assumed; pass it with --config"
            self._survey.could_not_check("outdated injections", why)

    def _restart(self, pod: Pod, item: Json) -> tuple[str, str]:
        """What to mind, and the command."""
        if not any(dig(owner, "controller") for owner in listed(item, "metadata", "ownerReferences")):
            return "", _CREATE_AGAIN
        command = self._survey.cures.kubectl("delete", "pod", "-n", pod.namespace, item["metadata"]["name"])
        if any(container.runs[:1] == ("mps-control-daemon",) for container in pod.spec.containers):
            return "; the node's MPS jobs end with this pod", f"# once no MPS job runs there: {command}"
        return "", command


def _waiting(item: Json) -> dict[str, str]:
    statuses = (
        *listed(item, "status", "initContainerStatuses"),
        *listed(item, "status", "containerStatuses"),
    )
    return {str(dig(each, "name")): str(dig(each, "state", "waiting", "reason")) for each in statuses}
