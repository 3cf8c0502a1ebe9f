"""`/validate/nodes`: refuses a person's mistake, and warns a program of its own."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Protocol, TypeVar

import msgspec

from gpuconfig.catalog import Catalog
from gpuconfig.gpu_pods import Allocator
from gpuconfig.outcomes import Action, Outcome, Severity
from gpuconfig.rules import RULES, PolicyRule
from gpuconfig.settings.config import Config
from gpulabels.controller import COMPONENT as CONTROLLER
from gpulabels.deploy import UNPAUSE_MANAGER, DeployValue
from gpulabels.settings import CONFIG_KEYS
from kubeio.objects import dig, listed
from webhook.findings import Finding, Ruling, Verdict, apply_actions
from webhook.policy.busy import busy_flaws, disruptions_of
from webhook.policy.flaws import Flaw
from webhook.policy.judge import brought_in
from webhook.review import Change, IsReal, LabelWrite, Object, Request

T = TypeVar("T")

GpuPodsOn = Callable[[str, float], tuple[Mapping[str, Allocator], str]]
"""Given a node and the seconds that the review has taken: its GPU pods, and why they are not known, if so."""

_WITHHELD = "the details are told only in a review that is proven real; `gpuwarden audit` has them too"


class Catalogs(Protocol):
    @property
    def is_cold(self) -> bool: ...

    def cached(self) -> Catalog: ...

    def with_fresh(self, use: Callable[[Catalog], T]) -> T | None: ...


def validate_node(
    request: Request,
    config: Config,
    cache: Catalogs,
    gpu_pods_on: GpuPodsOn | None = None,
    is_real: IsReal = lambda _request, _spent: True,
) -> Verdict:
    username = request.user_info.username
    if guarded := config.writer_table.of_user(username):
        return Verdict(guarded)
    write, started = LabelWrite.of(request), time.monotonic()
    is_program = config.programs.includes(username)

    def rule_on(flaws: Iterable[Flaw]) -> tuple[Ruling, ...]:
        findings = []
        for flaw in flaws:
            if flaw.rule == PolicyRule.PAUSE_LIFTED and _is_our_lift(request, write):
                continue
            is_refused = (
                _calls_for_refusal(flaw, config) and not is_program and not _is_spared(request, write)
            )
            change = Change(flaw.key, write.live.get(flaw.key), write.sent.get(flaw.key))
            outcome = Outcome.DENIED if is_refused else Outcome.WARNED
            findings.append(Finding(flaw.rule, outcome, flaw.message, change, public=flaw.public))
        return apply_actions(findings, config.actions_on(write.live, write.sent))

    def judge(catalog: Catalog) -> tuple[Ruling, ...]:
        return rule_on(brought_in(write, request.subject, catalog))

    catalog = cache.cached()
    rulings = judge(catalog)
    # A name and its label often arrive together, and the watch may be a moment behind.
    if _refuses_on_catalog(rulings) or (cache.is_cold and not is_program and _names_config(write)):
        fresh = cache.with_fresh(judge)
        rulings = judge(replace(catalog, doubt="it could not be read just now")) if fresh is None else fresh
    is_asked = config.action_of(PolicyRule.NODE_BUSY) is not Action.OFF and not any(
        each.outcome is Outcome.DENIED for each in rulings
    )
    if gpu_pods_on and is_asked and (disruptions := disruptions_of(write, catalog.policy)):
        pods, why_unknown = gpu_pods_on(request.subject, time.monotonic() - started)
        rulings += rule_on(busy_flaws(request.subject, disruptions, pods, why_unknown))
    if any(map(_holds_names, rulings)) and not is_real(request, time.monotonic() - started):
        rulings = tuple(_without_names(each) if _holds_names(each) else each for each in rulings)
    return Verdict("program" if is_program else "person", rulings)


def _holds_names(ruling: Ruling) -> bool:
    """Of pods, or of what the operator's ConfigMaps hold."""
    finding = ruling.finding
    is_of_labels = finding.rule in (PolicyRule.MIG_CONFIG_REMOVED, PolicyRule.NODE_BUSY)
    return bool(finding.public) or (_is_of_a_config(finding) and not is_of_labels)


def _without_names(ruling: Ruling) -> Ruling:
    finding = ruling.finding
    key = finding.change.key if finding.change else ""
    return ruling.saying(finding.public or f"{key} breaks this rule: {_WITHHELD}")


def _calls_for_refusal(flaw: Flaw, config: Config) -> bool:
    """A flaw that is milder than its rule is in doubt, and never refused."""
    rule = RULES[flaw.rule]
    is_strict = rule.outcome is Outcome.DENIED or config.rules.get(rule) is Action.DENY
    return is_strict and flaw.severity is (rule.severity or Severity.WARNING)


def _is_spared(request: Request, write: LabelWrite) -> bool:
    """Refused, a write that removes a taint would keep a joining node closed."""
    return bool(_taints(request.old_object) - _taints(request.object)) or _is_our_lift(request, write)


def _is_our_lift(request: Request, write: LabelWrite) -> bool:
    """`unpause` and the controller have looked at the pause's owner."""
    is_ours = request.options is not None and request.options.field_manager in (UNPAUSE_MANAGER, CONTROLLER)
    return is_ours and all(_only_lifts(each) for each in write.changes())


def _taints(node: Object | None) -> set[tuple[str, str]]:
    taints = listed(msgspec.json.decode(node.spec), "taints") if node else []
    return {(str(dig(each, "key")), str(dig(each, "effect"))) for each in taints}


def _only_lifts(change: Change) -> bool:
    live, sent = (DeployValue.parse(value or "") for value in (change.live, change.sent))
    return live.setting == sent.setting and sent.pauses < live.pauses


def _refuses_on_catalog(rulings: tuple[Ruling, ...]) -> bool:
    return any(each.outcome is Outcome.DENIED and _is_of_a_config(each.finding) for each in rulings)


def _is_of_a_config(finding: Finding) -> bool:
    rests_on_labels = finding.rule == PolicyRule.MIG_NOT_CAPABLE
    return not rests_on_labels and finding.change is not None and finding.change.key in CONFIG_KEYS


def _names_config(write: LabelWrite) -> bool:
    return any(write.sent.get(key) not in (None, "", write.live.get(key)) for key in CONFIG_KEYS)
