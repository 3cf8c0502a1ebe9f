"""Reads the `podFailurePolicy` of a pod's Job, within a deadline."""

import logging
from collections.abc import Sequence
from functools import lru_cache, partial
from urllib.parse import quote

from kubeio.client import Client
from kubeio.errors import KubeError
from kubeio.objects import Json, dig, listed
from webhook.inject.pod import OwnerReference
from webhook.watches.following import TimedReads, client_or_none

log = logging.getLogger(__name__)


class Jobs:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._client: Client | None = None
        self._readers = TimedReads("jobs")

    def start(self) -> None:
        """Call it after the fork."""
        self._client = client_or_none("preflight waits even where a Job ignores its exit", self._seconds)

    def failure_rules(self, namespace: str, job: OwnerReference) -> Sequence[Json]:
        if self._client is None or len(namespace + job.name + job.uid) > 512:
            return ()
        try:
            return self._readers.within(
                self._seconds, partial(_rules, self._client, namespace, job.name, job.uid)
            )
        except (KubeError, TimeoutError) as error:
            log.warning(
                "cannot read a pod's Job, so its preflight will wait",
                extra={"cause": str(error) or "too slow"},
            )
            return ()


# A Job's policy cannot change, so one read serves all of its pods.
@lru_cache(maxsize=1024)
def _rules(client: Client, namespace: str, name: str, uid: str) -> Sequence[Json]:
    job = client.get(f"/apis/batch/v1/namespaces/{quote(namespace, safe='')}/jobs/{quote(name, safe='')}")
    return listed(job, "spec", "podFailurePolicy", "rules") if dig(job, "metadata", "uid") == uid else ()
