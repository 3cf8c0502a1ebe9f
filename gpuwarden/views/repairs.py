"""The nodes in repair, as JSON and as a screen."""

from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console

from gpulabels.repair import RepairStage
from gpuwarden.fleet.clock import in_utc
from gpuwarden.fleet.cures import Cures
from gpuwarden.objects.node import Node
from gpuwarden.objects.occupant import Occupant
from gpuwarden.repair.emptying import in_the_way, why_spared
from gpuwarden.repair.record import repair_on
from gpuwarden.repair.requests import is_requested
from gpuwarden.views.terminal import Command, plain, say, section, table
from gpuwarden.views.times import in_json
from kubeio.objects import Json

_MOST_PODS_SHOWN = 10


def is_in_repair(node: Node) -> bool:
    return repair_on(node) is not None or node.wants_repair


def repairs_among(nodes: Iterable[Node], pods: Mapping[str, Sequence[Occupant]] | None = None) -> list[Json]:
    """With `pods`, by node, each also names those that it waits for."""
    return [
        _repair_of(node) | ({} if pods is None else {"pods": _pods(pods.get(node.name, ()))})
        for node in sorted(filter(is_in_repair, nodes), key=lambda node: node.name)
    ]


def _repair_of(node: Node) -> Json:
    record = repair_on(node)
    is_given_up = record is not None and record.stage is RepairStage.GIVEN_UP
    return {
        "node": node.name,
        "stage": str(record.stage) if record else "unrecorded",
        "since": in_utc(record.since) if record else "",
        "stageBeganAt": record and in_json(record.since),
        "requestStands": is_requested(node),
        "attempts": record.tries if record else 0,
        "waitsFor": record.detail if record and not is_given_up else "",
        "givenUpBecause": record.detail if record and is_given_up else "",
        "cards": list(record.cards) if record else [],
    }


def _pods(occupants: Sequence[Occupant]) -> list[Json]:
    return [
        {"name": str(each), "owner": each.owner, "hasGpus": bool(each.gpu_sign), "spared": why_spared(each)}
        for each in in_the_way(occupants)
    ]


def repair_in_brief(repair: Json) -> str:
    if repair["givenUpBecause"]:
        return f"its repair was given up, as {repair['givenUpBecause']}"
    return f"its repair is at the stage {repair['stage']}" + (
        repair["waitsFor"] and f", and waits for {repair['waitsFor']}"
    )


def print_repairs(console: Console, repairs: Sequence[Json], cures: Cures) -> None:
    if not repairs:
        hint = "If repairs are not enforced, `gpuwarden report` says which would be."
        say(console, f"No node is in repair. {hint}")
        return
    rows = table("Node", "Stage", "Since", "Attempts", "Waits for")
    for each in repairs:
        waits = f"a person, as {each['givenUpBecause']}" if each["givenUpBecause"] else each["waitsFor"]
        rows.add_row(*map(plain, (each["node"], each["stage"], each["since"], str(each["attempts"]), waits)))
    console.print(rows)
    for each in repairs:
        lines = list(map(_pod_in_words, each["pods"][:_MOST_PODS_SHOWN]))
        more = len(each["pods"]) - len(lines)
        section(console, f"Pods on {each['node']}", [*lines, *[f"and {more} more"] * bool(more)])
    given_up = (uuid for each in repairs if each["givenUpBecause"] for uuid in each["cards"])
    section(console, "For the vendor", (Command(cures.ticket(uuid)) for uuid in given_up))


def _pod_in_words(pod: Json) -> str:
    facts = (
        pod["owner"],
        "has GPUs" * pod["hasGpus"],
        pod["spared"] and f"never evicted, as {pod['spared']}",
    )
    return f"{pod['name']} ({'; '.join(filter(None, facts))})"
