"""Adds a replica's counts to the ConfigMap that all replicas share."""

import logging
import threading
import uuid
from datetime import UTC, date, datetime

from prometheus_client import Counter

from kubeio.client import Client, PatchType
from kubeio.errors import KubeError
from kubeio.objects import Json, mapping
from kubeio.stored import UnreadableError
from kubeio.updates import update_locked
from webhook.recording.counts import CONFIG_MAP, Counts, Tally, decode, encode, with_batch
from webhook.recording.wording import COMPONENT
from webhook.recording.writes import Write

log = logging.getLogger(__name__)

SAVES = Counter("gpuwarden_count_saves", "Tries to add to the ConfigMap of daily counts.", ["result"])
_SAVED, _FAILED = SAVES.labels("saved"), SAVES.labels("failed")

# No `app.kubernetes.io/instance`: by that label Argo CD would take it for its own, and prune it.
_LABELS = {"app.kubernetes.io/name": "gpuwarden", "app.kubernetes.io/component": "counts"}
_MANAGER = {"fieldManager": COMPONENT}


class CountStore:
    """Any thread may count or save. What cannot be saved stays in memory, where it takes little room."""

    def __init__(self, client: Client, namespace: str) -> None:
        self._client = client
        self._namespace = namespace
        self._path = f"/api/v1/namespaces/{namespace}/configmaps/{CONFIG_MAP}"
        self._replica = uuid.uuid4().hex[:12]
        self._counting, self._saving = threading.Lock(), threading.Lock()
        self._fresh = Tally()
        # A batch that may have been stored is sent again as it was, under the same number.
        self._batch: Tally | None = None
        self._number = 0
        self._saved_on: date | None = None
        self._last_failure = ""

    def count(self, write: Write) -> None:
        with self._counting:
            self._fresh.count(write)

    def save(self) -> bool:
        """Never raises. Returns whether it had counts to write, or failed, so that the caller should rest."""
        with self._saving:
            had_counts = self._batch is not None or bool(self._fresh.rows)
            try:
                if self._batch is not None:
                    self._write(self._batch)
                # An idle replica still looks once a day, to remove the days that are too old.
                if self._fresh.rows or self._saved_on != datetime.now(UTC).date():
                    with self._counting:
                        self._batch, self._fresh = self._fresh, Tally()
                    self._number += 1
                    self._write(self._batch)
            except (KubeError, UnreadableError) as error:
                _FAILED.inc()
                if self._last_failure != str(error):
                    self._last_failure = str(error)
                    where = f"{self._namespace}/{CONFIG_MAP}"
                    log.warning("cannot save the counts", extra={"configMap": where, "cause": str(error)})
                return True
            return had_counts

    def _write(self, batch: Tally) -> None:
        now, is_in = datetime.now(UTC).replace(microsecond=0), False

        def plan(config_map: Json) -> Json | None:
            nonlocal is_in
            stored = decode(mapping(config_map, "data"))
            counts = with_batch(stored or Counts(now), self._replica, self._number, batch, now)
            is_in = counts == stored
            return None if is_in else {"data": encode(counts)}

        known = self._client.find(self._path) or self._create()
        if not update_locked(self._client, self._path, plan, known=known, params=_MANAGER) and not is_in:
            raise KubeError("it was deleted during the write")
        self._batch, self._saved_on, self._last_failure = None, now.date(), ""
        _SAVED.inc()

    def _create(self) -> Json:
        """By a server-side apply: RBAC can hold that to one name, and two replicas can both do it."""
        metadata = {"name": CONFIG_MAP, "labels": _LABELS}
        self._client.request(
            "PATCH",
            self._path,
            params={**_MANAGER, "force": "true"},
            body={"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata},
            headers={"Content-Type": PatchType.APPLY},
        )
        return self._client.get(self._path)
