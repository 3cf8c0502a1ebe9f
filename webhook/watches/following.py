"""What the readers of the cluster share: a client if there can be one, and a supervised watch."""

import logging
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kubeio.client import Client
from kubeio.errors import KubeError
from kubeio.tasks import supervise
from kubeio.watch import Event

log = logging.getLogger(__name__)

T = TypeVar("T")
# A name from a review goes into a path or a selector only if it is one.
OBJECT_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_MOST_READS_AT_ONCE = 16


def client_or_none(consequence: str, timeout: float = 15.0) -> Client | None:
    """A server without credentials still serves, and logs what it does less well."""
    try:
        return Client(timeout=timeout)
    except KubeError as error:
        log.info(consequence, extra={"cause": str(error)})
        return None


def follow(name: str, events: Iterable[Event], apply: Callable[[Event], None]) -> None:
    def run() -> None:
        for event in events:
            apply(event)

    supervise(name, run)


class TimedReads:
    """Reads in a thread, because a socket's timeout bounds neither a name lookup nor several requests."""

    def __init__(self, name: str) -> None:
        self._pool = ThreadPoolExecutor(_MOST_READS_AT_ONCE, name)

    def within(self, seconds: float, read: Callable[[], T]) -> T:
        """Raises `TimeoutError`, or what `read` raises."""
        reading = self._pool.submit(read)
        try:
            return reading.result(max(0, seconds))
        finally:
            reading.cancel()
