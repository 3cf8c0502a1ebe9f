"""`gpuwarden completion`, and the node names that a shell asks for."""

import os
import re
import threading
from contextlib import suppress
from dataclasses import fields, replace

import click
from click.shell_completion import BashComplete, add_completion_class, get_completion_class

from gpuwarden.sources.target import ClusterTarget
from kubeio.client import TABLE
from kubeio.objects import NODES, listed

_PATIENCE = 3.0
# bash would expand anything else.
_NODE_NAME = re.compile(r"[a-z0-9.-]+")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that makes a shell complete commands, flags, rule ids and node names.

    \b
    bash, in ~/.bashrc:    source <(gpuwarden completion bash)
    zsh, after compinit:   source <(gpuwarden completion zsh)
    fish, in config.fish:  gpuwarden completion fish | source
    """
    completer = get_completion_class(shell)
    assert completer
    root = click.get_current_context().find_root().command
    click.echo(completer(root, {}, "gpuwarden", "_GPUWARDEN_COMPLETE").source())


@add_completion_class
class WholeWordsBash(BashComplete):
    """bash hands over `--context=a:b` as five words, which would name another cluster or none."""

    def get_completion_args(self) -> tuple[list[str], str]:
        pieces, incomplete = super().get_completion_args()
        words: list[str] = []
        for before, piece in zip(["", *pieces], pieces, strict=False):
            if words and any(each and not each.strip("=:@") for each in (before, piece)):
                words[-1] += piece
            else:
                words.append(piece)
        # What follows the sign is the value that is being typed.
        return [*words[:-1], *(each.removesuffix("=") for each in words[-1:])], incomplete


def complete_nodes(context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    """Offers nothing, and says nothing, if the cluster gives no quick answer."""
    if context.params.get("files"):
        return []
    given = {each.name: value for each in fields(ClusterTarget) if (value := context.params.get(each.name))}
    target, names = replace(ClusterTarget(**given), request_timeout=_PATIENCE), list[str]()
    # A credential plugin must neither prompt nor print in the middle of the line.
    with open(os.devnull, "r+") as nothing:  # noqa: PTH123
        for descriptor in (0, 2):
            os.dup2(nothing.fileno(), descriptor)
    # No timeout of a request covers that plugin, or the lookup of the server's name.
    asking = threading.Thread(target=lambda: names.extend(_node_names(target)), daemon=True)
    asking.start()
    asking.join(_PATIENCE)
    kind = "node/" * typed.startswith("node/")
    return sorted(kind + name for name in names if (kind + name).startswith(typed))


def _node_names(target: ClusterTarget) -> list[str]:
    """A table from the server's cache is a small share of the nodes themselves."""
    with suppress(Exception):
        table = target.client().cached_list(NODES, {"includeObject": "None"}, accept=TABLE)
        return list(filter(_NODE_NAME.fullmatch, (row["cells"][0] for row in listed(table, "rows"))))
    return []
