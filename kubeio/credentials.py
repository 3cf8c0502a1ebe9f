"""Finds the API server and the credentials for it, in kubectl's order.

A pod's account is two files, so the processes on every node do not import the readers of a kubeconfig.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import urllib3

from kubeio.errors import CredentialsError
from kubeio.impersonation import NOBODY, Impersonation
from kubeio.paths import existing_files

SocketOptions = Sequence[tuple[int, int, int]]

_HOME_KUBECONFIG = "~/.kube/config"
_POD_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_KEPT_CONNECTIONS = 8


@dataclass(frozen=True)
class Connection:
    host: str
    pool: urllib3.PoolManager
    auth_headers: Callable[[], dict[str, str]]
    context: str = ""
    # Pairs, because a header such as Impersonate-Group may come several times.
    impersonation: Sequence[tuple[str, str]] = ()
    compresses: bool = True
    # Told the Authorization header that got a 401.
    on_refusal: Callable[[str], None] = lambda _authorization: None


def connect(
    kubeconfig: str | None, context: str | None, socket_options: SocketOptions, acting: Impersonation = NOBODY
) -> Connection:
    """Uses the given kubeconfig, else `KUBECONFIG`, else the one at home, else the pod's account."""
    named = kubeconfig or os.environ.get("KUBECONFIG")
    paths = named or _HOME_KUBECONFIG
    if existing_files(paths):
        return _from_kubeconfig(paths, context, socket_options, acting)
    if named or not os.environ.get("KUBERNETES_SERVICE_HOST"):
        raise CredentialsError(f"no kubeconfig at {paths}; set KUBECONFIG to one that exists")
    return _from_pod_account(socket_options, acting)


def _from_kubeconfig(
    paths: str, context: str | None, socket_options: SocketOptions, acting: Impersonation
) -> Connection:
    from kubeio.kubeconfig import Kubeconfig

    found = Kubeconfig(paths, context, socket_options, acting)
    return Connection(
        found.host,
        found.pool,
        found.auth_headers,
        found.context,
        found.impersonation,
        found.compresses,
        found.on_refusal,
    )


def _from_pod_account(socket_options: SocketOptions, acting: Impersonation) -> Connection:
    def auth_headers() -> dict[str, str]:
        """Read for each request, because the kubelet rotates the token."""
        try:
            return {"Authorization": f"Bearer {(_POD_ACCOUNT / 'token').read_text().strip()}"}
        except OSError as error:
            raise CredentialsError(f"cannot use the pod's service account: {error}") from error

    auth_headers()
    address = os.environ["KUBERNETES_SERVICE_HOST"]
    port = os.environ.get("KUBERNETES_SERVICE_PORT") or "443"
    host = f"https://[{address}]:{port}" if ":" in address else f"https://{address}:{port}"
    pool = urllib3.PoolManager(
        ca_certs=str(_POD_ACCOUNT / "ca.crt"), socket_options=socket_options, maxsize=_KEPT_CONNECTIONS
    )
    try:
        return Connection(host, pool, auth_headers, impersonation=acting.headers())
    except ValueError as error:
        raise CredentialsError(f"cannot use the pod's service account: {error}") from None
