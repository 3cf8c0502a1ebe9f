"""The controller's Deployment, as the chart labels it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pydantic import ValidationError

from gpuconfig.settings.config import Config
from gpuconfig.settings.controller import MODE_LABELS, Mode
from gpuconfig.settings.pools import DeclaredPool
from gpulabels.controller import SELECTOR
from gpuwarden.objects.kinds import DEPLOYMENTS
from gpuwarden.sources.find_installation import Installation
from kubeio.documents import DocumentError, load_document
from kubeio.objects import Json, dig, mapping

CONFIG_ANNOTATION = "gpuwarden.dev/config"


@dataclass(frozen=True)
class Installed:
    namespace: str
    name: str
    modes: Mapping[str, str]
    """The mode in force, by feature."""
    method: str
    """Of its quarantine."""
    is_available: bool
    pools: Sequence[DeclaredPool] = ()

    @property
    def enforces(self) -> bool:
        return Mode.ENFORCE in self.modes.values()

    @property
    def closes(self) -> bool:
        return self.modes["quarantine"] == Mode.ENFORCE

    @property
    def opens(self) -> bool:
        """It removes start-up taints."""
        return self.modes["startup"] == Mode.ENFORCE

    @property
    def rolls(self) -> bool:
        return self.modes["pools"] == Mode.ENFORCE

    @property
    def knows_rollouts(self) -> bool:
        """That of release 0.1.0 would take a rollout's taint for its own, and lift it."""
        return self.modes["pools"] in list(Mode)

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def installed_controllers(installation: Installation) -> Iterator[Installed]:
    """Without one that is scaled to zero, or is being deleted."""
    for each in installation.items(DEPLOYMENTS, SELECTOR):
        metadata, labels = mapping(each, "metadata"), mapping(each, "metadata", "labels")
        if dig(each, "spec", "replicas") != 0 and not metadata.get("deletionTimestamp"):
            config = config_of(each)
            yield Installed(
                str(metadata.get("namespace")),
                str(metadata.get("name")),
                {feature: str(labels.get(key, "unknown")) for feature, key in MODE_LABELS.items()},
                str(dig(config, "controller", "quarantine", "method") or "auto"),
                bool(dig(each, "status", "availableReplicas")),
                _pools_in(config),
            )


def _pools_in(config: object) -> Sequence[DeclaredPool]:
    with suppress(ValidationError):
        return Config.model_validate({"pools": dig(config, "pools")}).pools
    return ()


def config_of(deployment: Json) -> object:
    """What the chart gives the pods of the controller or the webhook. None if it cannot be read."""
    text = dig(deployment, "spec", "template", "metadata", "annotations", CONFIG_ANNOTATION)
    with suppress(DocumentError):
        return load_document(str(text).encode())
    return None
