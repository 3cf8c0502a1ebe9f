"""Sends the server's Events at a rate that an API server under a burst of writes can bear."""

import logging
import threading
import time

from prometheus_client import Counter

from kubeio.client import Client
from kubeio.events import EventQueue, Fate
from kubeio.objects import Json

log = logging.getLogger(__name__)

EVENTS = Counter(
    "gpuwarden_events",
    "Events that were sent, dropped from a full queue, or refused by the API server.",
    ["result"],
)
_BY_FATE = {fate: EVENTS.labels(fate) for fate in Fate}

# One for each node of the largest cluster, which takes four minutes to send.
_MOST_WAITING = 5000
_MOST_A_SECOND = 20
_LAST_SECONDS = 3


class EventSender:
    def __init__(self, client: Client) -> None:
        self._queue = EventQueue(client, _MOST_WAITING, lambda fate: _BY_FATE[fate].inc())
        self._sending = threading.Lock()

    def add(self, event: Json) -> None:
        self._queue.add(event)

    def run(self) -> None:
        while True:
            started = time.monotonic()
            with self._sending:
                self._queue.send(_MOST_A_SECOND)
            time.sleep(max(0.05, started + 1 - time.monotonic()))

    def finish(self) -> None:
        """Sends what it can in a moment, since the process is about to end."""
        deadline = time.monotonic() + _LAST_SECONDS
        if self._sending.acquire(timeout=_LAST_SECONDS):
            while time.monotonic() < deadline and self._queue.send(1):
                pass
        if waiting := self._queue.waiting:
            log.warning("stopping with Events unsent", extra={"events": waiting})
