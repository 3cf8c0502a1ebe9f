"""Which cluster a command talks to."""

from dataclasses import asdict, dataclass

from kubeio.client import Client


@dataclass(frozen=True)
class ClusterTarget:
    kubeconfig: str | None = None
    context: str | None = None

    def client(self) -> Client:
        return Client(self.kubeconfig, self.context, timeout=60)

    @property
    def flags(self) -> list[str]:
        """What points `kubectl` or `gpuwarden` at the same cluster."""
        return [f"--{name}={value}" for name, value in asdict(self).items() if value]
