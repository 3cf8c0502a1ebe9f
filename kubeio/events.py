"""The one way to send an Event about a Node."""

import logging
import time
from collections import deque
from datetime import UTC, datetime

from kubeio.client import Client
from kubeio.errors import ApiError, KubeError
from kubeio.objects import Json

log = logging.getLogger(__name__)

# Where the kubelet puts a node's Events too.
NODE_EVENTS = "/api/v1/namespaces/default/events"
_LONGEST_MESSAGE = 1024


def node_event(source: Json, name: str, uid: str, reason: str, message: str, *, warning: bool) -> Json:
    """`source` is the Event's field of that name: a `component`, and perhaps a `host`."""
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {
        "metadata": {"name": f"{name[:200].rstrip('.-')}.{time.time_ns():x}"},
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message[:_LONGEST_MESSAGE],
        "source": source,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


class EventQueue:
    """Holds Events through an outage of the API server. Any thread may add, and one sends."""

    def __init__(self, client: Client, most_waiting: int) -> None:
        self._client = client
        self._waiting: deque[Json] = deque(maxlen=most_waiting)
        self._last_failure = ""

    def add(self, event: Json) -> None:
        """Past the limit, the oldest is dropped."""
        self._waiting.append(event)

    def send(self) -> None:
        """Never raises. An Event that may yet be accepted waits for the next call."""
        while self._waiting:
            event = self._waiting.popleft()
            try:
                self._client.create(NODE_EVENTS, event)
            except KubeError as error:
                if isinstance(error, ApiError) and error.reason == "AlreadyExists":
                    continue  # An earlier attempt arrived, and its answer did not.
                if self._last_failure != str(error):
                    self._last_failure = str(error)
                    log.warning("cannot record an Event", extra={"cause": str(error)})
                if not isinstance(error, ApiError) or error.status == 429 or error.status >= 500:
                    self._waiting.appendleft(event)
                    return
