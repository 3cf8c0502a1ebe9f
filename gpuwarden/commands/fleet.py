"""`gpuwarden status`, `gpuwarden audit` and `gpuwarden explain`, which read one fleet and change nothing."""

from collections.abc import Callable, Sequence
from difflib import get_close_matches

import click

from gpuconfig.outcomes import Action
from gpuconfig.rules import RULES
from gpuwarden.audit.chosen_rules import audit_of_rules
from gpuwarden.audit.run import audit_of
from gpuwarden.commands.completion import complete_nodes
from gpuwarden.commands.fleet_options import (
    COULD_NOT_LOOK,
    read_fleet,
    reader_options,
    rereading_options,
    selector_option,
)
from gpuwarden.commands.output import output_option, print_json
from gpuwarden.commands.pod_options import NamedPod, pod_options, read_pod
from gpuwarden.commands.watching import show, watch_option
from gpuwarden.sources.reader import FleetReader
from gpuwarden.views.audit import as_json, print_report
from gpuwarden.views.explain import explanation_of, print_told
from gpuwarden.views.explain_pod import answer_for, pod_as_json, print_pod
from gpuwarden.views.status import print_status, status_of
from gpuwarden.views.terminal import stdout_console
from kubeio.commands import CommandError
from kubeio.logs import shown
from kubeio.objects import Json

_BETWEEN_LOOKS = 5.0
_AUDITED = sorted(name for name, rule in RULES.items() if rule.severity)


def _audited_rules(_context: click.Context, _option: click.Parameter, rules: Sequence[str]) -> Sequence[str]:
    for rule in (each for each in rules if each not in _AUDITED):
        if rule in RULES:
            raise CommandError(f"--rule: {rule} judges only writes, so no audit finds it", COULD_NOT_LOOK)
        guess = "".join(f"; did you mean {each}?" for each in get_close_matches(rule, _AUDITED, 1))
        raise CommandError(f"--rule: there is no rule {shown(rule)}{guess}", COULD_NOT_LOOK)
    return rules


@click.command()
@click.option(
    "--by",
    default="",
    metavar="LABEL",
    help="Make a pool of each value of this label. Default: the config's pools, the usual pool "
    "labels, or the GPU model.",
)
@watch_option
@rereading_options
@selector_option
@output_option
def status(by: str, watch: bool, new_reader: Callable[[], FleetReader], selector: str, output: str) -> None:
    """Show on one screen which nodes serve their GPUs, pool by pool. Changes nothing.

    Exits 2 if it could not look, and otherwise 0.
    """

    def look() -> Json:
        reader = new_reader()
        return status_of(audit_of(read_fleet(reader, selector, is_quick=True)), by)

    show(look, print_status, output, watch, _BETWEEN_LOOKS)


@click.command()
@click.option(
    "--rule",
    "rules",
    multiple=True,
    metavar="ID",
    callback=_audited_rules,
    shell_complete=lambda _context, _option, typed: [each for each in _AUDITED if each.startswith(typed)],
    help="Report only this rule, even where another finding is its cause. Only what is reported counts "
    "for the exit code. Repeatable.",
)
@reader_options
@selector_option
@output_option
def audit(rules: Sequence[str], reader: FleetReader, selector: str, output: str) -> None:
    """Find what is wrong with the GPU nodes. Changes nothing.

    Exits 0 when they are clean or only warned, 1 for faults, and 2 if it could not look.
    """
    fleet = read_fleet(reader, selector)
    if off := [each for each in rules if fleet.cluster.config.rules.get(each) is Action.OFF]:
        raise CommandError(f"--rule: the config turns {off[0]} off, so it would find nothing", COULD_NOT_LOOK)
    found = audit_of_rules(fleet, rules) if rules else audit_of(fleet)
    if output == "json":
        print_json(as_json(found))
    else:
        print_report(stdout_console(), found)
    raise SystemExit(1 if found.faults else 0)


@click.command()
@click.argument("subject", metavar="NODE|pod/NAME", shell_complete=complete_nodes)
@pod_options
@reader_options
@output_option
def explain(subject: str | NamedPod, reader: FleetReader, output: str) -> None:
    """Say whether NODE serves its GPUs, why not, and how to cure what is wrong.

    Of pod/NAME, say why it is Pending, waits in preflight, was rejected or cannot start. For a pod,
    --namespace is the same as -n.

    Exits 2 if it could not look.
    """
    if isinstance(subject, NamedPod):
        answer = answer_for(case := read_pod(reader, subject))
        if output == "json":
            print_json(pod_as_json(case, answer))
        else:
            print_pod(stdout_console(), case, answer)
        return
    told = explanation_of(fleet := read_fleet(reader, node=subject))
    if output == "json":
        print_json(told)
    else:
        print_told(stdout_console(), told, fleet.cluster.cures.gpuwarden("explain", told["node"]))
