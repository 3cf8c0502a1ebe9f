"""Carries the rotation out on the cluster. Every replica does, and optimistic locks make them agree."""

import logging
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from certs import secret_format
from certs.bundles import Configuration, publish, read_configurations
from certs.issuing import new_authority
from certs.lifetimes import Lifetimes
from certs.rotation import CaState, Published, advance, recovered
from kubeio.client import Client
from kubeio.errors import ApiError
from kubeio.objects import Json

log = logging.getLogger(__name__)

ROTATE_ANNOTATION = "gpuwarden.dev/rotate"
_REVOKE = "revoke"
_ATTEMPTS = 8


@dataclass(frozen=True)
class Names:
    namespace: str
    secret: str
    service: str
    configuration: str

    @property
    def secrets(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/secrets"

    @property
    def host(self) -> str:
        """The name that the API server checks, whichever address it dials."""
        return f"{self.service}.{self.namespace}.svc"


class SharedCa:
    """`state` and `published` are the last ones seen, and outlast a `sync` that fails halfway."""

    def __init__(self, client: Client, names: Names, lifetimes: Lifetimes) -> None:
        self._client = client
        self._names = names
        self._lifetimes = lifetimes
        self.state = CaState()
        self.published: Published = ()

    def has_step_due(self, now: datetime) -> bool:
        return self._advance(self.state, now) != self.state

    def sync(self, now: datetime) -> None:
        """Takes every step that is due. Raises `KubeError` or `NewerFormatError`."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                if not self._step(now):
                    return
            except ApiError as error:
                if error.status != 409 or not attempts_left:
                    raise

    def _step(self, now: datetime) -> bool:
        """Whether anything was written, which may make another step due."""
        # In this order. A bundle that another replica writes from a later state than the one read here
        # also comes after these configurations, so our write conflicts and cannot take a new CA out again.
        configurations = read_configurations(self._client, self._names.configuration)
        secret = self._client.find(f"{self._names.secrets}/{self._names.secret}")
        self.published = [bundle for found in configurations for bundle in found.published()]

        stored = self._stored(secret)
        request = secret["metadata"].get("annotations", {}).pop(ROTATE_ANNOTATION, None) if secret else None
        start = CaState() if request == _REVOKE else stored or recovered(self.published)
        state = self._advance(start, now, forced=request is not None)
        if changed := state != stored or request is not None:
            self._store(secret, state)
        self.state = state
        return self._publish(configurations) or changed

    def _advance(self, state: CaState, now: datetime, *, forced: bool = False) -> CaState:
        create = partial(new_authority, now, self._lifetimes.authority)
        return advance(state, self.published, now, self._lifetimes, create, forced=forced)

    def _stored(self, secret: Json | None) -> CaState | None:
        try:
            return secret_format.decode(secret.get("data") or {}) if secret else None
        except secret_format.CorruptError as error:
            log.warning("the CA's Secret is unusable; starting a new CA", extra={"cause": str(error)})
            return None

    def _store(self, secret: Json | None, state: CaState) -> None:
        data = secret_format.encode(state)
        if secret:
            path = f"{self._names.secrets}/{self._names.secret}"
            self._client.replace(path, {**secret, "data": {**(secret.get("data") or {}), **data}})
        else:
            metadata = {"name": self._names.secret, "labels": {"app.kubernetes.io/managed-by": "gpuwarden"}}
            self._client.create(self._names.secrets, {"metadata": metadata, "data": data})
        roles = {
            "signer": state.signer and state.signer.cert.subject.rfc4514_string(),
            "successor": state.successor and state.successor.pair.cert.subject.rfc4514_string(),
            "retired": len(state.retired),
        }
        log.info("stored the CA's state", extra=roles)

    def _publish(self, configurations: list[Configuration]) -> bool:
        written = False
        for configuration in configurations:
            if publish(self._client, configuration, self.state.bundle):
                log.info("published caBundle", extra={"path": configuration.path})
                written = True
        return written
