"""`/mutate/nodes`: picks the guard's rules by the writer. Anyone else's word is final."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from gpuconfig.outcomes import Action, Outcome
from gpuconfig.settings.config import Config
from gpuconfig.writers import PAUSE_OF, Writer
from gpulabels.deploy import TRACE_ANNOTATION
from webhook.findings import Finding, Ruling, Verdict, apply_actions, pointer
from webhook.guard.cordon import KEPT_CORDON, UNCORDONERS, judge_uncordon
from webhook.guard.managers import judge_manager
from webhook.guard.operator import judge_operator
from webhook.guard.repairs import repair
from webhook.guard.trace import CORDON_FIELD, Traced, read_trace
from webhook.review import Change, LabelWrite, Request

_REMOVE_TRACE = {"op": "remove", "path": pointer("metadata", "annotations", TRACE_ANNOTATION)}


def guard_node(request: Request, config: Config) -> Verdict:
    username = request.user_info.username
    writer, write = config.writer_table.of_user(username), LabelWrite.of(request)
    trace = read_trace(request) if writer else None
    was_kept = trace is not None and trace.pop(CORDON_FIELD, None) is not None
    verdict = guard_write(username, write, config, trace)
    if writer in UNCORDONERS and verdict.outcome is not Outcome.DENIED:
        if was_kept:
            verdict = replace(verdict, rulings=(*verdict.rulings, Ruling(KEPT_CORDON, Outcome.REPAIRED)))
        elif kept := judge_uncordon(request):
            rulings = apply_actions([kept], config.actions_on(write.live, write.sent))
            verdict = replace(verdict, rulings=(*verdict.rulings, *rulings))
    return verdict if trace is None else replace(verdict, tidying=(_REMOVE_TRACE,))


def guard_write(
    username: str, write: LabelWrite, config: Config, trace: Mapping[str, Traced] | None = None
) -> Verdict:
    """With a trace, `write` has passed the repair policy, and the rules judge what its writer really sent."""
    writer = config.writer_table.of_user(username)
    if writer is None:
        return Verdict("other")
    asked = _as_asked(write, trace) if trace else write
    findings = judge_operator(asked) if writer is Writer.OPERATOR else judge_manager(asked, PAUSE_OF[writer])
    if trace:
        rulings = _with_traced(findings, write, trace, config.actions_on(asked.live, asked.sent))
    else:
        rulings = apply_actions(findings, config.actions_on(asked.live, asked.sent))
    return Verdict(writer, rulings if write.sent else _with_labels_map(rulings), conflict=True)


def _as_asked(write: LabelWrite, trace: Mapping[str, Traced]) -> LabelWrite:
    sent = {**write.sent, **{key: traced.sent for key, traced in trace.items()}}
    return LabelWrite(write.live, {key: value for key, value in sent.items() if value is not None})


def _with_traced(
    findings: Iterable[Finding],
    write: LabelWrite,
    trace: Mapping[str, Traced],
    action_of: Callable[[str], Action],
) -> tuple[Ruling, ...]:
    """What the policy did stands, and is reported, even by a replica whose config is a revision apart."""
    by_key = {_key_of(finding): finding for finding in findings}
    rulings = list(apply_actions((by_key[key] for key in by_key if key not in trace), action_of))
    if any(ruling.outcome is Outcome.DENIED for ruling in rulings):
        return tuple(rulings)
    for key, traced in trace.items():
        change = Change(key, write.live.get(key), traced.sent)
        done = repair(traced.rule, change, write.sent.get(key), "the repair policy decided")
        if (ours := by_key.get(key)) and (ours.rule, ours.patch) == (done.rule, done.patch):
            done = ours
        rulings.append(Ruling(replace(done, patch=()), Outcome.REPAIRED))
    return tuple(sorted(rulings, key=lambda ruling: _key_of(ruling.finding)))


def _key_of(finding: Finding) -> str:
    return finding.change.key if finding.change else ""


def _with_labels_map(rulings: tuple[Ruling, ...]) -> tuple[Ruling, ...]:
    """A request that removes every label has no map for a repair to add to."""
    for index, ruling in enumerate(rulings):
        if ruling.outcome is Outcome.REPAIRED:
            create = {"op": "add", "path": pointer("metadata", "labels"), "value": {}}
            finding: Finding = replace(ruling.finding, patch=(create, *ruling.finding.patch))
            return (*rulings[:index], replace(ruling, finding=finding), *rulings[index + 1 :])
    return rulings
