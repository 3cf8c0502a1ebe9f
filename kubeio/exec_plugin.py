"""Runs a kubeconfig's exec plugin, once for as long as its credential lasts.

A run can take seconds, or open a browser, so all the clients of a process share its result.
"""

import json
import os
import subprocess
import threading
from base64 import b64encode
from datetime import UTC, datetime
from functools import cache
from typing import Annotated, Literal

import msgspec

from kubeio.kubeconfig_files import ClusterEntry, Exec
from kubeio.logs import shorten
from kubeio.objects import Json
from kubeio.pools import authority

_CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"


class Credential(msgspec.Struct, rename="camel", frozen=True):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: Annotated[datetime, msgspec.Meta(tz=True)] | None = None

    @property
    def client_pair(self) -> bytes:
        certificate = self.client_certificate_data
        return f"{certificate}\n{self.client_key_data}".encode() if certificate else b""

    @property
    def has_expired(self) -> bool:
        return self.expiration_timestamp is not None and self.expiration_timestamp <= datetime.now(UTC)


class _Output(msgspec.Struct, rename="camel"):
    api_version: str
    kind: Literal["ExecCredential"]
    status: Credential


class ExecPlugin:
    def __init__(self, config: Exec, cluster: ClusterEntry) -> None:
        self._config = config
        self._cluster = cluster
        self._turn = threading.Lock()
        self._credential: Credential | None = None

    def credential(self) -> Credential:
        """Raises `ValueError`."""
        with self._turn:
            if self._credential is None or self._credential.has_expired:
                try:
                    self._credential = self._parse(self._run())
                except (OSError, ValueError) as error:
                    hint = self._config.install_hint if isinstance(error, FileNotFoundError) else ""
                    raise ValueError(f"its exec plugin failed: {error} {hint}") from None
            return self._credential

    def forget(self, token: str) -> None:
        """The server refused `token`. Another thread may have replaced it already."""
        with self._turn:
            if self._credential and (self._credential.token or "").strip() == token:
                self._credential = None

    def _run(self) -> bytes:
        config = self._config
        is_interactive = config.interactive_mode != "Never" and os.isatty(0)
        if config.interactive_mode == "Always" and not is_interactive:
            raise ValueError("its interactiveMode is Always, and standard input is not a terminal")
        spec: Json = {"interactive": is_interactive}
        if config.provide_cluster_info:
            spec["cluster"] = _described(self._cluster)
        info = json.dumps({"apiVersion": config.api_version, "kind": "ExecCredential", "spec": spec})
        variables = {variable.name: variable.value for variable in config.env}
        done = subprocess.run(
            [config.command, *config.args],
            env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": info},
            stdin=None if is_interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            # A person must see a prompt or a login address while the plugin waits.
            stderr=None if any(map(os.isatty, (0, 1, 2))) else subprocess.PIPE,
        )
        if done.returncode and done.stderr is None:
            raise ValueError("see its message above")
        if done.returncode:
            said = shorten(done.stderr.decode(errors="replace"), 2000)
            raise ValueError(f"process returned {done.returncode}. {said}")
        return done.stdout

    def _parse(self, printed: bytes) -> Credential:
        try:
            output = msgspec.json.decode(printed, type=_Output)
        except ValueError as error:
            raise ValueError(f"failed to decode process output: {error}") from None
        if output.api_version != self._config.api_version:
            raise ValueError(f"it speaks {output.api_version}, and not {self._config.api_version}")
        if not output.status.token and not output.status.client_certificate_data:
            raise ValueError("missing token or clientCertificateData in its output")
        return output.status


def shared_plugin(config: Exec, cluster: ClusterEntry) -> ExecPlugin:
    with _registry:
        return _plugin(msgspec.json.encode((config, cluster)))


_registry = threading.Lock()


@cache
def _plugin(settings: bytes) -> ExecPlugin:
    return ExecPlugin(*msgspec.json.decode(settings, type=tuple[Exec, ClusterEntry]))


def _described(cluster: ClusterEntry) -> Json:
    extensions = {each.get("name"): each.get("extension") for each in cluster.extensions}
    fields = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": b64encode(authority(cluster)).decode(),
        "proxy-url": cluster.proxy_url,
        "disable-compression": cluster.disable_compression,
    }
    return {name: value for name, value in fields.items() if value} | {
        "config": extensions.get(_CLUSTER_EXTENSION)
    }
