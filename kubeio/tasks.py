"""The one way to run a background task. If one ends, its process ends too.

A process that outlived a dead watch would go on answering from old facts, and still pass its health check.
"""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")


def end_process() -> None:
    log.error("a background task ended, so the process ends", extra={"task": threading.current_thread().name})
    os._exit(1)  # `sys.exit` would end only this thread.


def supervise(
    name: str, task: Callable[[], object], on_end: Callable[[], None] = end_process
) -> threading.Thread:
    """Runs `task` in a thread, and calls `on_end` when it returns or raises."""

    def run() -> None:
        try:
            task()
        except BaseException:
            log.exception("a background task broke", extra={"task": name})
        on_end()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


def begun(call: Callable[[], T]) -> Callable[[], T]:
    """Starts one call, and returns what waits for its result. An executor's thread would hold up Ctrl-C."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result
