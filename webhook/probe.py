"""The dry run by which `gpuwarden doctor` learns that a hook is called, and how its server is configured.

The answer is a refusal. The API server names the hook that refused, and nothing later in admission can
hide or imitate that. A request that would be stored is never a probe.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import version

import msgspec

from gpuconfig.outcomes import Action, Outcome
from gpuconfig.rules import GuardRule
from gpuconfig.settings.config import Config
from gpuconfig.writers import ACCOUNTS, Writer
from gpulabels.keys import deploy_key
from webhook.findings import Finding, Ruling, Verdict
from webhook.hooks import Hook
from webhook.review import Request

# Under NVIDIA's prefix, so that a probe has to pass the same match condition as a real write.
PROBE_LABEL = "nvidia.com/gpuwarden-probe"
# The repair policy takes a dry run that adds this label for a manager's write, and so removes it again.
REPAIR_PROBE_LABEL = deploy_key("gpuwarden-probe")
_RULE = "doctor-probe"


class ProbeAnswer(msgspec.Struct, frozen=True, rename="camel"):
    """`doctor` may be of another release than the server, so fields are only ever added."""

    operator_namespace: str
    operator_accounts: list[str]
    stale_write_action: Action
    trial: bool
    enforce_on: dict[str, str] = {}
    config: str = ""
    """Its digest."""
    version: str = "0.1.0"
    """That release sent none."""


def probe_value(route: str) -> str:
    """The label's value names one route, since a write may pass several: `mutate-nodes`."""
    return route.strip("/").replace("/", "-")


def answering_probes(hooks: Mapping[str, Hook], config: Config) -> dict[str, Hook]:
    answer = ProbeAnswer(
        config.operator_namespace,
        [*ACCOUNTS[Writer.OPERATOR], *config.writers.get(Writer.OPERATOR, ())],
        config.action_of(GuardRule.OPERATOR_OVERWRITE),
        config.trial,
        config.enforce_on,
        config.digest,
        version("gpuwarden"),
    )
    finding = Finding(_RULE, Outcome.DENIED, msgspec.json.encode(answer).decode())
    verdict = Verdict("doctor", (Ruling(finding, Outcome.DENIED),))
    return {
        route: replace(hook, rules=partial(_answer_or_judge, probe_value(route), verdict, hook.rules))
        for route, hook in hooks.items()
    }


def read_answer(hook_name: str, refusal: str) -> ProbeAnswer | None:
    """The answer in the API server's message, if that hook gave one."""
    _, found, text = refusal.partition(f'admission webhook "{hook_name}" denied the request: [{_RULE}] ')
    try:
        return msgspec.json.decode(text, type=ProbeAnswer) if found else None
    except msgspec.DecodeError:
        return None


def _answer_or_judge(
    value: str, answer: Verdict, rules: Callable[[Request], Verdict], request: Request
) -> Verdict:
    if (
        request.dry_run
        and request.object
        and (request.object.metadata.labels or {}).get(PROBE_LABEL) == value
    ):
        return answer
    return rules(request)
