"""`gpuwarden-agent run`: the DaemonSet's process."""

import logging
import signal
from pathlib import Path
from typing import Any

import click

from gpulabels.agent import HEARTBEAT_SECONDS
from kubeio.client import Client
from kubeio.commands import CommandError
from kubeio.logs import configure_logging
from nodeagent.gpus.options import probe_options, verdict_options
from nodeagent.gpus.probe import Prober
from nodeagent.monitor import http
from nodeagent.monitor.loops import Agent
from nodeagent.monitor.settings import Settings
from nodeagent.monitor.stored import ClockFile
from nodeagent.operand import Seconds

log = logging.getLogger(__name__)

_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command(context_settings={"show_default": True})
@click.option(
    "--node-name", envvar="NODE_NAME", show_envvar=True, required=True, help="The name of this node."
)
@click.option("--host", default="", show_default="all", help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(1, 65535), default=9440, help="The port for /verdict, /metrics, /healthz."
)
@click.option("--interval", type=Seconds(), default=30, help="The time between probes.")
@click.option("--stuck-after", type=Seconds(), default=1800, help="The age at which a pause is stuck.")
@click.option(
    "--heartbeat",
    type=Seconds(),
    default=HEARTBEAT_SECONDS,
    help="The longest gap between writes. Do not raise it, or `audit` calls the agent silent.",
)
@click.option("--settle", type=Seconds(), default=10, help="How long writes wait after a vGPU or CC change.")
@click.option(
    "--publish-gfd-labels", is_flag=True, help="Publish GFD's nvidia.com/ labels where GFD does not."
)
@click.option("--gfd-wait", type=Seconds(), default=300, help="How long to wait after GFD's labels vanish.")
@click.option(
    "--state-dir",
    type=_FOLDER,
    default="/var/lib/gpuwarden",
    help="The folder that keeps clocks and Xids across restarts.",
)
@click.option(
    "--pod-resources-socket",
    metavar="PATH",
    default="/var/lib/kubelet/pod-resources/kubelet.sock",
    help="Where the kubelet tells which GPUs a pod holds. Asked only on a failed node.",
)
@click.option(
    "--reboot-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A file to keep, for kured, while the controller asks for this node's reboot.",
)
@probe_options
@verdict_options
def run(
    host: str, port: int, state_dir: Path, driver_roots: tuple[str, ...], nvml_timeout: float, **options: Any
) -> None:
    """Probe this node's GPUs, and keep their health and inventory on the Node."""
    settings = Settings(**options)
    configure_logging()
    prober = Prober(driver_roots, nvml_timeout, settings.validations_dir)
    agent = Agent(settings, Client(), prober, ClockFile(state_dir))
    try:
        listener = http.listen(host, port)
    except (OSError, TypeError) as error:  # The second is for a name that cannot be encoded.
        raise CommandError(f"cannot listen on {host or 'every address'}, port {port}: {error}", 1) from error
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: agent.stop())
    log.info("agent started", extra={"node": settings.node_name, "port": port})
    if not agent.run(lambda: http.serve(listener, agent.routes, agent.queries)):
        raise SystemExit(1)
