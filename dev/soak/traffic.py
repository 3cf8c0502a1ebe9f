"""The fleet's writers, joins and heartbeats, and a record of each label write."""

import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TypeVar

from dev.control_plane import NODES, ControlPlane
from dev.races import scenarios
from dev.races.stores import Accounts
from dev.races.world import Progress, World, pauses_in
from dev.races.writers import PERSON, VGPU_PAUSE, Actor, Snapshot, deploy
from dev.soak.nodes import joining_node, racing_node
from dev.soak.strandings import Strandings
from dev.writes import Answer, LabelPatch, heartbeat, write_labels
from kubeio.client import Client, PatchType
from kubeio.errors import ApiError, UnreachableError

T = TypeVar("T")

_WRITER_THREADS = 4
# Each thread moves a few races at a time, so a snapshot lags behind the writes of other actors.
_RACES_A_THREAD = 12
# A third of the kills leave a proof, which stays under the controller's ten lifts a minute.
_KILL_INTERVAL = 3.0
_KUBELET_INTERVAL = 0.05


@dataclass(frozen=True)
class Write:
    audit_id: str
    phase: str
    actor: Actor
    status: int
    """0 if the API server went down before it answered."""
    message: str = ""
    is_harmful_as_sent: bool = False
    """Unrepaired, it would do one of the next two."""
    lost_opt_out: bool = False
    started_operand: bool = False

    @property
    def did_damage(self) -> bool:
        return self.lost_opt_out or self.started_operand

    @property
    def too_long(self) -> bool:
        """Unrepaired, three pauses pass 63 characters, and the API server itself refuses that."""
        return "no more than 63" in self.message


@dataclass
class Race:
    node: str
    world: World
    writes: list[Write] = field(default_factory=list)
    killed: Actor | None = None
    has_ended: bool = False


class Traffic:
    def __init__(self, plane: ControlPlane, node_count: int, strandings: Strandings | None = None) -> None:
        """Without `strandings`, no manager is killed."""
        self.plane = plane
        self.phase = "steady"
        self.api_is_up = threading.Event()
        self.api_is_up.set()
        self.races: list[Race] = []
        self.writes_sent = 0
        self.kubelet_statuses: list[int] = []
        self.joined: list[str] = []
        self._strandings = strandings
        self._clients = Accounts(plane).clients
        self._nodes = [f"gpu-{number}" for number in range(node_count)]
        with ThreadPoolExecutor(_WRITER_THREADS) as pool:
            list(pool.map(partial(plane.admin.create, NODES), map(racing_node, self._nodes)))
        self._starts = scenarios.sample(5000, (2, 3, 4), random.Random(0))
        self._ids = itertools.count(1)
        self._stop = threading.Event()

    @contextmanager
    def running(self, *others: Callable[[threading.Event], None]) -> Iterator[None]:
        """The races that are under way at the end of the block stay as they are, pauses included.

        Each of `others` runs in a thread, until the event that it is given is set.
        """
        with ThreadPoolExecutor(_WRITER_THREADS + 1 + len(others)) as pool:
            futures = [pool.submit(self._write, lane) for lane in range(_WRITER_THREADS)]
            futures.append(pool.submit(self._be_kubelets))
            futures += [pool.submit(each, self._stop) for each in others]
            try:
                yield
            finally:
                self._stop.set()
                self.api_is_up.set()
            for future in futures:
                future.result()

    def _write(self, lane: int) -> None:
        chance = random.Random(lane)
        idle, active = self._nodes[lane::_WRITER_THREADS], list[Race]()
        next_kill = time.monotonic() + lane * _KILL_INTERVAL
        while not self._stop.is_set() or any(race.killed for race in active):
            while idle and len(active) < _RACES_A_THREAD:
                active.append(Race(idle.pop(0), chance.choice(self._starts)))
                self._reset(active[-1].node, dict(active[-1].world.labels))
                self.races.append(active[-1])
            race = active.pop(chance.randrange(len(active)))
            if movable := race.world.movable():
                index = chance.choice(movable)
                actor = race.world.actors[index]
                holds = any(pause == actor.pause for _, pause in race.world.held)
                is_due = self._strandings and idle and time.monotonic() >= next_kill
                if holds and is_due and not race.killed and not self._stop.is_set():
                    race.world, race.killed = race.world.at(index, Progress(len(actor.steps))), actor
                    next_kill = time.monotonic() + _WRITER_THREADS * _KILL_INTERVAL
                else:
                    race.world = race.world.move(index, partial(self._store, race, actor))
                active.append(race)
                continue
            race.has_ended = True
            if race.killed and self._strandings:  # The node is left to the controller and `audit`.
                self.patiently(
                    partial(self._strandings.stage, race.node, race.killed, dict(race.world.labels))
                )
            else:
                self._reset(race.node, {})
                idle.append(race.node)

    def _reset(self, node: str, labels: Snapshot) -> None:
        patch = [{"op": "add", "path": "/metadata/labels", "value": dict(labels)}]
        self.patiently(lambda: self.plane.admin.patch(f"{NODES}/{node}", patch, PatchType.JSON))

    def _store(
        self, race: Race, actor: Actor, live: Snapshot, account: str, patch: LabelPatch
    ) -> Snapshot | None:
        def send() -> Answer:
            self.writes_sent = number = next(self._ids)
            race.writes.append(write := Write(f"soak-{number}", self.phase, actor, status=0))
            return write_labels(self._clients[account], race.node, patch, audit_id=write.audit_id)

        answer = self.patiently(send)
        stored = self.patiently(lambda: self.plane.labels(race.node))
        sent = {key: value for key, value in {**live, **patch}.items() if value is not None}
        race.writes[-1] = replace(
            race.writes[-1],
            status=answer.status,
            message=answer.message.replace(race.node, "NODE"),
            is_harmful_as_sent=_loses_opt_out(actor, live, sent) or _starts_operand(actor, live, sent),
            lost_opt_out=_loses_opt_out(actor, live, stored),
            started_operand=_starts_operand(actor, live, stored),
        )
        return stored if answer.status == 200 else None

    def _be_kubelets(self) -> None:
        """Heartbeats go to the nodes on which writers are racing."""
        kubeconfig_of = cache(lambda node: str(self.plane.user(f"system:node:{node}", ["system:nodes"])))
        for number in itertools.count():
            if self._stop.wait(_KUBELET_INTERVAL):
                return
            joins = number % 20 == 0 or not self.races
            node = f"joined-{number}" if joins else random.choice(self.races[-40:]).node
            kubelet = Client(kubeconfig_of(node), timeout=60)
            request = partial(_join, kubelet, node) if joins else partial(heartbeat, kubelet, node, number)
            self.kubelet_statuses.append(self.patiently(request).status)
            if joins and self.kubelet_statuses[-1] == 200:
                self.joined.append(node)

    def patiently(self, request: Callable[[], T]) -> T:
        """Waits out a restart of the API server, as clients behind a load balancer do."""
        for _ in range(3):
            self.api_is_up.wait()
            try:
                return request()
            except UnreachableError:
                time.sleep(0.1)
        return request()


def _join(kubelet: Client, name: str) -> Answer:
    try:
        kubelet.create(NODES, joining_node(name))
    except ApiError as error:
        # A first try may have been stored just as the API server went down.
        return Answer(200 if error.reason == "AlreadyExists" else error.status)
    return Answer(200)


def _loses_opt_out(actor: Actor, live: Snapshot, stored: Snapshot) -> bool:
    return actor.account != PERSON and any(live[key] == "false" != stored.get(key) for key in live)


def _starts_operand(actor: Actor, live: Snapshot, stored: Snapshot) -> bool:
    if actor.account == PERSON:
        return False
    may_lift = {actor.pause}
    if pauses_in(live.get(deploy("vgpu-device-manager")[0], "")):
        may_lift.add(VGPU_PAUSE)  # Its owner has been stopped.
    return any(pauses_in(value) - may_lift and stored.get(key) == "true" for key, value in live.items())
