"""Brings the link in line with the label: once, or for as long as the pod runs."""

import logging
import time
from typing import NoReturn

from nodeagent.configsync.choice import Defaults, NoConfigError, choose
from nodeagent.configsync.files import ConfigFiles, LinkError
from nodeagent.configsync.target import SignalTarget
from nodeagent.node_watch import Follower, Sighting
from nodeagent.operand import StateLog, sigterm_deferred

log = logging.getLogger(__name__)


class ConfigSync:
    def __init__(
        self,
        label: str,
        defaults: Defaults,
        files: ConfigFiles,
        target: SignalTarget | None = None,
        *,
        reload_on_edit: bool = False,
    ) -> None:
        self._label = label
        self._defaults = defaults
        self._files = files
        self._target = target
        self._reload_on_edit = reload_on_edit
        self._applied_value: str | None = None
        self._applied_name: str | None = None
        self._digest = files.linked_digest()
        self._obstacle = StateLog(logging.WARNING)

    def run_once(self, node: Follower, *, wait: float, poll: float) -> None:
        deadline = time.monotonic() + wait
        while True:
            node.changed.clear()
            seen = node.latest
            try:
                return self._apply(seen)
            except NoConfigError as error:
                if (left := deadline - time.monotonic()) <= 0:
                    raise NoConfigError(f"linked no config within {wait:g} s: {error}") from error
                self._report(seen, f"waiting: {error}")
            node.changed.wait(min(poll, left))

    def run_forever(self, node: Follower, *, poll: float) -> NoReturn:
        while True:
            node.changed.clear()
            seen = node.latest
            try:
                self._apply(seen)
                self._obstacle.report("")
            except (NoConfigError, LinkError) as error:
                self._report(seen, f"leaving the link as it is: {error}")
            self._notice_edit()
            node.changed.wait(poll)

    def _report(self, seen: Sighting, obstacle: str) -> None:
        # The watch logs its own failures, and a first read that is under way is none.
        if seen.item or seen.missing:
            self._obstacle.report(obstacle)

    def _apply(self, seen: Sighting) -> None:
        if seen.item is None:
            raise NoConfigError(seen.problem)
        value = seen.item["metadata"].get("labels", {}).get(self._label, "")
        name = choose(value, self._defaults, self._files.names())
        details = {"config": str(self._files.target(name)), "label": value}
        if value == self._applied_value and name != self._applied_name:
            # A new or removed file changes what the fallbacks pick on every node at once, so it is an edit.
            self._files.link(name)
            log.info("the fallback strategies now pick another config", extra=details)
        elif not self._files.is_linked(name) or self._digest is None:  # Nobody has read a link that dangled.
            # A restart finds the link in place and sends nothing, so the signal must not be lost.
            with sigterm_deferred():
                self._files.link(name)
                self._digest = self._files.linked_digest() or b""
                self._notify()
            log.info("linked the config", extra=details)
        elif self._applied_name is None:
            log.info("the config is linked already", extra=details)
        self._applied_value, self._applied_name = value, name

    def _notice_edit(self) -> None:
        digest = self._files.linked_digest()
        if digest is None or self._digest is None or digest == self._digest:
            return
        self._digest = digest
        if self._reload_on_edit:
            self._notify()
            log.info("the active config was edited")
        else:
            log.warning("the active config was edited; not reloading, because RELOAD_ON_EDIT is false")

    def _notify(self) -> None:
        if self._target:
            self._target.notify()
