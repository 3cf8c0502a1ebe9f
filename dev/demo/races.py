"""Three races between NVIDIA's writers, each on a bare API server and then behind gpuwarden."""

from dataclasses import dataclass

from rich.console import Console
from rich.table import Table
from rich.text import Text

from dev.control_plane import NODES, ControlPlane
from dev.demo.report import recorded
from dev.races import writers
from dev.races.stores import Accounts
from dev.races.world import World
from dev.races.writers import Actor

(PLUGIN,) = writers.deploy("device-plugin")
LABELLED = dict.fromkeys(writers.CONTAINER + writers.deploy("nvsm"), "true")


@dataclass(frozen=True)
class Race:
    title: str
    labels: dict[str, str]
    actors: tuple[Actor, Actor]
    order: tuple[int, ...]


RACES = (
    Race(
        "An admin switches the device plugin off while the operator labels a new node",
        {},
        (writers.operator(writers.CONTAINER), writers.admin({PLUGIN: "false"})),
        (0, 1, 0),
    ),
    Race(
        "A MIG change ends in the middle of a driver upgrade",
        LABELLED,
        (writers.mig_manager(), writers.driver_manager()),
        (0, 1, 0, 1, 0),
    ),
    Race(
        "The driver manager writes back a pause that is over",
        LABELLED,
        (writers.mig_manager(), writers.driver_manager()),
        (0, 0, 1, 0, 1),
    ),
)


@dataclass(frozen=True)
class Run:
    steps: list[tuple[str, str]]
    harms: list[str]


def play(plane: ControlPlane, console: Console) -> None:
    accounts = Accounts(plane)
    bare = [_run(plane, accounts, race) for race in RACES]
    with recorded(plane):
        protected = [_run(plane, accounts, race) for race in RACES]
    for race, without, within in zip(RACES, bare, protected, strict=True):
        console.rule(race.title)
        for heading, run in (("Without gpuwarden", without), ("With gpuwarden", within)):
            table = Table(heading, "stored gpu.deploy.device-plugin", box=None, padding=(0, 1))
            table.columns[0].width, table.columns[1].overflow = 29, "fold"
            for row in run.steps:
                table.add_row(*row)
            result = Text("; ".join(run.harms), "bold red") if run.harms else Text("no harm", "bold green")
            table.add_row("", result)
            console.print(table, "")
        if within.harms or not without.harms:
            raise RuntimeError(f"unexpected outcome: {race.title}")


def _run(plane: ControlPlane, accounts: Accounts, race: Race) -> Run:
    node = plane.create_node(race.labels)
    store, world, order = accounts.store_on(node), World.start(race.labels, race.actors), iter(race.order)
    steps = [("at the start", plane.labels(node).get(PLUGIN, "(absent)"))]
    while movable := world.movable():
        index = next(order, movable[0])
        step, (done, snapshot) = world.next_step(index), world.progress[index]
        world = world.move(index, store)
        if step is writers.READ or step.patch(dict(snapshot)):
            refused = ": 409 Conflict" if world.progress[index].done < done else ""
            text = f"{race.actors[index].name} {step.intent.value}{refused}"
            steps.append((text, plane.labels(node).get(PLUGIN, "(absent)")))
    plane.admin.delete(f"{NODES}/{node}")
    return Run(steps, sorted(world.final_harms()))
