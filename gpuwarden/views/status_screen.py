"""The fleet's status on one screen."""

from collections import Counter
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpulabels.upgrade import UPGRADE_DONE
from gpuwarden.fleet.node_state import NodeState
from gpuwarden.views.terminal import STATE_STYLES, counted, plain, say, section, table
from kubeio.objects import Json

# Each state has a mark of its own, so that the map reads without colour.
_MARKS = {
    NodeState.SERVING: "#",
    NodeState.OPTED_OUT: "-",
    NodeState.UNKNOWN: "?",
    NodeState.STARTING: "s",
    NodeState.CORDONED: "c",
    NodeState.CLOSED: "=",
    NodeState.UPGRADING: "u",
    NodeState.PAUSED: "p",
    NodeState.DEGRADED: "!",
    NodeState.PARTLY_SERVING: "%",
    NodeState.NOT_SERVING: "X",
    NodeState.FAILED: "F",
}
_MOST_CELLS = 500
_BAR_WIDTH = 40
_MOST_POOLS = 12
_MOST_CAUSES = 5
_MOST_VALUES = 2
_OUT_OF_SERVICE = ("failed", "closed", "paused", "upgrading", "cordoned")


def print_status(console: Console, status: Json) -> None:
    total = status["total"]
    headline = (
        f"{total['serving']:,} of {counted(total['nodes'], 'GPU node')} serving, "
        f"{total['gpusOnOffer']:,} of {counted(total['gpusPresent'], 'GPU')} on offer."
    )
    say(console, headline, "bold")
    if unknown := total["nodesWithUnknownGpuCount"]:
        say(console, f"The number of GPUs is not known for {counted(unknown, 'node')}.")
    # The worst are kept where there are too many for a screen.
    pools = sorted(status["pools"], key=lambda pool: pool["serving"] - pool["nodes"])[:_MOST_POOLS]
    if pools := sorted(pools, key=lambda pool: pool["name"]):
        say(console)
        console.print(_pool_table(pools))
        if hidden := len(status["pools"]) - len(pools):
            say(console, f"and {counted(hidden, 'more pool')} (-o json)")
        say(console)
        console.print(_map(pools, as_bars=total["nodes"] > _MOST_CELLS))
        console.print(Text("   ").join(_legend(state, count) for state, count in total["states"].items()))
    section(console, "Commonest causes", map(_cause, status["causes"][:_MOST_CAUSES]))
    if status["upgrade"].keys() - {UPGRADE_DONE}:
        section(
            console,
            "Driver upgrade",
            [", ".join(f"{count:,} {state}" for state, count in status["upgrade"].items())],
        )
    section(console, "Not checked", status["notChecked"])
    say(console)
    found = f"{counted(status['faults'], 'fault')}, {counted(status['warnings'], 'warning')}"
    say(
        console,
        f"{found}. `gpuwarden audit` lists them." if status["faults"] or status["warnings"] else f"{found}.",
    )


def _pool_table(pools: Sequence[Json]) -> Table:
    rows = table("Pool", "Serving", "GPUs on offer", "Out of service", "Drivers", "MIG layouts")
    for pool in pools:
        rows.add_row(
            plain(pool["name"], style="cyan"),
            f"{pool['serving']:,} of {pool['nodes']:,}",
            f"{pool['gpusOnOffer']:,} of {pool['gpusPresent']:,}",
            ", ".join(f"{pool[name]:,} {name}" for name in _OUT_OF_SERVICE if pool[name]),
            plain(_commonest(pool["driverVersions"])),
            plain(_commonest(pool["migLayouts"])),
        )
    return rows


def _commonest(counts: Mapping[str, int]) -> str:
    shown = [f"{value} ({count:,})" if len(counts) > 1 else value for value, count in counts.items()]
    hidden = len(shown) - _MOST_VALUES
    return ", ".join(shown[:_MOST_VALUES]) + (f", {hidden} more" if hidden > 0 else "")


def _map(pools: Sequence[Json], as_bars: bool) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(overflow="fold", max_width=32)
    grid.add_column(overflow="fold")
    for pool in pools:
        states = _bar(pool["states"]) if as_bars else [member["state"] for member in pool["members"]]
        cells = Text.assemble(*((_MARKS[state], STATE_STYLES[state]) for state in states))
        grid.add_row(plain(pool["name"], style="cyan"), cells)
    return grid


def _bar(counts: Mapping[NodeState, int]) -> list[NodeState]:
    """Every state gets a cell, so that one failed node among thousands shows."""
    total = sum(counts.values())
    widths = Counter({state: max(1, count * _BAR_WIDTH // total) for state, count in counts.items()})
    widths[widths.most_common(1)[0][0]] += _BAR_WIDTH - widths.total()
    return list(widths.elements())


def _legend(state: NodeState, count: int) -> Text:
    return Text.assemble((_MARKS[state], STATE_STYLES[state]), f" {state} {count:,}")


def _cause(cause: Json) -> str:
    nodes = cause["nodes"]
    examples = ", ".join(nodes if len(nodes) <= 2 else [*nodes[:2], "..."])
    return f"{counted(len(nodes), 'node')}: {cause['cause']} ({examples})"
