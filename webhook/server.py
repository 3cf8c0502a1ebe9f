"""Runs the app under gunicorn.

A replica has one worker process with threads. A review costs well under a millisecond, and one process
means one set of metrics, one cache and one certificate.
"""

import ctypes
import gc
import logging
import os
import socket
import ssl
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from flask import Flask
from gunicorn.app.base import BaseApplication
from gunicorn.errors import HaltServer
from gunicorn.glogging import Logger

from kubeio.commands import CommandError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_STARTS, _STARTS_SECONDS = 5, 300


class Certificates(Protocol):
    def start(self) -> None:
        """Called in the worker, after the fork."""

    def context(self) -> ssl.SSLContext:
        """Called for each connection, so it must be cached."""

    def is_ready(self) -> bool: ...


class _JsonLogger(Logger):  # type: ignore[misc]
    """Sends gunicorn's own lines through our log format."""

    def setup(self, cfg: Any) -> None:
        self.cfg = cfg
        self.loglevel = logging.INFO
        self.error_log.propagate = True

    def access(self, *_: object) -> None:
        """There is no access log, which gunicorn would otherwise work out anew for each request."""


class _Gunicorn(BaseApplication):  # type: ignore[misc]
    def __init__(self, app: Flask, settings: dict[str, Any]) -> None:
        self._app = app
        self._settings = settings
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._settings.items():
            self.cfg.set(name, value)

    def load(self) -> Flask:
        return self._app


class _StartLimit:
    """gunicorn replaces a worker that ends, at once and for ever, and the kubelet sees nothing of it.

    That heals a mishap. A worker that keeps ending must end the server, so that the pod shows a restart.
    """

    def __init__(self) -> None:
        self._starts: deque[float] = deque(maxlen=_MOST_STARTS)

    def count(self, _arbiter: object, _worker: object) -> None:
        now = time.monotonic()
        if len(self._starts) == _MOST_STARTS and now - self._starts[0] < _STARTS_SECONDS:
            raise HaltServer(f"the worker ended {_MOST_STARTS} times within {_STARTS_SECONDS} s", 1)
        self._starts.append(now)


def _listen(host: str, port: int) -> int:
    """Left to itself, gunicorn tries for 5 s and logs a dozen lines about connecting."""
    address = host.strip("[]")
    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((address, port))
    except (OSError, TypeError) as error:  # TypeError is for a name that cannot be encoded.
        listener.close()
        raise CommandError(f"cannot listen on {host} port {port}: {error}", 2) from error
    return listener.detach()


def _give_large_blocks_back() -> None:
    """glibc would keep the room of a large review in the heap of each thread that has read one."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**20)
        mallopt(_M_TRIM_THRESHOLD, 2**21)


def run_server(
    app: Flask,
    host: str,
    port: int,
    certificates: Certificates,
    after_fork: Sequence[Callable[[], None]] = (),
    before_exit: Callable[[], None] = lambda: None,
) -> None:
    """Serves until SIGTERM. Threads and API clients belong in `after_fork`, which runs in each new worker.

    `before_exit` runs in a worker that has answered its last request.
    """

    def start_worker(_worker: object) -> None:
        for start in (certificates.start, *after_fork):
            start()

    def end_worker(_arbiter: object, worker: Any) -> None:
        if worker.pid == os.getpid():  # The parent makes this call too, for a worker that has vanished.
            before_exit()

    settings = {
        "bind": f"fd://{_listen(host, port)}",
        "workers": 1,
        "worker_class": "webhook.worker.DeadlineWorker",
        "threads": 256,
        # Longer than the 90 s for which the API server keeps an idle connection, so that it closes first.
        "keepalive": 120,
        "timeout": 30,
        # The chart gives the pod 20 s after SIGTERM.
        "graceful_timeout": 18,
        # gunicorn serves TLS only if it is given a file that exists. The hook below supplies the real pair.
        "certfile": "/dev/null",
        "ssl_context": lambda _config, _default: certificates.context(),
        "pre_fork": _StartLimit().count,
        "post_worker_init": start_worker,
        "worker_exit": end_worker,
        "logger_class": _JsonLogger,
        "control_socket_disable": True,
        "worker_tmp_dir": tempfile.gettempdir(),
    }
    _give_large_blocks_back()
    # The collector would otherwise touch, and so copy, every page that the worker shares with its parent.
    gc.freeze()
    _Gunicorn(app, settings).run()
