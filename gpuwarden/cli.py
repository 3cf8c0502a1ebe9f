"""The entry point of `gpuwarden`."""

import click

from kubeio.commands import LazyGroup

SUBCOMMANDS = {
    "audit": "webhook.commands.audit:audit",
    "check": "webhook.commands.check:check",
    "cleanup": "webhook.commands.cleanup:cleanup",
    "doctor": "webhook.commands.doctor:doctor",
    "explain": "webhook.commands.explain:explain",
    "serve": "webhook.commands.serve:serve",
    "unpause": "webhook.commands.unpause:unpause",
}


@click.group(cls=LazyGroup, subcommands=SUBCOMMANDS, api_failure_code=2)
@click.version_option(package_name="gpuwarden")
def main() -> None:
    """Keeps the labels and operands of NVIDIA GPU nodes consistent."""
