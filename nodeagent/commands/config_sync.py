"""`gpuwarden-agent config-sync`, with the variables and flags of NVIDIA's `config-manager`."""

import signal as signals
import threading
from pathlib import Path

import click

from gpulabels.keys import PLUGIN_CONFIG
from kubeio.client import Client
from kubeio.commands import CommandError
from kubeio.impersonation import Impersonation
from kubeio.logs import configure_logging
from kubeio.request_options import request_options
from nodeagent.configsync.choice import Defaults, Fallback, NoConfigError
from nodeagent.configsync.files import ConfigFiles, LinkError
from nodeagent.configsync.sync import ConfigSync
from nodeagent.configsync.target import SignalTarget
from nodeagent.node_watch import NODES, Follower
from nodeagent.operand import TERMINATED, Seconds, exit_on_sigterm, variable


def _strategies(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[Fallback]:
    words = ",".join(values).replace(",", " ").split()
    if unknown := [word for word in words if word not in list(Fallback)]:
        raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(Fallback)}")
    return [Fallback(word) for word in words]


@click.command("config-sync")
@variable("NODE_NAME", required=True, help="The node whose label is followed.")
@variable("KUBECONFIG", help="The kubeconfig. Without one, the pod's service account is used.")
@request_options
@variable("NODE_LABEL", default=PLUGIN_CONFIG, help="The label that names the config.")
@variable("CONFIG_FILE_SRCDIR", required=True, help="The folder of configs.")
@variable("CONFIG_FILE_DST", required=True, help="The symlink to keep.")
@variable("DEFAULT_CONFIG", default="", help="Used when the label is unset or empty.")
@variable(
    "FALLBACK_STRATEGIES",
    multiple=True,
    callback=_strategies,
    help="Tried in order when there is no default: named, single, empty. Separated by commas.",
)
@variable("ONESHOT", type=bool, default=False, help="Apply once and exit.")
@variable("SEND_SIGNAL", type=bool, default=True, help="Signal a process after a change.")
@variable("SIGNAL", type=click.IntRange(1, signals.NSIG - 1), default=1, help="The signal's number.")
@variable("PROCESS_TO_SIGNAL", default="nvidia-device-plugin", help="The argv[0] of that process.")
@variable("RELOAD_ON_EDIT", type=bool, default=False, help="Signal after an edit of the active config too.")
@variable("WAIT_SECONDS", type=Seconds(), default=90, help="How long a one-shot run waits for its config.")
@variable("POLL_SECONDS", type=Seconds(), default=2, help="How often the folder is looked at.")
def config_sync(
    node_name: str,
    kubeconfig: str | None,
    as_user: str,
    as_groups: tuple[str, ...],
    request_timeout: float | None,
    node_label: str,
    config_file_srcdir: str,
    config_file_dst: str,
    default_config: str,
    fallback_strategies: list[Fallback],
    oneshot: bool,
    send_signal: bool,
    signal: int,
    process_to_signal: str,
    reload_on_edit: bool,
    wait_seconds: float,
    poll_seconds: float,
) -> None:
    """Link the config file that the node's label names, and signal its reader."""
    exit_on_sigterm(TERMINATED if oneshot else 0)
    configure_logging()
    sync = ConfigSync(
        node_label,
        Defaults(default_config, fallback_strategies),
        ConfigFiles(Path(config_file_srcdir), Path(config_file_dst)),
        SignalTarget(process_to_signal, signal) if send_signal else None,
        reload_on_edit=reload_on_edit,
    )
    client = Client(kubeconfig, acting=Impersonation(as_user, as_groups), limit=request_timeout)
    node = Follower(client, NODES, node_name, threading.Event(), metadata_only=True)
    if not oneshot:
        sync.run_forever(node, poll=poll_seconds)
    try:
        sync.run_once(node, wait=wait_seconds, poll=poll_seconds)
    except (NoConfigError, LinkError) as error:
        raise CommandError(error, 1) from error
