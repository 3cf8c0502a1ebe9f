"""`gpuwarden doctor`"""

from collections.abc import Sequence
from dataclasses import asdict

import click

from gpuwarden.commands.fleet_options import COULD_NOT_LOOK, target_options
from gpuwarden.commands.options import own_namespace_option
from gpuwarden.commands.output import formats_option, print_json
from gpuwarden.doctor.examination import examine
from gpuwarden.doctor.installation import AmbiguousError
from gpuwarden.doctor.results import CheckResult, Status
from gpuwarden.sources.target import ClusterTarget
from kubeio.commands import CommandError
from kubeio.logs import printable

_FORMAT_VERSION = 1
_COLOURS = {Status.OK: "green", Status.WARNING: "yellow", Status.FAILED: "red"}


@click.command()
@target_options
@own_namespace_option()
@click.option(
    "--webhook-configuration",
    metavar="NAME",
    help="The release's webhook configuration. Default: find it by its label.",
)
@click.option(
    "--expect",
    metavar="HOOK",
    multiple=True,
    help="Fail if this hook, or repair-policy, is absent. Repeatable.",
)
@formats_option("text")
def doctor(
    target: ClusterTarget,
    own_namespace: str | None,
    webhook_configuration: str | None,
    expect: Sequence[str],
    output: str,
) -> None:
    """Prove with dry runs that the installed webhooks work. Changes nothing.

    Exits 1 if a check fails, and 2 if it could not look.
    """
    results = []
    try:
        for result in examine(target.client(), own_namespace, webhook_configuration, expect):
            results.append(result)
            if output == "text":
                click.echo(_line(result))
    except AmbiguousError as error:
        raise CommandError(error, COULD_NOT_LOOK) from error
    failed = any(result.status is Status.FAILED for result in results)
    if output == "json":
        print_json({"version": _FORMAT_VERSION, "passed": not failed, "checks": list(map(asdict, results))})
    raise SystemExit(1 if failed else 0)


def _line(result: CheckResult) -> str:
    status = click.style(f"{result.status:8}", fg=_COLOURS.get(result.status))
    return f"{status} {printable(result.check):24} {printable(result.message)}"
