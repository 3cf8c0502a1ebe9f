"""Connects as a kubeconfig says, choosing among its credentials as kubectl does.

The loader of the `kubernetes` package lets the last file's context win, ignores `as`, and runs an exec
plugin for every request in its token's last five minutes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from kubeio.errors import CredentialsError
from kubeio.exec_plugin import shared_plugin
from kubeio.impersonation import Impersonation
from kubeio.kubeconfig_files import User, choose
from kubeio.paths import existing_files
from kubeio.pools import basic_auth, new_pool, pem, tls_context


class Kubeconfig:
    """Each failure is a `CredentialsError` of one line."""

    def __init__(
        self,
        paths: str,
        context: str | None,
        socket_options: Sequence[tuple[int, int, int]],
        acting: Impersonation,
    ) -> None:
        self._paths = paths
        with self._one_line_errors():
            choice = choose(existing_files(paths), context)
            self._cluster = choice.cluster
            self.context = choice.context
            self.host = choice.cluster.server.rstrip("/")
            self.compresses = not choice.cluster.disable_compression
            if not self.host.startswith(("https://", "http://")):
                raise ValueError(f"the cluster's server must start with https://, and is {self.host!r}")
            self.impersonation = _impersonation(choice.user).overridden_by(acting).headers()
            # No credential goes out in the clear.
            self._user = user = choice.user if self.host.startswith("https://") else User()
            self._client_pair = _client_pair(user)
            self.pool = new_pool(choice.cluster, self._client_pair, socket_options)
            self._token = user.token
            if user.auth_provider and not (user.token or user.token_file):
                from kubeio.auth_provider import provider_token

                self._token = provider_token(user.auth_provider)
            has_own = self._token or user.token_file or user.username or self._client_pair
            self._plugin = shared_plugin(user.exec, choice.cluster) if user.exec and not has_own else None
        self.auth_headers()

    def auth_headers(self) -> dict[str, str]:
        """Reads a token file again, and runs the exec plugin again if its credential has expired."""
        with self._one_line_errors():
            if token := (self._plugins_token() or self._files_token() or self._token).strip():
                if not (token.isascii() and token.isprintable()):
                    raise ValueError("its token has a line break, or a character that is not ASCII")
                return {"Authorization": f"Bearer {token}"}
            if self._user.username:
                return {"Authorization": basic_auth(f"{self._user.username}:{self._user.password}")}
            return {}

    def on_refusal(self, authorization: str) -> None:
        if self._plugin:
            self._plugin.forget(authorization.removeprefix("Bearer "))

    def _plugins_token(self) -> str:
        """Also makes new connections present the plugin's certificate, if it gave one."""
        if not self._plugin:
            return ""
        credential = self._plugin.credential()
        if (pair := credential.client_pair) != self._client_pair:
            self.pool.connection_pool_kw["ssl_context"] = tls_context(self._cluster, pair)
            self.pool.clear()
            self._client_pair = pair
        return credential.token or ""

    def _files_token(self) -> str:
        try:
            path = self._user.token_file
            return Path(path).read_text("utf-8", "replace").strip() if path else ""
        except OSError:
            if self._token:
                return ""
            raise

    @contextmanager
    def _one_line_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise CredentialsError(f"cannot use the kubeconfig {self._paths}: {error}") from None


def _client_pair(user: User) -> bytes:
    certificate = pem("client-certificate", user.client_certificate_data, user.client_certificate)
    return certificate and certificate + b"\n" + pem("client-key", user.client_key_data, user.client_key)


def _impersonation(user: User) -> Impersonation:
    return Impersonation(user.as_user, user.as_groups, user.as_uid, user.as_user_extra)
