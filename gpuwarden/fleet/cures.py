"""The commands that cure findings, quoted for a shell and aimed at the cluster that was looked at."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from gpuwarden.objects.pod import OperandPod
from gpuwarden.objects.pod_status import Symptom


class Aim(Protocol):
    @property
    def flags(self) -> list[str]:
        """What points `kubectl` or `gpuwarden` at the cluster."""


@dataclass(frozen=True)
class Cures:
    namespace: str
    target: Aim | None = None
    given_namespace: str | None = None

    @property
    def _flags(self) -> list[str]:
        return self.target.flags if self.target else []

    def kubectl(self, *arguments: str) -> str:
        return shlex.join(["kubectl", *self._flags, *arguments])

    def gpuwarden(self, *arguments: str) -> str:
        namespace = [f"--operator-namespace={self.given_namespace}"] if self.given_namespace else []
        return shlex.join(["gpuwarden", *arguments, *self._flags, *namespace])

    def relabel(self, node: str, patch: Mapping[str, str | None]) -> str:
        changes = [f"{key}-" if value is None else f"{key}={value}" for key, value in patch.items()]
        return self.kubectl("label", "node", node, "--overwrite", *changes)

    def restart(self, account: str, node: str) -> str:
        """By account, because not every manager's pod has an `app` label."""
        selector = f"--field-selector=spec.nodeName={node},spec.serviceAccountName={account}"
        return self.kubectl("delete", "pod", "-n", self.namespace, selector)

    def look_at(self, pod: OperandPod) -> str:
        """Its log if the container in trouble has run, and otherwise its events."""
        if (trouble := pod.trouble) and trouble.has_log:
            previous = ["--previous"] if trouble.symptom is Symptom.CRASH_LOOP and trouble.restarts else []
            return self.kubectl("logs", "-n", self.namespace, pod.name, "-c", trouble.container, *previous)
        return self.kubectl("describe", "pod", "-n", self.namespace, pod.name)
