"""Which cluster a command talks to, and as whom."""

from dataclasses import dataclass

from kubeio.client import Client
from kubeio.impersonation import Impersonation


@dataclass(frozen=True)
class ClusterTarget:
    kubeconfig: str | None = None
    context: str | None = None
    as_user: str = ""
    as_groups: tuple[str, ...] = ()
    request_timeout: float | None = None

    def client(self) -> Client:
        acting = Impersonation(self.as_user, self.as_groups)
        return Client(self.kubeconfig, self.context, timeout=60, acting=acting, limit=self.request_timeout)

    @property
    def flags(self) -> list[str]:
        """What points `kubectl` or `gpuwarden` at the same cluster, as the same user."""
        given = [("kubeconfig", self.kubeconfig), ("context", self.context), ("as", self.as_user)]
        given += [("as-group", group) for group in self.as_groups]
        return [f"--{name}={value}" for name, value in given if value]
