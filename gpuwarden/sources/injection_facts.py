"""What the webhook knows when it injects, as far as an audit can find it out."""

from collections.abc import Iterator
from contextlib import suppress

from pydantic import ValidationError

from gpuconfig.settings.config import Config
from gpulabels.resources import CLASS_RESOURCE
from gpuwarden.fleet.fleet import InjectionFacts
from gpuwarden.objects import kinds
from gpuwarden.sources.find_installation import Installation
from gpuwarden.sources.lists import Lists
from kubeio.documents import DocumentError, load_document
from kubeio.errors import ApiError
from kubeio.objects import Json, dig
from webhook.inject.bounds import Bounds
from webhook.inject.claims import finder_among
from webhook.inject.preflight import OPTED_IN, PREFLIGHT_KEY
from webhook.inject.quantity import QuantityError

WEBHOOKS_CONFIG = "app.kubernetes.io/name=gpuwarden,app.kubernetes.io/component=webhook"


def read_injection_facts(
    lists: Lists, installation: Installation, given: Config, operator_namespace: str | None
) -> InjectionFacts:
    source, config = lists.source, webhooks_config(installation, given)
    opted_in: list[str] = []
    limit_ranges: dict[str, list[Bounds]] = {}
    with lists.if_allowed("preflight"):
        labelled = source.items(kinds.NAMESPACES, labels=f"{PREFLIGHT_KEY}={OPTED_IN}")
        opted_in = sorted(str(dig(each, "metadata", "name")) for each in labelled)
    with lists.if_allowed("whether a LimitRange rules preflight out"):
        for each in source.items(kinds.LIMIT_RANGES) if opted_in else ():
            with suppress(QuantityError, AttributeError, TypeError):
                limit_ranges.setdefault(str(dig(each, "metadata", "namespace")), []).append(Bounds.of(each))

    settings = config or given
    is_named = "operator_namespace" in settings.model_fields_set or not operator_namespace
    namespaces = [
        settings.operator_namespace if is_named else operator_namespace,
        *settings.injection.extra_namespaces,
        *opted_in,
    ]
    saved = () if source.is_live else source.items(kinds.PODS)
    namespaces += sorted(
        {name for pod in saved if isinstance(name := dig(pod, "metadata", "namespace"), str)}
    )
    pods = [
        pod
        for namespace in dict.fromkeys(namespaces)
        for pod in lists.records(kinds.PODS, f"the pods of {namespace}", namespace) or ()
    ]
    shapes = {pod.shape for pod in pods if pod.shape and pod.namespace in opted_in}
    has_claims = any(
        word in shape.json for shape in shapes for word in (b"resourceClaims", CLASS_RESOURCE.encode())
    )
    return InjectionFacts(
        config, pods, opted_in, limit_ranges, finder_among(_claims(lists) if has_claims else ())
    )


def _claims(lists: Lists) -> Iterator[Json]:
    with lists.if_allowed("whether pods with claims missed their preflight"):
        for resource in (kinds.CLAIMS, kinds.CLAIM_TEMPLATES, kinds.DEVICE_CLASSES):
            for item in lists.items(resource):
                yield {"kind": resource.kind, "metadata": item.get("metadata"), "spec": item.get("spec")}


def webhooks_config(installation: Installation, given: Config) -> Config | None:
    """`--config` if it has an `injection` section, or else the one that the chart installed."""
    if "injection" in given.model_fields_set:
        return given
    with suppress(ApiError, DocumentError, ValidationError):
        maps = installation.items(kinds.CONFIG_MAPS, WEBHOOKS_CONFIG)
        texts = {text for each in maps if isinstance(text := dig(each, "data", "config.yaml"), str)}
        if len(texts) == 1:
            return Config.model_validate(load_document(texts.pop().encode(errors="replace")))
    return None
