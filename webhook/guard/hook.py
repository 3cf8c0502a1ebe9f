"""`/mutate/nodes`: picks the guard's rules by the writer. Anyone else's word is final."""

from dataclasses import replace

from webhook.config import Config
from webhook.findings import Finding, Ruling, Verdict, apply_actions, pointer
from webhook.guard.managers import judge_manager
from webhook.guard.operator import judge_operator
from webhook.outcomes import Outcome
from webhook.review import LabelWrite, Request
from webhook.writers import PAUSE_OF, Writer


def guard_node(request: Request, config: Config) -> Verdict:
    return guard_write(request.user_info.username, LabelWrite.of(request), config)


def guard_write(username: str, write: LabelWrite, config: Config) -> Verdict:
    writer = config.writer_table.of_user(username)
    if writer is None:
        return Verdict("other")
    findings = judge_operator(write) if writer is Writer.OPERATOR else judge_manager(write, PAUSE_OF[writer])
    rulings = apply_actions(findings, config.actions_on(write))
    return Verdict(writer, rulings if write.sent else _with_labels_map(rulings), conflict=True)


def _with_labels_map(rulings: tuple[Ruling, ...]) -> tuple[Ruling, ...]:
    """A request that removes every label has no map for a repair to add to."""
    for index, ruling in enumerate(rulings):
        if ruling.outcome is Outcome.REPAIRED:
            create = {"op": "add", "path": pointer("metadata", "labels"), "value": {}}
            finding: Finding = replace(ruling.finding, patch=(create, *ruling.finding.patch))
            return (*rulings[:index], replace(ruling, finding=finding), *rulings[index + 1 :])
    return rulings
