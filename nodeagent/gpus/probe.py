"""Runs NVML in a child process, because a call can block for ever and resist SIGKILL."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from nodeagent.gpus.library import installed_root
from nodeagent.gpus.readings import CRASHED, HUNG, NOT_REACHED, Gpu, Probe, Progress, Query

_POLL_SECONDS = 0.1
_REAP_SECONDS = 2.0
# Starting Python on a busy node says nothing about the GPUs, so it has a limit of its own.
_START_SECONDS = 60.0
# A second hang points to the driver, and each further GPU would cost a whole deadline.
_MOST_HANGS = 2
# Without persistence mode these start and stop every GPU in turn, which takes seconds for each.
_SLOW_CALLS = (Query.INIT, Query.SHUTDOWN)
_SLOW_CALL_DEADLINES = 4


class Prober:
    """`deadline` is for each call, not for the probe: a node with many MIG instances is only slow."""

    def __init__(self, roots: Sequence[str], deadline: float, validations_dir: Path | None = None) -> None:
        self._validations_dir = validations_dir
        self._roots = roots
        self._deadline = deadline
        self._child: subprocess.Popen[bytes] | None = None
        # What to answer for as long as the last child cannot be ended.
        self._while_stuck = Probe()

    def probe(self, abort: threading.Event | None = None) -> Probe:
        """Once `abort` is set the child is killed, and the result means nothing."""
        abort = abort or threading.Event()
        if self._child_is_stuck():
            return self._while_stuck
        probe = self._read_from(0, abort)
        while len(probe.gpus) < (probe.count or 0):
            hangs = sum(HUNG in gpu.errors.values() for gpu in probe.gpus)
            if hangs >= _MOST_HANGS or abort.is_set() or self._child_is_stuck():
                break
            rest = self._read_from(len(probe.gpus), abort)
            if not rest.gpus:
                break
            probe.gpus += rest.gpus
        unread = range(len(probe.gpus), probe.count or 0)
        probe.gpus += [Gpu(index, errors={Query.HANDLE: NOT_REACHED}) for index in unread]
        hung = any(HUNG in gpu.errors.values() for gpu in probe.gpus) and not abort.is_set()
        self._while_stuck = probe if hung else Probe(errors={Query.SHUTDOWN: HUNG, **probe.errors})
        return probe

    def _child_is_stuck(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def _read_from(self, first: int, abort: threading.Event) -> Probe:
        installed_at = installed_root(self._validations_dir) if self._validations_dir else ""
        command = [sys.executable, "-P", "-m", "nodeagent.gpus.nvml", str(first), installed_at, *self._roots]
        try:
            self._child = child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
        except OSError as error:
            return Probe(errors={Query.LIBRARY: CRASHED}, detail=str(error))
        assert child.stdout
        try:
            line, other_output, ended = self._listen(child.stdout.fileno(), abort)
            if ended:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_REAP_SECONDS)
        finally:
            child.kill()
            child.stdout.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_REAP_SECONDS)

        progress = msgspec.json.decode(line, type=Progress) if line else Progress(Probe(), Query.LIBRARY)
        probe = progress.probe
        if progress.query is not None:
            errors = probe.errors if progress.gpu is None else probe.gpus[-1].errors
            errors[progress.query] = HUNG if line and not ended else CRASHED
            if ended:
                probe.detail = _ending(child.returncode or 0, other_output)
        return probe

    def _listen(self, pipe: int, abort: threading.Event) -> tuple[bytes, bytes, bool]:
        """The last report, the last other line, and whether the child ended by itself."""
        report = other = pending = b""
        heard_at = time.monotonic()
        with selectors.DefaultSelector() as selector:
            selector.register(pipe, selectors.EVENT_READ)
            while not abort.is_set():
                if not selector.select(_POLL_SECONDS):
                    if self._is_overdue(report, heard_at):
                        break
                    continue
                if not (chunk := os.read(pipe, 1 << 16)):
                    return report, other, True
                *lines, pending = (pending + chunk).split(b"\n")
                for line in filter(None, lines):
                    if line.startswith(b'{"probe":') and line.endswith(b"}"):
                        report, heard_at = line, time.monotonic()
                    else:
                        other = line
                if self._is_overdue(report, heard_at):
                    break
        return report, other, False

    def _is_overdue(self, report: bytes, heard_at: float) -> bool:
        silence = time.monotonic() - heard_at
        if not report:
            return silence > _START_SECONDS
        if silence <= self._deadline:
            return False
        is_slow = msgspec.json.decode(report, type=Progress).query in _SLOW_CALLS
        return not is_slow or silence > self._deadline * _SLOW_CALL_DEADLINES


def _ending(code: int, last_words: bytes) -> str:
    if code < 0:
        return signal.strsignal(-code) or f"signal {-code}"
    return f"exit {code}: {last_words.decode(errors='replace')[:200]}".removesuffix(": ")
