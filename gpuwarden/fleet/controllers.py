"""The controller's Deployment, as the chart labels it."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpulabels.controller import QUARANTINE_MODE_LABEL, SELECTOR, STARTUP_MODE_LABEL
from gpuwarden.fleet.resources import DEPLOYMENTS, Source
from kubeio.objects import dig, mapping
from webhook.controller_settings import Mode


@dataclass(frozen=True)
class Installed:
    namespace: str
    name: str
    closes: bool
    """Its quarantine is enforced."""
    opens: bool
    """It removes start-up taints."""
    is_available: bool
    config: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def installed_controllers(source: Source) -> Iterator[Installed]:
    """Without one that is scaled to zero, or is being deleted."""
    for each in source.items(DEPLOYMENTS, labels=SELECTOR):
        metadata, labels = mapping(each, "metadata"), mapping(each, "metadata", "labels")
        if dig(each, "spec", "replicas") != 0 and not metadata.get("deletionTimestamp"):
            yield Installed(
                str(metadata.get("namespace")),
                str(metadata.get("name")),
                labels.get(QUARANTINE_MODE_LABEL) == Mode.ENFORCE,
                labels.get(STARTUP_MODE_LABEL) == Mode.ENFORCE,
                bool(dig(each, "status", "availableReplicas")),
                str(dig(each, "spec", "template", "metadata", "annotations", "gpuwarden.dev/config") or ""),
            )
