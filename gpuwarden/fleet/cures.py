"""The commands that cure findings, quoted for a shell and aimed at the cluster that was looked at."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from gpuwarden.fleet.target import Target
from webhook.policy.catalog import ClusterPolicy


@dataclass(frozen=True)
class Cures:
    namespace: str
    target: Target
    given_namespace: str | None = None

    def kubectl(self, *arguments: str) -> str:
        return shlex.join(["kubectl", *self.target.flags, *arguments])

    def gpuwarden(self, *arguments: str) -> str:
        namespace = [f"--operator-namespace={self.given_namespace}"] if self.given_namespace else []
        return shlex.join(["gpuwarden", *arguments, *self.target.flags, *namespace])

    def relabel(self, node: str, patch: Mapping[str, str | None]) -> str:
        changes = [f"{key}-" if value is None else f"{key}={value}" for key, value in patch.items()]
        return self.kubectl("label", "node", node, "--overwrite", *changes)

    def restart(self, account: str, node: str) -> str:
        """By account, because not every manager's pod has an `app` label."""
        selector = f"--field-selector=spec.nodeName={node},spec.serviceAccountName={account}"
        return self.kubectl("delete", "pod", "-n", self.namespace, selector)

    def mixed_strategy(self, policy: ClusterPolicy | None) -> str:
        name = policy.name if policy else "cluster-policy"
        patch = '{"spec":{"mig":{"strategy":"mixed"}}}'
        return self.kubectl("patch", "clusterpolicies.nvidia.com", name, "--type=merge", "-p", patch)
