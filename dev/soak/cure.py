"""Runs the real `audit` and `unpause` over what the controller left."""

import json
import os
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass

from dev.control_plane import ControlPlane
from dev.operator_objects import manager_pod
from dev.soak.strandings import PODS, pauses_on
from dev.soak.traffic import Race
from dev.tools import own_command
from kubeio.objects import Json

Pauses = set[tuple[str, str]]
"""(node, pause)"""


@dataclass(frozen=True)
class Cure:
    live: Pauses
    """Held by a manager whose race was under way when the traffic ended."""
    found: Pauses
    """Called abandoned."""
    doubted: Pauses
    """Called perhaps abandoned."""
    remaining: Pauses
    """On the nodes of `found`, after `unpause`."""


def audit_and_unpause(plane: ControlPlane, races: Iterable[Race]) -> Cure:
    live: Pauses = set()
    for race in (each for each in races if not each.has_ended):
        held = pauses_on(plane.labels(race.node))
        for actor, at in zip(race.world.actors, race.world.progress, strict=True):
            if actor.pause and at.done < len(actor.steps):
                live |= {(race.node, pause) for pause in held & {actor.pause}}
                plane.admin.create(PODS, manager_pod(actor.account, race.node))

    report = json.loads(_gpuwarden(plane, "audit", "--output=json", exits=(0, 1)))
    found = _named(report, "pause-abandoned")
    remaining: Pauses = set()
    for node in sorted({node for node, _ in found}):
        _gpuwarden(plane, "unpause", node, "--yes")
        remaining |= {(node, pause) for pause in pauses_on(plane.labels(node))}
    return Cure(live, found, _named(report, "pause-maybe-abandoned"), remaining)


def _named(report: Json, rule: str) -> Pauses:
    items = (item for finding in report["findings"] if finding["rule"] == rule for item in finding["items"])
    return {(item["name"], item["message"].split()[0]) for item in items}


def _gpuwarden(plane: ControlPlane, *arguments: str, exits: tuple[int, ...] = (0,)) -> str:
    command = [str(own_command("gpuwarden")), *arguments, "--operator-namespace=gpu-operator"]
    env = {**os.environ, "KUBECONFIG": str(plane.kubeconfig)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    if done.returncode not in exits:
        raise RuntimeError(f"gpuwarden {' '.join(arguments)} exited {done.returncode}: {done.stderr}")
    return done.stdout
