"""`/validate/nodes`: refuses a person's mistake, and warns a program of its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, TypeVar

from gpulabels.settings import CONFIG_KEYS
from webhook.config import Config
from webhook.findings import Finding, Ruling, Verdict, apply_actions
from webhook.outcomes import Outcome, Severity
from webhook.policy.catalog import Catalog
from webhook.policy.flaws import Flaw
from webhook.policy.judge import brought_in
from webhook.review import Change, LabelWrite, Request
from webhook.rules import PolicyRule

_RESTS_ON_CATALOG = (PolicyRule.UNKNOWN_CONFIG, PolicyRule.MIG_STRATEGY)

T = TypeVar("T")


class Catalogs(Protocol):
    @property
    def is_cold(self) -> bool: ...

    def cached(self) -> Catalog: ...

    def with_fresh(self, use: Callable[[Catalog], T]) -> T | None: ...


def validate_node(request: Request, config: Config, cache: Catalogs) -> Verdict:
    username = request.user_info.username
    if guarded := config.writer_table.of_user(username):
        return Verdict(guarded)
    write = LabelWrite.of(request)
    is_program = config.programs.includes(username)

    def judge(catalog: Catalog) -> tuple[Ruling, ...]:
        flaws = brought_in(write, request.subject, catalog)
        return apply_actions((_finding(flaw, write, is_program) for flaw in flaws), config.action_of)

    catalog = cache.cached()
    rulings = judge(catalog)
    # A name and its label often arrive together, and the watch may be a moment behind.
    if _refuses_on_catalog(rulings) or (cache.is_cold and not is_program and _names_config(write)):
        fresh = cache.with_fresh(judge)
        rulings = judge(replace(catalog, doubt="it could not be read just now")) if fresh is None else fresh
    return Verdict("program" if is_program else "person", rulings)


def _finding(flaw: Flaw, write: LabelWrite, is_program: bool) -> Finding:
    outcome = Outcome.DENIED if flaw.severity is Severity.FAULT and not is_program else Outcome.WARNED
    change = Change(flaw.key, write.live.get(flaw.key), write.sent.get(flaw.key))
    return Finding(flaw.rule, outcome, flaw.message, change)


def _refuses_on_catalog(rulings: tuple[Ruling, ...]) -> bool:
    return any(each.outcome is Outcome.DENIED and each.finding.rule in _RESTS_ON_CATALOG for each in rulings)


def _names_config(write: LabelWrite) -> bool:
    return any(write.sent.get(key) not in (None, "", write.live.get(key)) for key in CONFIG_KEYS)
