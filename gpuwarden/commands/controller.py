"""`gpuwarden controller`"""

import gc
import logging
import signal
import socket

import click

from gpuconfig.settings.config import Config
from gpulabels.controller import COMPONENT
from gpuwarden.commands.options import checked_name, config_option
from gpuwarden.controller.features import FEATURES
from gpuwarden.controller.loop import Controller
from gpuwarden.controller.port import listen
from kubeio.client import Client
from kubeio.commands import CommandError
from kubeio.lease import Lease
from kubeio.logs import configure_logging
from kubeio.tasks import supervise

log = logging.getLogger(__name__)

# By default, the short-lived objects of each plan and audit have the collector walk the whole cache.
_OBJECTS_BETWEEN_COLLECTIONS = 30_000


@click.command(context_settings={"show_default": True})
@click.option(
    "--namespace",
    default="gpuwarden",
    callback=checked_name,
    help="The namespace of its Lease, its history and the agents.",
)
@click.option(
    "--lease",
    "lease_name",
    default=COMPONENT,
    callback=checked_name,
    help="The name of the Lease that elects the leader.",
)
@click.option("--host", default="0.0.0.0", help="The address to listen on.")
@click.option(
    "--port", default=9442, type=click.IntRange(1, 65535), help="The port for /metrics and /healthz."
)
@config_option
def controller(namespace: str, lease_name: str, host: str, port: int, config: Config) -> None:
    """Close failed nodes, lift abandoned pauses, open new nodes, and keep auditing the fleet.

    Unless the config says `enforce`, it only reports what it would do.
    """
    configure_logging()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    client = Client()
    lease = Lease(client, namespace, lease_name, socket.gethostname())
    running = Controller(client, config, namespace, lease)
    try:
        server = listen(host, port, running.metrics.registry, running.is_alive)
    except (OSError, TypeError) as error:  # The second is for a name that cannot be encoded.
        raise CommandError(f"cannot listen on {host}, port {port}: {error}", 1) from error
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: running.stop())
    log.info(
        "controller started", extra={each.name: config.mode_of(each.name) for each in FEATURES if each.acts}
    )
    supervise("port", server.serve_forever)
    running.run()
