"""`fail-gpu NODE`, which the playground puts on the PATH."""

import sys
from pathlib import Path

import click

from dev.nvml import StandIn
from dev.playground.gpu_node import cards_of

_GPU, _OFF_THE_BUS = 3, 79


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("node")
@click.pass_obj
def fail_gpu(nodes: Path, node: str) -> None:
    """Make a GPU of NODE fail until its next reboot."""
    if node not in (names := sorted(each.name for each in nodes.iterdir())):
        raise click.BadParameter(f"the GPU nodes are {', '.join(names)}", param_hint="NODE")
    StandIn(nodes / node, install=False).xid(
        cards_of(node)[_GPU], _OFF_THE_BUS, "GPU has fallen off the bus."
    )
    click.echo(
        f"The kernel log of {node} now says that GPU {_GPU} has fallen off the bus (Xid {_OFF_THE_BUS})."
    )


if __name__ == "__main__":
    fail_gpu(sys.argv[2:], "fail-gpu", obj=Path(sys.argv[1]) / "nodes")
