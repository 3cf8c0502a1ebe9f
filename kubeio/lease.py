"""Leader election on one Lease, by this process's monotonic clock alone.

A holder counts its time from before it sent its last accepted write, and gives up after `renew_deadline`.
A rival counts from after it first read that write, and takes over after the longer `duration`. So the two
never overlap, whatever their wall clocks say and however late an answer comes.
"""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime

from kubeio.client import Client
from kubeio.errors import ApiError, KubeError
from kubeio.objects import Json, mapping
from kubeio.tasks import end_process, supervise
from kubeio.updates import patch_locked, update_locked

log = logging.getLogger(__name__)


class Lease:
    """Needs `get` and `patch` on the one Lease, and `create` unless it exists. Any thread may ask it."""

    def __init__(
        self,
        client: Client,
        namespace: str,
        name: str,
        identity: str,
        *,
        duration: float = 15.0,
        renew_deadline: float = 10.0,
        interval: float = 2.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if not 0 < interval < renew_deadline < duration:
            raise ValueError("a lease needs 0 < interval < renew_deadline < duration")
        # A request that hangs must leave time for another, on a new connection.
        self._client = client.with_timeout(renew_deadline / 3)
        self._collection = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._name = name
        self._path = f"{self._collection}/{name}"
        # Two processes that are given one name must not take each other's hold for their own.
        self.identity = f"{identity}_{secrets.token_hex(4)}"
        self._duration, self._renew_deadline, self._interval = duration, renew_deadline, interval
        self._clock = clock
        self._term, self._held_until = 0, -math.inf
        self._state = threading.Lock()
        self._seen: Json | None = None
        self._free_at = -math.inf
        self._rivals_duration = 0.0
        self._last_failure = ""
        self._stopped = threading.Event()
        self._task: threading.Thread | None = None

    @property
    def term(self) -> int | None:
        """None unless this process leads. Another number says that someone else may have led in between."""
        with self._state:
            return self._term if self._clock() < self._held_until and not self._stopped.is_set() else None

    @property
    def is_leader(self) -> bool:
        """Needs no request, so it turns false on time while the server hangs. Ask before each write."""
        return self.term is not None

    def start(self) -> None:
        """Campaigns, and renews, in the background until `stop`."""
        self._task = supervise("lease", self._campaign, self._end_unless_stopped)

    def stop(self, timeout: float = 5.0) -> None:
        """Stops leading at once, and waits up to `timeout` for the release. Finish your writes first."""
        self._stopped.set()
        if self._task:
            self._task.join(timeout)
        else:
            self._release()

    def step(self) -> None:
        """One try to take or renew the Lease. Raises `KubeError`."""
        found = self._client.find(self._path)
        spec = mapping(found, "spec")
        if spec.get("holderIdentity") != self.identity and not self._is_free(found):
            self._hold_until(-math.inf)
            return
        sent = self._clock()
        if self._write(found, self._claim(spec)):
            self._seen, self._rivals_duration = None, 0.0
            self._hold_until(sent + self._renew_deadline, is_new=spec.get("holderIdentity") != self.identity)

    def _is_free(self, found: Json | None) -> bool:
        spec = mapping(found, "spec")
        if found and not spec.get("holderIdentity"):
            self._seen, self._rivals_duration = None, 0.0
            return True
        if spec != self._seen:
            # A holder whose Lease was deleted under it does not know yet, so it gets its full time too.
            if found:
                self._rivals_duration = spec.get("leaseDurationSeconds") or self._duration
            self._seen, self._free_at = spec, self._clock() + self._rivals_duration
        return self._clock() >= self._free_at

    def _claim(self, spec: Json) -> Json:
        """The times are for people to read, and make each renewal differ from the last."""
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        claim: Json = {
            "holderIdentity": self.identity,
            "leaseDurationSeconds": math.ceil(self._duration),
            "renewTime": now,
        }
        if spec.get("holderIdentity") != self.identity:
            claim |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        return claim

    def _write(self, found: Json | None, claim: Json) -> bool:
        """Whether it was stored. Another writer may have come first."""
        if found:
            version = found["metadata"]["resourceVersion"]
            return patch_locked(self._client, self._path, version, {"spec": claim}) is not None
        try:
            self._client.create(self._collection, {"metadata": {"name": self._name}, "spec": claim})
        except ApiError as error:
            if error.reason == "AlreadyExists":
                return False
            raise
        return True

    def _hold_until(self, moment: float, *, is_new: bool = False) -> None:
        with self._state:
            if moment > self._clock() and (is_new or self._clock() >= self._held_until):
                self._term += 1
            self._held_until = moment

    def _campaign(self) -> None:
        logged = None
        while not self._stopped.is_set():
            try:
                self.step()
                self._last_failure = ""
            except KubeError as error:
                if str(error) != self._last_failure:
                    self._last_failure = str(error)
                    log.warning("cannot take or renew the lease", extra={"cause": str(error)})
            if (term := self.term) != logged:
                logged = term
                log.info("leading" if term else "no longer leading", extra={"identity": self.identity})
            self._stopped.wait(self._interval)
        self._release()

    def _release(self) -> None:
        def plan(lease: Json) -> Json | None:
            is_ours = mapping(lease, "spec").get("holderIdentity") == self.identity
            return {"spec": {"holderIdentity": None}} if is_ours else None

        try:
            update_locked(self._client, self._path, plan)
        except KubeError as error:
            log.warning("cannot release the lease, so it will run out", extra={"cause": str(error)})

    def _end_unless_stopped(self) -> None:
        if not self._stopped.is_set():
            end_process()
