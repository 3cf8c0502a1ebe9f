"""`/validate/nodes`: refuses a person's mistake, and warns a program of its own."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Protocol, TypeVar

import msgspec

from gpuconfig.catalog import Catalog
from gpuconfig.outcomes import Action, Outcome, Severity
from gpuconfig.rules import RULES, PolicyRule
from gpuconfig.settings.config import Config
from gpulabels.deploy import UNPAUSE_MANAGER, DeployValue
from gpulabels.settings import CONFIG_KEYS
from kubeio.objects import dig, listed
from webhook.findings import Finding, Ruling, Verdict, apply_actions
from webhook.policy.flaws import Flaw
from webhook.policy.judge import brought_in
from webhook.policy.moves import busy_flaws, disruptive_keys
from webhook.review import Change, LabelWrite, Object, Request

T = TypeVar("T")

GpuPodsOn = Callable[[str, float], tuple[list[str], str]]
"""Given a node and the seconds that the review has taken: its GPU pods, and why they are not known, if so."""


class Catalogs(Protocol):
    @property
    def is_cold(self) -> bool: ...

    def cached(self) -> Catalog: ...

    def with_fresh(self, use: Callable[[Catalog], T]) -> T | None: ...


def validate_node(
    request: Request, config: Config, cache: Catalogs, gpu_pods_on: GpuPodsOn | None = None
) -> Verdict:
    username = request.user_info.username
    if guarded := config.writer_table.of_user(username):
        return Verdict(guarded)
    write, started = LabelWrite.of(request), time.monotonic()
    is_program = config.programs.includes(username)

    def rule_on(flaws: Iterable[Flaw]) -> tuple[Ruling, ...]:
        findings = []
        for flaw in flaws:
            is_refused = (
                _calls_for_refusal(flaw, config) and not is_program and not _is_spared(request, write)
            )
            change = Change(flaw.key, write.live.get(flaw.key), write.sent.get(flaw.key))
            findings.append(
                Finding(flaw.rule, Outcome.DENIED if is_refused else Outcome.WARNED, flaw.message, change)
            )
        return apply_actions(findings, config.actions_on(write.live, write.sent))

    def judge(catalog: Catalog) -> tuple[Ruling, ...]:
        return rule_on(brought_in(write, request.subject, catalog))

    catalog = cache.cached()
    rulings = judge(catalog)
    # A name and its label often arrive together, and the watch may be a moment behind.
    if _refuses_on_catalog(rulings) or (cache.is_cold and not is_program and _names_config(write)):
        fresh = cache.with_fresh(judge)
        rulings = judge(replace(catalog, doubt="it could not be read just now")) if fresh is None else fresh
    verdict = Verdict("program" if is_program else "person", rulings)
    is_asked = not is_program and config.action_of(PolicyRule.NODE_BUSY) is not Action.OFF
    if gpu_pods_on is None or not is_asked or verdict.outcome is Outcome.DENIED:
        return verdict
    if changed := disruptive_keys(write, catalog.policy):
        pods, why_unknown = gpu_pods_on(request.subject, time.monotonic() - started)
        rulings += rule_on(busy_flaws(changed, pods, why_unknown))
    return replace(verdict, rulings=rulings)


def _calls_for_refusal(flaw: Flaw, config: Config) -> bool:
    """A flaw that is milder than its rule is in doubt, and never refused."""
    rule = RULES[flaw.rule]
    is_strict = rule.outcome is Outcome.DENIED or config.rules.get(rule) is Action.DENY
    return is_strict and flaw.severity is (rule.severity or Severity.WARNING)


def _is_spared(request: Request, write: LabelWrite) -> bool:
    """Refused, a write that removes a taint would keep a joining node closed."""
    if _taints(request.old_object) - _taints(request.object):
        return True
    is_unpause = request.options is not None and request.options.field_manager == UNPAUSE_MANAGER
    return is_unpause and all(map(_only_lifts, write.changes()))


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
