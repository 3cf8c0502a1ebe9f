"""What the webhook knows when it injects, as far as an audit can find it out."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cache

from pydantic import ValidationError

from gpuconfig.settings.config import Config
from gpuwarden.objects import kinds
from gpuwarden.objects.kinds import Source
from kubeio.documents import DocumentError, load_document
from kubeio.errors import ApiError
from kubeio.objects import Json, dig
from webhook.inject.bounds import Bounds
from webhook.inject.claims import Find, finder_among
from webhook.inject.preflight import OPTED_IN, PREFLIGHT_KEY
from webhook.inject.quantity import QuantityError

_WEBHOOKS_CONFIG = "app.kubernetes.io/name=gpuwarden,app.kubernetes.io/component=webhook"

IfAllowed = Callable[[str], AbstractContextManager[None]]


@dataclass(frozen=True)
class InjectionFacts:
    config: Config | None
    """The webhook's, or None if it was not found."""
    opted_in: Collection[str] = ()
    """The namespaces that ask for preflight."""
    limit_ranges: dict[str, list[Bounds]] = field(default_factory=dict)
    find: Find | None = None
    other_namespaces: Collection[str] = ()
    """More namespaces whose pods are at hand."""

    def bounds(self, namespace: str) -> Bounds:
        return Bounds.strictest(self.limit_ranges.get(namespace, ()))


def read_injection_facts(source: Source, given: Config, if_allowed: IfAllowed) -> InjectionFacts:
    opted_in: list[str] = []
    limit_ranges: dict[str, list[Bounds]] = {}
    with if_allowed("preflight"):
        labelled = source.items(kinds.NAMESPACES, labels=f"{PREFLIGHT_KEY}={OPTED_IN}")
        opted_in = sorted(str(dig(each, "metadata", "name")) for each in labelled)
    with if_allowed("whether a LimitRange rules preflight out"):
        for each in source.items(kinds.LIMIT_RANGES) if opted_in else ():
            with suppress(QuantityError, AttributeError, TypeError):
                limit_ranges.setdefault(str(dig(each, "metadata", "namespace")), []).append(Bounds.of(each))

    def claims() -> Iterator[Json]:
        with if_allowed("whether pods with claims missed their preflight"):
            for resource in (kinds.CLAIMS, kinds.CLAIM_TEMPLATES, kinds.DEVICE_CLASSES):
                for item in source.items(resource):
                    yield {"kind": resource.kind, "metadata": item.get("metadata"), "spec": item.get("spec")}

    finder = cache(lambda: finder_among(claims()))
    saved = () if source.is_live else source.items(kinds.PODS)
    return InjectionFacts(
        _webhooks_config(source, given),
        opted_in,
        limit_ranges,
        lambda kind, namespace, name: finder()(kind, namespace, name),
        sorted({name for pod in saved if isinstance(name := dig(pod, "metadata", "namespace"), str)}),
    )


def _webhooks_config(source: Source, given: Config) -> Config | None:
    """`--config` if it has an `injection` section, or else the one that the chart installed."""
    if "injection" in given.model_fields_set:
        return given
    with suppress(ApiError, DocumentError, ValidationError):
        maps = source.items(kinds.CONFIG_MAPS, labels=_WEBHOOKS_CONFIG)
        texts = {text for each in maps if isinstance(text := dig(each, "data", "config.yaml"), str)}
        if len(texts) == 1:
            return Config.model_validate(load_document(texts.pop().encode(errors="replace")))
    return None
