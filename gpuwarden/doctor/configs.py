"""Do all replicas that answer have one config, and is it the release's?

`helm upgrade --wait` returns while old replicas still drain, and the API server still calls them.
"""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from gpuconfig.settings.config import Config
from gpuwarden.doctor.calls import refusal_of
from gpuwarden.doctor.dry_runs import NoTargetError, dry_run_for
from gpuwarden.doctor.installation import RegisteredHook
from gpuwarden.doctor.results import CheckResult, Status
from kubeio.client import Client
from kubeio.documents import DocumentError, load_document
from kubeio.errors import ApiError
from kubeio.objects import dig
from webhook.probe import ProbeAnswer, read_answer

CONFIG = "config"
# Calls in turn all take one connection, and so one replica. Calls at once make the API server open more.
_AT_ONCE = 8
_CALLS = 32
_ADVICE = "For a minute after an upgrade that is normal, so run this again. If it lasts, the rollout is stuck"


def check_configs(
    client: Client, hook: RegisteredHook, heard: Collection[ProbeAnswer]
) -> tuple[CheckResult | None, ProbeAnswer]:
    """A result only if something is amiss, and the answer to go by: that of the release's config, if any."""
    answers = {answer.config: answer for answer in heard}
    wanted = _digest_of_release(client, hook)
    best = answers.get(wanted or "") or next(iter(answers.values()))
    names = ", ".join(_described(answers[digest], wanted) for digest in sorted(answers))
    if len(answers) > 1:
        message = f"replicas of {len(answers)} configs are answering: {names}"
    elif wanted and best.config and best.config != wanted:
        message = f"the replicas that answered have the config {names}, but the release's is {wanted}"
    else:
        return None, best
    return CheckResult(CONFIG, Status.WARNING, f"{message}. {_ADVICE}"), best


def many_answers(client: Client, hook: RegisteredHook) -> list[ProbeAnswer]:
    """From as many replicas as it can reach."""
    try:
        dry_run = dry_run_for(client, hook)
    except (NoTargetError, ApiError):
        return []
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        refusals = list(pool.map(refusal_of, [dry_run] * _CALLS))
    return [answer for refusal in refusals if (answer := read_answer(hook.name, refusal))]


def _digest_of_release(client: Client, hook: RegisteredHook) -> str | None:
    """None where the chart's ConfigMap may not be read, or is of a later release than this command."""
    if hook.namespace:
        with suppress(ApiError, DocumentError, ValueError):
            found = client.find(f"/api/v1/namespaces/{hook.namespace}/configmaps/{hook.configuration}")
            if isinstance(text := dig(found, "data", "config.yaml"), str):
                return Config.model_validate(load_document(text.encode())).digest
    return None


def _described(answer: ProbeAnswer, wanted: str | None) -> str:
    if not answer.config:
        return "that of an earlier gpuwarden"
    notes = ["the release's"] * (answer.config == wanted) + ["a trial"] * answer.trial
    return answer.config + (f" ({', '.join(notes)})" if notes else "")
