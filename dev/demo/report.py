"""A trial, one node's history, and the report of all that the scenes have played."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from dev.control_plane import NODES, ControlPlane
from dev.demo.commands import run
from dev.operator_objects import existing
from dev.webhook import Webhook, guarded
from dev.writes import account_client
from kubeio.client import Client
from kubeio.objects import Json

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
NAMESPACE = "gpuwarden"


@contextmanager
def recorded(plane: ControlPlane, config: Json | None = None) -> Iterator[Webhook]:
    """A webhook whose work is in the closing report."""
    plane.ensure_account(NAMESPACE)
    with guarded(plane, config, kubeconfig=plane.kubeconfig, namespace=NAMESPACE) as webhook:
        yield webhook
        webhook.shut_down()


def play(plane: ControlPlane, console: Console) -> None:
    console.rule("Who switched the device plugin back on?")
    console.print(
        "In a trial every rule only warns. Alice switches the plugin off, and a stale write undoes it.\n"
    )
    alice, driver_manager = Client(str(plane.user("alice"))), account_client(plane, "nvidia-driver")
    with existing(plane, NODES, {"metadata": {"name": "gpu-7", "labels": {PLUGIN: "true"}}}):
        with recorded(plane, {"trial": True}):
            _set_plugin(alice, "kubectl-label", "false")
            _set_plugin(driver_manager, "driver-manager", "true")
        history = run(plane, console, "history", "gpu-7")
    if "alice asked" not in history or "[manager-opt-out]" not in history:
        raise RuntimeError("the history lacks one of the two writes")

    console.rule("The report of what has just been played")
    report = run(plane, console, "report")
    for expected in (
        "operator-stale-overwrite",
        "manager-own-pause",
        "unknown-config",
        "would have repaired",
    ):
        if expected not in report:
            raise RuntimeError(f"the report lacks {expected}")


def _set_plugin(client: Client, program: str, value: str) -> None:
    client.patch(
        f"{NODES}/gpu-7", {"metadata": {"labels": {PLUGIN: value}}}, params={"fieldManager": program}
    )
