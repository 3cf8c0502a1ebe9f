"""Everything about one node, for a person."""

from collections.abc import Iterator

from rich.console import Console

from gpulabels import keys
from gpulabels.settings import STATE_KEY_OF
from gpulabels.upgrade import UPGRADE_REQUIRED
from gpuwarden.fleet.audit import NODE_CHECKS, find_problems
from gpuwarden.fleet.nodes import AGENT_CONDITIONS, Node
from gpuwarden.fleet.reasons import operand_reasons, workload_of
from gpuwarden.fleet.survey import Survey
from gpuwarden.fleet.terminal import Command, plain, say, section, table
from webhook.findings import shown


def print_explanation(console: Console, survey: Survey, node: Node) -> None:
    problems = find_problems(survey, NODE_CHECKS)
    policy = survey.catalog.policy
    pods, why_unknown = survey.pods_on({node.name})
    if pods is None:
        survey.could_not_check("the operands' pods", why_unknown)

    product = node.labels.get(keys.GPU_PRODUCT, "GPU model unknown")
    say(console, f"Node {node.name}", "bold")
    say(console, f"{product}, {workload_of(node.labels, policy)} workload")
    say(console)
    operands = table("Operand", "State", "Why")
    for reason in operand_reasons(node.labels, policy, None if pods is None else pods[node.name]):
        operands.add_row(*map(plain, reason))
    console.print(operands)

    section(console, "Pauses", map(str, survey.holds.get(node.name, ())))
    section(console, "Config", _configs(node))
    section(console, "Agent", _conditions(node))
    findings = [
        line
        for each in problems
        for line in (f"{each.severity} [{each.rule}] {each.message}", Command(f"    {each.command}"))
    ]
    section(console, "Findings", findings or ["none"])
    section(console, "Not checked", survey.unchecked)


def _configs(node: Node) -> Iterator[str]:
    for key, state_key in STATE_KEY_OF.items():
        desired, state = node.labels.get(key), node.labels.get(state_key)
        if desired is not None or state is not None:
            yield f"{key}: desired {shown(desired)}, state {shown(state)}"
    if (desired := node.labels.get(keys.PLUGIN_CONFIG)) is not None:
        yield f"{keys.PLUGIN_CONFIG}: desired {shown(desired)}; the plugin reports no state"
    if state := node.labels.get(keys.UPGRADE_STATE):
        queued = ", queued until an upgrade slot is free" if state == UPGRADE_REQUIRED else ""
        yield f"{keys.UPGRADE_STATE}: {shown(state)}{queued}"


def _conditions(node: Node) -> Iterator[str]:
    for name in AGENT_CONDITIONS:
        if condition := node.conditions.get(name):
            when = f" (as of {condition.heartbeat.isoformat()})" if condition.heartbeat else ""
            yield f"{name} is {condition.status}: {condition.message}{when}"
