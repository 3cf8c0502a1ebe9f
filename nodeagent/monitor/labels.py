"""Which labels the agent publishes, and how it shares `nvidia.com/` with other writers. No I/O."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field

from gpulabels import agent, keys
from gpulabels.keys import Labels
from kubeio.objects import Json, mapping
from nodeagent.gpus.signals import GpuVerdict

_HEALTHY_VALUES = {GpuVerdict.HEALTHY: "true", GpuVerdict.NOT_READY: "unknown", GpuVerdict.FAILED: "false"}
_GFD_SIGNS = {keys.GPU_PRODUCT, "nvidia.com/gfd.timestamp"}
# On a node without `mig.config`, either makes the operator set `all-disabled`, which removes MIG instances.
_MIG_TRIGGERS = (keys.MIG_CAPABLE, keys.GPU_PRODUCT)


@dataclass(frozen=True)
class Description:
    """The labels that the latest probe calls for. An incomplete one can only fill gaps."""

    labels: Labels = field(default_factory=dict)
    complete: bool = False


@dataclass
class GfdWatch:
    """Whether the `nvidia.com/` set is free to publish."""

    wait: float
    active: bool = False
    gone_at: float | None = None

    def observe(self, annotations: Mapping[str, str], paused: bool, now: float) -> None:
        listed = not _GFD_SIGNS.isdisjoint(agent.nfd_keys(annotations))
        # A pause takes GFD's pod, and so its labels, away for longer than we wait.
        was_active, self.active = self.active, listed or (paused and not self.is_free)
        if self.active:
            self.gone_at = None
        elif was_active:
            self.gone_at = now
        elif self.gone_at is not None and now - self.gone_at >= self.wait:
            self.gone_at = None

    @property
    def is_free(self) -> bool:
        return not self.active and self.gone_at is None


@dataclass
class Published:
    """The latest values that we gave GFD's keys, to tell an edit on a Node that has no `managedFields`."""

    values: dict[str, tuple[str, ...]]

    def remember(self, wanted: Labels) -> None:
        for key, value in wanted.items():
            if key.startswith(keys.NVIDIA_PREFIX) and value not in (known := self.values.get(key, ())):
                self.values[key] = (*known[-2:], value)  # A write of the latest may yet fail.

    def edited_keys(self, metadata: Json) -> set[str]:
        if metadata.get("managedFields"):
            return agent.edited_keys(metadata)
        labels = mapping(metadata, "labels")
        return {key for key, ours in self.values.items() if key in labels and labels[key] not in ours}


def wanted_labels(
    labels: Labels,
    annotations: Mapping[str, str],
    verdict: GpuVerdict | None,
    description: Description,
    publish_gfd: bool,
    failure_id: Callable[[], str] | None = None,
    edited: Set[str] = frozenset(),
) -> dict[str, str]:
    """Every label that should be ours. A key that is ours now and absent here is to be removed."""
    owned = agent.owned_keys(annotations) - edited
    present = {key: value for key, value in labels.items() if key in owned}
    wanted = dict(description.labels) if description.complete else {**description.labels, **present}
    if health := _HEALTHY_VALUES[verdict] if verdict else present.get(agent.HEALTHY_LABEL):
        wanted[agent.HEALTHY_LABEL] = health
    wanted.pop(agent.FAILURE_LABEL, None)
    if failure_id and health == _HEALTHY_VALUES[GpuVerdict.FAILED]:
        wanted[agent.FAILURE_LABEL] = failure_id()

    barred = agent.nfd_keys(annotations) | (labels.keys() - owned)
    if not publish_gfd:
        barred |= {key for key in wanted if key.startswith(keys.NVIDIA_PREFIX)}
    if _operator_manages(labels) and not labels.get(keys.MIG_CONFIG):
        barred.update(_MIG_TRIGGERS)
    return {key: value for key, value in wanted.items() if key not in barred}


def _operator_manages(labels: Labels) -> bool:
    return keys.GPU_PRESENT in labels or any(map(keys.is_deploy_key, labels))
