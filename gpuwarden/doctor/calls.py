"""Is each hook really called? If not, the likeliest reason."""

from gpuwarden.doctor.dry_runs import DryRun, NoTargetError, dry_run_for
from gpuwarden.doctor.installation import RegisteredHook
from gpuwarden.doctor.results import CheckResult, Status
from kubeio.client import Client
from kubeio.errors import ApiError
from webhook.probe import ProbeAnswer, read_answer

_OTHER_CAUSES = (
    "Check that the control plane may reach the webhook's port (firewall, NetworkPolicy, hostNetwork), and "
    "that caBundle holds the CA of its certificate; the API server's log names the error"
)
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
        message = f"not called: a dry run {dry_run.subject} passed unchecked. {_likely_cause(client, hook)}"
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


def _likely_cause(client: Client, hook: RegisteredHook) -> str:
    target = hook.spec["clientConfig"]
    if (service := target.get("service")) and _has_no_ready_pod(
        client, service["namespace"], service["name"]
    ):
        return f"The Service {service['namespace']}/{service['name']} has no ready pod"
    if not target.get("caBundle"):
        return "Its caBundle is empty"
    return _OTHER_CAUSES


def _has_no_ready_pod(client: Client, namespace: str, service: str) -> bool:
    path = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
    try:
        slices = list(client.items(path, {"labelSelector": f"kubernetes.io/service-name={service}"}))
    except ApiError:
        return False
    endpoints = [endpoint for each in slices for endpoint in each.get("endpoints") or ()]
    return not any(endpoint.get("conditions", {}).get("ready", True) for endpoint in endpoints)
