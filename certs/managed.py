"""Serves a leaf of this replica's own, under the CA that all replicas share."""

import logging
import ssl
import threading
import time
from datetime import UTC, datetime
from functools import partial

from certs.bundles import COLLECTIONS
from certs.issuing import KeyPair, is_due, is_valid, new_authority, new_leaf
from certs.lifetimes import Lifetimes
from certs.rotation import choose_issuer, is_published
from certs.serving import Serving
from certs.shared_ca import Names, SharedCa
from kubeio.client import Client
from kubeio.errors import KubeError
from kubeio.stored import NewerFormatError
from kubeio.tasks import supervise
from kubeio.watch import Interrupted, list_and_watch

log = logging.getLogger(__name__)

# Each tick checks deadlines against the wall clock, since a timer stands still while a machine sleeps.
_TICK = 0.5
_RETRY_TICKS = 4
_API_TIMEOUT = 8.0
# Until the first pass ends, the worker answers no probe, and gunicorn's own timeout has not begun.
_FIRST_PASS_SECONDS = 8.0


class ManagedCertificates:
    def __init__(self, names: Names, lifetimes: Lifetimes) -> None:
        self._names = names
        self._lifetimes = lifetimes
        self._changed = threading.Event()
        self._has_passed = threading.Event()
        self._issuer: KeyPair | None = None
        self._was_trusted = False
        self._failure = ""
        # Trusted by no one. It lets the kubelet's probes through while the replica waits for the CA.
        now = datetime.now(UTC)
        self._serving = self._issue(new_authority(now, lifetimes.leaf), now)

    def start(self) -> None:
        client = Client(timeout=_API_TIMEOUT)
        self._ca = SharedCa(client, self._names, self._lifetimes)
        supervise("ca", self._keep_in_step)
        # Before any call is accepted: a worker that is started again is already behind the Service.
        # A request's timeout bounds neither a name lookup, nor a trickling answer, nor several requests.
        if not self._has_passed.wait(_FIRST_PASS_SECONDS):
            self._fail(f"the first pass has not ended within {_FIRST_PASS_SECONDS:g} s; it goes on meanwhile")
        self._renew_leaf(datetime.now(UTC))
        watched = {self._names.secrets: self._names.secret}
        watched |= dict.fromkeys(COLLECTIONS, self._names.configuration)
        for path, name in watched.items():
            supervise(path.rpartition("/")[2], partial(self._watch, client, path, name))
        # Apart from the CA's thread, so that a slow API server cannot make a leaf run out.
        supervise("leaf", self._keep_leaf_fresh)

    def context(self) -> ssl.SSLContext:
        return self._serving.context

    def is_ready(self) -> bool:
        """Stays true if the API server is lost later, since the certificate is as good as before."""
        return self._was_trusted and is_valid(self._serving.cert, datetime.now(UTC))

    def _watch(self, client: Client, path: str, name: str) -> None:
        selector = {"fieldSelector": f"metadata.name={name}"}
        for event in list_and_watch(client, path, selector, metadata_only=True):
            if not isinstance(event, Interrupted):
                self._changed.set()

    def _keep_in_step(self) -> None:
        self._sync()
        self._has_passed.set()
        while True:
            changed = self._changed.wait(_TICK * _RETRY_TICKS if self._failure else _TICK)
            if changed or self._failure or self._ca.has_step_due(datetime.now(UTC)):
                self._changed.clear()
                self._sync()
                # Bounds our writes when a controller undoes each of them.
                time.sleep(_TICK)

    def _sync(self) -> None:
        try:
            self._ca.sync(datetime.now(UTC))
        except NewerFormatError as error:
            self._fail(
                f"the Secret {self._names.namespace}/{self._names.secret} is left alone, as {error}; "
                "run the newer release, or delete the Secret to start a new CA"
            )
        except KubeError as error:
            self._fail(str(error))
        except Exception as error:  # A new worker would meet the same bug, without a good leaf.
            self._fail(f"internal error: {error!r}")
        else:
            self._failure = ""

    def _fail(self, cause: str) -> None:
        if cause != self._failure:
            log.error("cannot keep the CA current", extra={"cause": cause})
        self._failure = cause

    def _keep_leaf_fresh(self) -> None:
        while True:
            time.sleep(_TICK)
            try:
                self._renew_leaf(datetime.now(UTC))
            except OSError as error:
                self._fail(f"cannot load a new certificate: {error}")

    def _renew_leaf(self, now: datetime) -> None:
        issuer = choose_issuer(self._ca.state, self._issuer)
        if not issuer or not is_valid(issuer.cert, now):
            return
        cert = self._serving.cert
        can_last_longer = (
            not is_valid(cert, now) or cert.not_valid_after_utc < issuer.cert.not_valid_after_utc
        )
        if issuer != self._issuer or (can_last_longer and is_due(cert, now, self._lifetimes.leaf)):
            self._serving, self._issuer = self._issue(issuer, now), issuer
            self._serving.announce()
        self._was_trusted = self._was_trusted or is_published(issuer.cert, self._ca.published)

    def _issue(self, issuer: KeyPair, now: datetime) -> Serving:
        leaf = new_leaf(issuer, [self._names.host], now, self._lifetimes.leaf)
        return Serving.of([leaf.cert], leaf.key)
