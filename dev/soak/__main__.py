from collections import Counter

import click
from rich.console import Console
from rich.table import Table

from dev.control_plane import HAS_MUTATING_POLICY
from dev.soak.report import damage_by_phase, harmed, promises
from dev.soak.run import Soak, soak_with_gpuwarden, soak_without_gpuwarden

# Those after "by managers" count only managers' writes.
_COLUMNS = (
    "writes",
    "operator refused",
    "by managers",
    "failed open",
    "harmful as sent",
    "lost an opt-out",
    "started an operand",
    "refused",
)
_NODES_WITHOUT_GPUWARDEN = 200


@click.command()
@click.option("--seconds", default=500, show_default=True, help="Of traffic; a tenth runs without gpuwarden.")
@click.option("--nodes", default=5000, show_default=True, type=click.IntRange(200))
@click.option(
    "--repair-policy/--no-repair-policy",
    default=HAS_MUTATING_POLICY,
    help="On where this version of Kubernetes has it. Off shows what an outage costs an older cluster.",
)
def main(seconds: int, nodes: int, repair_policy: bool) -> None:
    """Exits 1 if a promise is broken."""
    if repair_policy and not HAS_MUTATING_POLICY:
        raise click.UsageError("the repair policy needs KUBERNETES_VERSION 1.34 or later")
    console = Console(highlight=False)
    soak = soak_with_gpuwarden(seconds * 0.9, nodes, console.log, repair_policy=repair_policy)
    console.log("without gpuwarden")
    bare = soak_without_gpuwarden(seconds * 0.1, _NODES_WITHOUT_GPUWARDEN)

    _show_counts(soak, console)
    for name, races in (("With gpuwarden, faults included", soak.races), ("Without gpuwarden", bare)):
        console.print(f"{name}: {sum(map(harmed, races))} of {len(races)} races did harm")
    verdicts = promises(soak, bare)
    for each in verdicts:
        mark = "[green]kept[/]  " if each.is_kept else "[red]BROKEN[/]"
        console.print(f"{mark} {each.text}: {each.broken} of {each.chances} failed")
    raise SystemExit(0 if all(each.is_kept for each in verdicts) else 1)


def _show_counts(soak: Soak, console: Console) -> None:
    damage = Table("Phase", *_COLUMNS)
    for phase, counts in damage_by_phase(soak).items():
        damage.add_row(phase, *(str(counts[column]) for column in _COLUMNS))
    console.print(damage)
    refused = (w for race in soak.races for w in race.writes if w.actor.pause and w.status not in (0, 200))
    for (phase, message), count in Counter((w.phase, w.message) for w in refused).most_common(5):
        console.print(f"Managers refused, {count} times in '{phase}': {message}", markup=False)
    writes = soak.log.controller_writes
    closings, lifts = sum(w.adds_quarantine for w in writes), sum(w.changes_labels for w in writes)
    console.print(
        f"The controller stored {len(writes)} writes: {closings} closed a node and {lifts} lifted a pause. "
        f"{soak.log.controller_statuses.count(409)} more lost to another writer"
    )
    for fate, count in Counter(each.fate for each in soak.strandings).items():
        console.print(f"{count} pauses were left by a manager that was {fate.value}")
    console.print("A replica's PSS after each phase, in MiB:", *(f"{each:.0f}" for each in soak.memory_mib))


if __name__ == "__main__":
    main()
