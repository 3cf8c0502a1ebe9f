"""Is each hook really called?"""

from gpuwarden.doctor.diagnosis import likely_cause
from gpuwarden.doctor.dry_runs import DryRun, NoTargetError, dry_run_for
from gpuwarden.doctor.installation import RegisteredHook
from gpuwarden.doctor.results import CheckResult, Status
from kubeio.client import Client
from kubeio.errors import ApiError
from webhook.probe import ProbeAnswer, read_answer

# One slow call should not read as an outage, nor one lucky call as health.
_CALLS = 3


def check_hook(client: Client, hook: RegisteredHook) -> tuple[CheckResult, ProbeAnswer | None]:
    try:
        dry_run = dry_run_for(client, hook)
    except NoTargetError as error:
        return CheckResult(hook.name, Status.SKIPPED, str(error)), None
    except ApiError as error:
        return CheckResult(hook.name, Status.FAILED, f"not proven: {error}"), None

    refusals = [refusal_of(dry_run) for _ in range(_CALLS)]
    answers = [answer for refusal in refusals if (answer := read_answer(hook.name, refusal))]
    if not answers:
        if refusal := max(refusals):
            return CheckResult(hook.name, Status.FAILED, f"not proven: {refusal}"), None
        message = f"not called: a dry run {dry_run.subject} passed unchecked. {likely_cause(client, hook)}"
        return CheckResult(hook.name, Status.FAILED, message), None

    doubts = [dry_run.doubt] if dry_run.doubt else []
    if len(answers) < _CALLS:
        doubts.append(f"only {len(answers)} of {_CALLS} calls were answered")
    trial = ", and is in trial mode" if answers[0].trial else ""
    message = "; ".join([f"answered a dry run {dry_run.subject}{trial}", *doubts])
    return CheckResult(hook.name, Status.WARNING if doubts else Status.OK, message), answers[0]


def refusal_of(dry_run: DryRun) -> str:
    try:
        dry_run.send()
    except ApiError as error:
        if error.status == 401:
            raise
        return str(error)
    return ""
