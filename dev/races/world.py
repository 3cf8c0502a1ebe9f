"""One node, the actors at work on it, and a ledger of the harm that they do."""

import random
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from typing import NamedTuple

from dev.races.writers import MIG_CONFIG, PERSON, UPGRADE_STATE, Actor, Intent, Snapshot, Step, Timeout
from dev.writes import LabelPatch

Frozen = frozenset[tuple[str, str]]
Store = Callable[[Snapshot, str, LabelPatch], Snapshot | None]
"""Given the live labels, an account and its patch: the labels stored, or None for a refusal."""

_PAUSE = re.compile(r"paused-for-[a-z-]+")


class Harm(StrEnum):
    CHOICE_LOST = "an admin's choice was lost"
    LEFT_PAUSED = "a label was left paused"
    BLANKED = "a label was blanked"
    MANAGER_REFUSED = "a manager was refused"
    STARTED_EARLY = "an operand started during maintenance"
    POD_STAYS = "a manager waits for a pod that stays"
    UPGRADE_REWOUND = "a driver upgrade was sent back to its start"
    FRESH_READ_REFUSED = "a write from a fresh read was refused"


class Progress(NamedTuple):
    done: int = 0
    snapshot: Frozen = frozenset()


def pauses_in(value: str) -> set[str]:
    return set(_PAUSE.findall(value))


def _setting(value: str) -> str:
    return _PAUSE.sub("", value).strip("_") or ("true" if value else "")


@dataclass(frozen=True)
class World:
    actors: tuple[Actor, ...]
    labels: Frozen
    progress: tuple[Progress, ...]
    choices: Frozen
    """What people last asked for."""
    held: Frozen = frozenset()
    """The (label, pause) pairs that were set, and that neither their owner nor a person has lifted."""
    harms: frozenset[Harm] = frozenset()

    @classmethod
    def start(cls, labels: Mapping[str, str], actors: tuple[Actor, ...]) -> "World":
        chosen = {(key, value) for key, value in labels.items() if ".deploy." in key and value != "true"}
        return cls(actors, frozenset(labels.items()), (Progress(),) * len(actors), frozenset(chosen))

    def movable(self) -> list[int]:
        """A manager starts only while its label is `true`. Once started, it goes on until it is dead."""
        return [
            index
            for index, (actor, at) in enumerate(zip(self.actors, self.progress, strict=True))
            if at.done < len(actor.steps)
            and (at.done or not actor.own_label or (actor.own_label, "true") in self.labels)
        ]

    def next_step(self, index: int) -> Step:
        return self.actors[index].steps[self.progress[index].done]

    def move(self, index: int, store: Store) -> "World":
        actor, (done, snapshot), step = self.actors[index], self.progress[index], self.next_step(index)
        if step.intent is Intent.READ:
            return self.at(index, Progress(done + 1, self.labels))
        moved = self.at(index, Progress(done + 1, snapshot if done + 1 < len(actor.steps) else frozenset()))
        live = dict(self.labels)
        if not (patch := step.patch(dict(snapshot))):
            return moved
        if (stored := store(live, actor.account, patch)) is not None:
            moved = moved._record(actor, step.intent, patch, live, stored)
            # A pod runs while its label is `true`. A label set later is a person's doing, and only warned of.
            stays = any(key in patch and stored.get(key) == "true" for key in step.awaits)
            is_being_stopped = pauses_in(live.get(actor.own_label or "", ""))
            return moved._timed_out(index) if stays and not is_being_stopped else moved
        if actor.pause:
            return moved._harmed(Harm.MANAGER_REFUSED)
        if snapshot == self.labels or actor.account == PERSON:
            return moved._harmed(Harm.FRESH_READ_REFUSED)
        return self.at(index, Progress(done - 1))  # The operator reads again.

    def final_harms(self) -> frozenset[Harm]:
        paused = any(pauses_in(value) for _, value in self.labels)
        return self.harms | ({Harm.LEFT_PAUSED} if paused else set())

    def at(self, index: int, progress: Progress) -> "World":
        return replace(self, progress=(*self.progress[:index], progress, *self.progress[index + 1 :]))

    def _timed_out(self, index: int) -> "World":
        actor, world = self.actors[index], self._harmed(Harm.POD_STAYS)
        if actor.on_timeout is Timeout.GIVES_UP:
            return world.at(index, Progress(len(actor.steps)))
        # Only once: a guard that never lets the pod go would keep it starting for ever.
        is_restarted = actor.on_timeout is Timeout.STARTS_AGAIN and Harm.POD_STAYS not in self.harms
        return world.at(index, Progress()) if is_restarted else world

    def _harmed(self, *harms: Harm) -> "World":
        return replace(self, harms=self.harms.union(harms))

    def _record(
        self, actor: Actor, intent: Intent, patch: LabelPatch, live: Snapshot, stored: Snapshot
    ) -> "World":
        held, choices = set(self.held), dict(self.choices)
        if actor.account == PERSON:
            held = {(key, pause) for key, pause in held if key not in patch}
            choices |= {key: value or "" for key, value in patch.items()}
        elif intent is Intent.RESUME:
            held = {(key, pause) for key, pause in held if pause != actor.pause}
        elif actor.pause:
            held |= {(key, actor.pause) for key in patch if actor.pause in stored.get(key, "")}
            # A pause that the guard swallows counts too, unless its owner is being stopped.
            if not pauses_in(live.get(actor.own_label or "", "")):
                asked = (key for key, value in patch.items() if actor.pause in (value or ""))
                held |= {(key, actor.pause) for key in asked if live.get(key, "") not in ("", "false")}
        world = replace(self, labels=frozenset(stored.items()), choices=frozenset(choices.items()))
        world = replace(world, held=frozenset(held))._restart_evicted(live, stored)
        return world._harmed(*world._harms_of(actor, live, stored))

    def _restart_evicted(self, live: Snapshot, stored: Snapshot) -> "World":
        """Whoever pauses a manager's own label waits for that pod to end, so it is dead by the resume."""
        world = self
        for index, (actor, at) in enumerate(zip(self.actors, self.progress, strict=True)):
            key = actor.own_label or ""
            if not pauses_in(live.get(key, "")) - pauses_in(stored.get(key, "")):
                continue
            if not actor.resumes_after_restart and at.done > 1:
                # Its maintenance has ended with it.
                held = frozenset(each for each in world.held if each[1] != actor.pause)
                world = replace(world.at(index, Progress(len(actor.steps))), held=held)
            elif at.done < len(actor.steps):
                world = world.at(index, Progress())
        return world

    def _harms_of(self, actor: Actor, live: Snapshot, stored: Snapshot) -> Iterator[Harm]:
        for key, choice in self.choices:
            value = stored.get(key, "")
            if (value if key == MIG_CONFIG else _setting(value)) != choice:
                yield Harm.CHOICE_LOST
        if any(stored.get(key) == "true" for key, _ in self.held):
            yield Harm.STARTED_EARLY
        if actor.account != PERSON and any(value and stored.get(key) == "" for key, value in live.items()):
            yield Harm.BLANKED
        under_way = live.get(UPGRADE_STATE, "") not in ("", "upgrade-done", "upgrade-required")
        if under_way and stored.get(UPGRADE_STATE) == "upgrade-required":
            yield Harm.UPGRADE_REWOUND


class Tally(NamedTuple):
    orders: int
    harmed: int
    harms: frozenset[Harm]


def play_every_order(start: World, store: Store) -> Tally:
    """Orders that reach the same world share the rest of their play, so `store` must be pure."""

    @cache
    def play(world: World) -> Tally:
        tallies = [play(world.move(index, store)) for index in world.movable()]
        if not tallies:
            harms = world.final_harms()
            return Tally(1, int(bool(harms)), harms)
        orders, harmed, kinds = zip(*tallies, strict=True)
        return Tally(sum(orders), sum(harmed), frozenset().union(*kinds))

    return play(start)


def play_one_order(world: World, store: Store, chance: random.Random) -> World:
    while movable := world.movable():
        world = world.move(chance.choice(movable), store)
    return world
