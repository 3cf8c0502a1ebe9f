"""The loop: while it holds the Lease, it takes in what the watches bring, plans, and writes."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

from gpuconfig.settings.config import Config
from gpuwarden.controller.backoff import Backoff
from gpuwarden.controller.cache import Cache
from gpuwarden.controller.events import Announcer
from gpuwarden.controller.metrics import Metrics
from gpuwarden.controller.plan import plan_for
from gpuwarden.controller.pool_thread import PoolThread
from gpuwarden.controller.recording.changes import Changes
from gpuwarden.controller.recording.keeper import JournalKeeper
from gpuwarden.controller.recording.occasions import of_act, of_note
from gpuwarden.controller.repair_looks import RepairLooks
from gpuwarden.controller.standing_audit import StandingAudit
from gpuwarden.controller.steps import Act, Now
from gpuwarden.controller.watches import Watches
from gpuwarden.controller.writer import AT_ONCE, PlanWriter, WriteResult
from gpuwarden.journal.acts import Deed
from kubeio.client import Client
from kubeio.events import EventQueue
from kubeio.lease import Lease
from kubeio.tasks import supervise

_TICK = 0.25
# With many nodes in trouble, planning takes no more than this share of a core, or runs every 2 s.
_SHARE_OF_A_CORE = 0.02
# So that a new failure never waits behind thousands of other writes.
_MOST_WRITES_A_PASS = 200
_DEAD_AFTER = 300.0
# At a stop, while the next leader waits for the Lease.
_LAST_POD_EVENTS = 50


class Controller:
    def __init__(self, client: Client, config: Config, namespace: str, lease: Lease) -> None:
        self._lease = lease
        self.metrics = Metrics(config)
        self._cache, self._watches = Cache(config), Watches(client, config, namespace)
        self._writer, self._announcer = PlanWriter(client, config), Announcer(client)
        self._changes, self._pools = Changes(), PoolThread(client, config)
        self._keeper = JournalKeeper(
            client, config, namespace, self.metrics.registry, lambda: lease.is_leader
        )
        self._audit = StandingAudit(client, config, self.metrics.show_audit, self._keeper.replacements)
        self._looks = RepairLooks(client, config, namespace, self._keeper.failed_cards_to_replace)
        self._term: int | None = None
        self._backoff = Backoff()
        self._last_pass = time.monotonic()
        self._is_stopping = False
        self.metrics.leader.set_function(lambda: lease.is_leader)

    def is_alive(self) -> bool:
        """Whatever the API server does: a restart would not mend that."""
        return time.monotonic() - self._last_pass < _DEAD_AFTER

    def stop(self) -> None:
        """Safe in a signal handler."""
        self._is_stopping = True

    def run(self) -> None:
        self._lease.start()
        supervise("audit", self._audit.run)
        supervise("pools", partial(self._pools.run, self._audit.calm))
        supervise("held nodes", self._looks.watch_held)
        supervise("emptying nodes", partial(self._looks.watch_others, self._audit.calm))
        supervise("journal", partial(self._keeper.run, self._audit.calm))
        supervise("hit pods", partial(self._keeper.teller.run, self._audit.calm))
        for queue in (self._announcer.of_writes, self._announcer.of_reports, self._keeper.teller.events):
            supervise("events", partial(_keep_sending, queue))
        while not self._is_stopping:
            self._take_in()
            started = time.thread_time()
            has_written = self._pass()
            self._last_pass = time.monotonic()
            if not has_written:
                time.sleep(min(2.0, max(_TICK, (time.thread_time() - started) / _SHARE_OF_A_CORE)))
        self._announcer.of_writes.send()
        if self._may_see():
            self._show_keeper(_now(), is_last=True)
        self._keeper.finish()
        self._keeper.teller.events.send(_LAST_POD_EVENTS)
        self._lease.stop()

    def _may_write(self) -> bool:
        return self._is_leading() and self._watches.are_whole and not self._is_stopping

    def _is_leading(self) -> bool:
        return self._term is not None and self._lease.term == self._term

    def _may_see(self) -> bool:
        return self._is_leading() and self._watches.are_whole and self._cache.knows(self._watches.needed)

    def _show_keeper(self, now: Now, *, is_last: bool = False) -> None:
        if glimpse := self._changes.take(self._cache, now, self._keeper.unsettled, is_urgent=is_last):
            self._keeper.add(glimpse)

    def _tell_written(self, act: Act) -> None:
        if act.kind.reason:
            self._announcer.written(act)
            self._keeper.add(of_act(act, Deed.DONE, _now()))

    def _take_in(self) -> None:
        if (term := self._lease.term) is not None and term != self._term:
            self._term = term
            self._watches.look_anew(self._cache)
            self._changes.lose_sight()
            self._pools.lose_sight()
        self._watches.feed(self._cache, self._changes, _now)
        for act in self._cache.take_landed():
            self._tell_written(act)

    def _pass(self) -> bool:
        if not self._may_see():
            self._changes.lose_sight()
            self._pools.lose_sight()
            self._looks.want(())
            self.metrics.synced.set(0)
            self.metrics.show_nothing()
            return False
        now = _now()
        plan = plan_for(situation := self._cache.situation(now, self._pools.latest(), self._looks.latest()))
        self._looks.want(seen.node for seen in situation.observed)
        self.metrics.show_plan(situation, plan)
        self.metrics.synced.set(1)
        self._show_keeper(now)
        for step in self._announcer.report(plan):
            if isinstance(step, Act):
                self.metrics.count(step.kind, WriteResult.REPORTED)
            self._keeper.add(
                of_act(step, Deed.HELD_BACK, now) if isinstance(step, Act) else of_note(step, now)
            )
        due = self._backoff.due(plan.writes, now.steady)
        # Writes that hang would hold up the next pass, so only a few are tried again in each.
        fresh = sum(act.node.name not in situation.refusals for act in due)
        if due:
            return self._write(due[: min(fresh + AT_ONCE, _MOST_WRITES_A_PASS)])
        self._offer_snapshots()
        return False

    def _offer_snapshots(self) -> None:
        self._audit.offer(self._cache)
        self._pools.offer(self._cache, _now())

    def _write(self, acts: Sequence[Act]) -> bool:
        self._audit.calm.clear()
        outcomes = self._writer.write(acts, self._may_write)
        self._audit.calm.set()
        for outcome in outcomes:
            act, now = outcome.act, _now()
            self.metrics.count(act.kind, outcome.result)
            if outcome.stored or outcome.may_have_landed:
                self._cache.note_write(act, outcome.stored, now)
            if outcome.error:
                self._cache.note_failure(act, outcome.error, now)
            if outcome.stored:
                self._tell_written(act)
            self._backoff.note(act, now.steady, is_conflict=outcome.result is WriteResult.CONFLICT)
        self._offer_snapshots()
        return len(acts) == _MOST_WRITES_A_PASS


def _now() -> Now:
    return Now(datetime.now(UTC).replace(microsecond=0), time.monotonic())


def _keep_sending(queue: EventQueue) -> None:
    while True:
        queue.send()
        time.sleep(_TICK)
