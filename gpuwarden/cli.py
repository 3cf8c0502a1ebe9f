"""The entry point of `gpuwarden`."""

import os
from importlib import import_module

import click

from kubeio.commands import LazyGroup

SUBCOMMANDS = {
    "audit": "gpuwarden.commands.fleet:audit",
    "availability": "gpuwarden.commands.availability:availability",
    "check": "gpuwarden.commands.check:check",
    "cleanup": "gpuwarden.commands.cleanup:cleanup",
    "completion": "gpuwarden.commands.completion:completion",
    "controller": "gpuwarden.commands.controller:controller",
    "doctor": "gpuwarden.commands.doctor:doctor",
    "explain": "gpuwarden.commands.fleet:explain",
    "gpus": "gpuwarden.commands.gpus:gpus",
    "history": "gpuwarden.commands.history:history",
    "release": "gpuwarden.commands.release:release",
    "repair": "gpuwarden.commands.repair:repair",
    "report": "gpuwarden.commands.report:report",
    "rollout": "gpuwarden.commands.rollout:rollout",
    "serve": "gpuwarden.commands.serve:serve",
    "snapshot": "gpuwarden.commands.snapshot:snapshot",
    "status": "gpuwarden.commands.fleet:status",
    "unpause": "gpuwarden.commands.unpause:unpause",
}

if "_GPUWARDEN_COMPLETE" in os.environ:
    # It registers a completer for bash, which click looks up before it loads any subcommand.
    import_module("gpuwarden.commands.completion")


@click.group(cls=LazyGroup, subcommands=SUBCOMMANDS, api_failure_code=2)
@click.version_option(package_name="gpuwarden")
def main() -> None:
    """Keeps the labels and operands of NVIDIA GPU nodes consistent."""
