"""What the kubelet gives a container, for processes that run without one."""

import functools
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from dev.control_plane import ControlPlane
from kubeio.objects import Json

# What the operator grants the accounts of the device plugin and its validator.
READ_NODES: Json = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list", "watch"]}

_UNSHARE = ("unshare", "--user", "--map-root-user", "--mount")
_MOUNT_ACCOUNT = """
mount -t tmpfs none /var/run && mkdir -p /var/run/secrets/kubernetes.io &&
ln -s "$0" /var/run/secrets/kubernetes.io/serviceaccount && exec "$@"
"""


def deliver(volume: Path, files: Mapping[str, str]) -> None:
    """Writes a ConfigMap or token volume in the kubelet's steps, around a swap of `..data`."""
    volume.mkdir(exist_ok=True)
    data = volume / "..data"
    previous = data.resolve() if data.exists() else None
    version = Path(tempfile.mkdtemp(prefix="..", dir=volume))
    for name, text in files.items():
        (version / name).write_text(text)
    (volume / "..data_tmp").symlink_to(version.name)
    (volume / "..data_tmp").replace(data)
    for name in files:
        if not (volume / name).is_symlink():
            (volume / name).symlink_to(f"..data/{name}")
    if previous:
        for name in {path.name for path in previous.iterdir()} - set(files):
            (volume / name).unlink()
        shutil.rmtree(previous)


@functools.cache
def has_namespaces() -> bool:
    """Whether this user may make the Linux namespaces that `unshared` needs."""
    probe = unshared(["true"], "--net", "--pid", "--fork", "--mount-proc")
    return bool(shutil.which("unshare")) and subprocess.run(probe, capture_output=True).returncode == 0


def unshared(command: Sequence[str | Path], *flags: str) -> list[str]:
    """The command with mounts of its own, and the other namespaces that `flags` name."""
    return [*_UNSHARE, *flags, *map(str, command)]


class PodAccount:
    """In-cluster access: run `wrap(command)` with `env`."""

    def __init__(self, plane: ControlPlane, volume: Path, token: str) -> None:
        self._volume = volume
        self._ca = plane.pki.ca.read_text()
        self.env = {
            "KUBECONFIG": "",
            "HOME": str(volume),
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(plane.port),
        }
        self.rotate(token)

    def rotate(self, token: str) -> None:
        deliver(self._volume, {"token": token, "ca.crt": self._ca})

    def wrap(self, command: Sequence[str | Path]) -> list[str]:
        return unshared(["sh", "-c", _MOUNT_ACCOUNT, self._volume, *command])
