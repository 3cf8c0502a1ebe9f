"""Reads a kubeconfig with the `kubernetes` package, and turns each way in which that fails into one line."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import urllib3
from kubernetes import client, config
from kubernetes.client.rest import RESTClientObject

from kubeio.errors import CredentialsError

# The loader names an entry by printing all of it, with its token or key.
_PRINTED_ENTRY = re.compile(r"/\{.*\}")
# The loader's own mishap at a terminal, where the plugin has already said what is wrong.
_NO_CAPTURED_STDERR = "'NoneType' object has no attribute 'strip'"


class _ExecPluginError(Exception):
    pass


def _raise_exec_failure(record: logging.LogRecord) -> bool:
    """The loader only logs that a plugin has failed, and would go on as the anonymous user."""
    if record.funcName == "_load_from_exec_plugin":
        cause = record.getMessage().replace(_NO_CAPTURED_STDERR, "see its message above")
        raise _ExecPluginError(cause.removeprefix("exec: "))
    return True


logging.getLogger().addFilter(_raise_exec_failure)


class Kubeconfig:
    def __init__(
        self, paths: str, context: str | None, socket_options: Sequence[tuple[int, int, int]]
    ) -> None:
        self._paths = paths
        self._settings = client.Configuration()
        self._settings.socket_options = socket_options
        self._settings.host = ""
        with self._one_line_errors():
            config.load_kube_config(paths, context, self._settings, persist_config=False)
            self.context = context or str(config.list_kube_config_contexts(paths)[1]["name"])
            self.host = str(self._settings.host)
            # Else the token would go to localhost, or out in the clear.
            if not self.host.startswith(("https://", "http://")):
                raise ValueError(f"the cluster's server must start with https://, and is {self.host!r}")
            self.pool: urllib3.PoolManager = RESTClientObject(self._settings).pool_manager

    def auth_headers(self) -> dict[str, str]:
        """Runs the exec plugin again if its token has expired."""
        with self._one_line_errors():
            settings = self._settings.auth_settings().values()
            headers = {setting["key"]: setting["value"].strip() for setting in settings if setting["value"]}
            if not all(value.isascii() and value.isprintable() for value in headers.values()):
                raise ValueError("its token has a line break, or a character that is not ASCII")
            return headers

    @contextmanager
    def _one_line_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The loader lets through whatever a malformed file provokes.
            cause = _PRINTED_ENTRY.sub("", str(error))
            if isinstance(error, _ExecPluginError):
                cause = f"its exec plugin failed: {cause}"
            raise CredentialsError(f"cannot use the kubeconfig {self._paths}: {cause}") from None
