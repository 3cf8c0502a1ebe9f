"""Reads the DRA objects that a pod names, within a deadline.

They are not watched: a cluster has a claim for each such pod, and a template is often created only a moment
before its pod.
"""

import time
from functools import partial

from kubeio.client import Client
from kubeio.errors import ApiError, KubeError
from kubeio.logs import shown
from kubeio.objects import Json, dig
from webhook.inject.claims import CLAIM, DEVICE_CLASS, TEMPLATE, Find, UnresolvedError
from webhook.watches.following import OBJECT_NAME, TimedReads, client_or_none

_GROUP = "/apis/resource.k8s.io"
_PLURALS = {CLAIM: "resourceclaims", TEMPLATE: "resourceclaimtemplates", DEVICE_CLASS: "deviceclasses"}
# The API server validates the pod only after we have answered, and its names go into a path.


class ClaimReader:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._client: Client | None = None
        self._version: str | None = None
        self._readers = TimedReads("claims")

    def start(self) -> None:
        """Call it after the fork."""
        self._client = client_or_none("pods that claim GPUs through DRA get no preflight", self._seconds)

    def finder(self) -> Find:
        """All of its reads together end within the deadline."""
        return partial(self._find, time.monotonic() + self._seconds)

    def _find(self, deadline: float, kind: str, namespace: str, name: str) -> Json:
        subject = f"the {kind} {shown(name)}"
        if self._client is None:
            raise UnresolvedError(f"gpuwarden has no access to the API server, to read {subject}")
        if not all(map(OBJECT_NAME.fullmatch, (name, namespace or name))):
            raise UnresolvedError(f"{subject} has no valid name")
        late = UnresolvedError(f"{subject} could not be read within {self._seconds:g} s")
        if (left := deadline - time.monotonic()) <= 0:
            raise late
        try:
            return self._readers.within(left, partial(self._read, self._client, kind, namespace, name))
        except TimeoutError:
            raise late from None
        except KubeError as error:
            status = error.status if isinstance(error, ApiError) else None
            reasons = {403: f"gpuwarden may not read {subject}", 404: f"{subject} does not exist yet"}
            raise UnresolvedError(
                reasons.get(status or 0, f"{subject} could not be read: {error}")
            ) from error

    def _read(self, client: Client, kind: str, namespace: str, name: str) -> Json:
        version = self._version = self._version or dig(client.get(_GROUP), "preferredVersion", "version")
        scope = f"/namespaces/{namespace}" if namespace else ""
        try:
            return client.get(f"{_GROUP}/{version}{scope}/{_PLURALS[kind]}/{name}")
        except ApiError:
            self._version = None  # An upgrade of the cluster may have retired it.
            raise
