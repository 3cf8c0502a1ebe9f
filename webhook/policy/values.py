"""Rules that read one label at a time."""

from collections.abc import Iterator
from dataclasses import replace

from gpuconfig.outcomes import Severity
from gpuconfig.rules import PolicyRule
from gpulabels.deploy import DeployValue
from gpulabels.keys import DEPLOY_PREFIX, MAX_VALUE_LENGTH, WORKLOAD_CONFIG, Labels
from gpulabels.operands import ALL_OPERANDS, PRE_INSTALLED
from gpulabels.settings import CLOSED_SETS, DEPLOY_KEYS
from kubeio.logs import shown
from webhook.policy.flaws import Flaw
from webhook.policy.spelling import boolean_meant, key_meant, nearest

_VALID_SETTINGS = frozenset(["true", "false", "", PRE_INSTALLED])


def value_flaws(labels: Labels) -> Iterator[Flaw]:
    for key, value in labels.items():
        if key in DEPLOY_KEYS:
            if value not in _VALID_SETTINGS:
                yield from _deploy_value(key, value)
        elif key in CLOSED_SETS:
            # Every reader takes an empty value for an absent label.
            if value and value not in CLOSED_SETS[key]:
                yield _outside_set(key, value)
        elif meant := key_meant(key):
            yield _mistyped_key(key, meant, labels)


def _deploy_value(key: str, value: str) -> Iterator[Flaw]:
    parsed = DeployValue.parse(value)
    if parsed.setting in _VALID_SETTINGS:
        return
    causes = frozenset([parsed.setting])
    if meant := boolean_meant(parsed.setting):
        # No manager lifts a pause from `false`, and none is needed on it.
        fixed = meant if meant == "false" else str(replace(parsed, setting=meant))
        problem = f'{key} is {shown(value)}, which the operator does not read as "{meant}"'
        cure = f'set it to "{fixed}"'
        yield Flaw(PolicyRule.DEPLOY_NEAR_MISS, Severity.FAULT, key, causes, problem, cure, {key: fixed})
    else:
        everything = key == ALL_OPERANDS
        effect = (
            "which stops no operand" if everything else f"so {key.removeprefix(DEPLOY_PREFIX)} will not run"
        )
        problem, cure = f"{key} is {shown(value)}, {effect}", 'set it to "true" or "false"'
        fix = {key: "true" if everything else "false"}
        yield Flaw(PolicyRule.DEPLOY_CUSTOM_VALUE, Severity.WARNING, key, causes, problem, cure, fix)


def _outside_set(key: str, value: str) -> Flaw:
    valid = CLOSED_SETS[key]
    effect = "which selects the default workload" if key == WORKLOAD_CONFIG else "which is not a valid value"
    problem, cure = f"{key} is {shown(value)}, {effect}", f"use one of {', '.join(valid)}"
    likely = nearest(value[:MAX_VALUE_LENGTH], valid, 0.6)
    fix = {key: likely[0] if likely else None}
    return Flaw(PolicyRule.UNKNOWN_VALUE, Severity.FAULT, key, frozenset([value]), problem, cure, fix)


def _mistyped_key(key: str, meant: str, labels: Labels) -> Flaw:
    problem, cure = f"{key} is not a key that the operator reads", f"you may mean {meant}"
    fix: dict[str, str | None] = {key: None}
    # The value moves over, unless that would lift a pause or be refused.
    if not DeployValue.parse(labels.get(meant, "")).pauses:
        fix[meant] = labels[key]
        for flaw in value_flaws({meant: labels[key]}):
            if flaw.severity is Severity.FAULT:
                fix = {key: None} | {name: value for name, value in flaw.fix.items() if value}
    return Flaw(PolicyRule.KEY_NEAR_MISS, Severity.WARNING, key, frozenset([labels[key]]), problem, cure, fix)
