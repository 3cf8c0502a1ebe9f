"""Does the repair policy run? It ignores its own errors, and the webhook's repairs hide its absence."""

from gpuwarden.doctor.dry_runs import NoTargetError, label_write
from gpuwarden.doctor.results import CheckResult, Status
from kubeio.client import Client
from kubeio.errors import ApiError
from kubeio.objects import Json, dig
from webhook.probe import REPAIR_PROBE_LABEL

REPAIR_POLICY = "repair-policy"
_GROUP = "/apis/admissionregistration.k8s.io"
_RESOURCES = ("mutatingadmissionpolicies", "mutatingadmissionpolicybindings")


def check_repair_policy(client: Client, configuration: str, is_expected: bool) -> CheckResult | None:
    """None on a cluster that cannot have one."""
    absent = Status.FAILED if is_expected else Status.SKIPPED
    if not (api := _serving_api(client)):
        message = "this cluster does not serve MutatingAdmissionPolicy"
        return CheckResult(REPAIR_POLICY, absent, message) if is_expected else None
    name = f"{configuration}-repairs"
    try:
        policy, binding = (client.find(f"{api}/{resource}/{name}") for resource in _RESOURCES)
    except ApiError as error:
        return CheckResult(REPAIR_POLICY, absent, f"not proven: {error}")
    if not policy and not binding:
        message = "it is not registered with the API server" if is_expected else "turned off"
        return CheckResult(REPAIR_POLICY, absent, message)
    if not policy or not binding:
        missing = "MutatingAdmissionPolicyBinding" if policy else "MutatingAdmissionPolicy"
        return CheckResult(REPAIR_POLICY, Status.FAILED, f"the {missing} {name} is missing: run helm upgrade")
    return _probe(client, _selector(policy, "matchConstraints"), _selector(binding, "matchResources"))


def _serving_api(client: Client) -> str | None:
    """Discovery needs no right. A request for the policy itself would be refused before it is not found."""
    for api in (f"{_GROUP}/v1", f"{_GROUP}/v1beta1"):
        if any(each["name"] == _RESOURCES[0] for each in dig(client.find(api), "resources") or ()):
            return api
    return None


def _selector(owner: Json, field: str) -> Json:
    return dig(owner, "spec", field, "objectSelector", "matchLabels") or {}


def _probe(client: Client, guarded: Json, enforced: Json) -> CheckResult:
    try:
        dry_run = label_write(client, {"matchLabels": guarded | enforced}, {REPAIR_PROBE_LABEL: "true"})
        labels = dig(dry_run.send(), "metadata", "labels") or {}
    except NoTargetError as error:
        return CheckResult(REPAIR_POLICY, Status.SKIPPED, str(error))
    except ApiError as error:
        return CheckResult(REPAIR_POLICY, Status.FAILED, f"not proven: {error}")
    if REPAIR_PROBE_LABEL in labels:
        message = (
            f"a dry run {dry_run.subject} was not repaired. Check that every API server has the feature gate "
            "MutatingAdmissionPolicy, and that nothing has edited the policy"
        )
        return CheckResult(REPAIR_POLICY, Status.FAILED, message)
    message = "; ".join(filter(None, [f"repaired a dry run {dry_run.subject}", dry_run.doubt]))
    return CheckResult(REPAIR_POLICY, Status.WARNING if dry_run.doubt else Status.OK, message)
