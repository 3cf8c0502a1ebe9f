"""Plays a stale write under the operator's own account, as a dry run."""

from gpuconfig.outcomes import Action
from gpuconfig.rules import GuardRule
from gpulabels.keys import Labels, is_deploy_key
from gpuwarden.doctor.dry_runs import DRY_RUN, selected
from gpuwarden.doctor.installation import RegisteredHook, as_selector
from gpuwarden.doctor.results import CheckResult, Status
from kubeio.client import Client, PatchType
from kubeio.errors import ApiError
from kubeio.objects import NODES

STALE_WRITE = "stale write"
_RULE = GuardRule.OPERATOR_OVERWRITE


def check_stale_write(
    client: Client,
    guard: RegisteredHook,
    action: Action,
    namespace: str,
    account: str,
    enforce_on: Labels,
) -> CheckResult:
    user = f"system:serviceaccount:{namespace}:{account}"
    if action is Action.OFF:
        return CheckResult(STALE_WRITE, Status.SKIPPED, f"the rule {_RULE} is off")
    if not _may_impersonate(client, namespace, account):
        return CheckResult(STALE_WRITE, Status.SKIPPED, f"you may not impersonate {user}")
    guarded = guard.selector("objectSelector")
    inside = _deploy_label(client, ",".join(filter(None, [guarded, as_selector(enforce_on)])))
    if not (target := inside or (_deploy_label(client, guarded) if enforce_on else None)):
        return CheckResult(STALE_WRITE, Status.SKIPPED, "no guarded node has a deploy label to overwrite")

    node, key, live = target
    subject = f"the operator's overwrite of {key} on {node}"
    try:
        response = client.request(
            "PATCH",
            f"{NODES}/{node}",
            params=DRY_RUN,
            body={"metadata": {"labels": {key: "false" if live == "true" else "true"}}},
            headers={"Content-Type": PatchType.MERGE, "Impersonate-User": user},
        )
    except ApiError as error:
        # The chart's policy refuses in the same words, but only a webhook's refusal begins like this.
        if str(error).startswith(f'admission webhook "{guard.name}" denied the request: [{_RULE}]'):
            return CheckResult(STALE_WRITE, Status.OK, f"the webhook refused {subject} with {error.status}")
        return CheckResult(
            STALE_WRITE, Status.FAILED, f"{subject} was refused, but not by the webhook: {error}"
        )
    warnings = response.headers.getlist("Warning")
    if any(f'"gpuwarden: [{_RULE}]' in warning for warning in warnings):
        if action is Action.WARN or not inside:
            why = "the rule is set to warn" if action is Action.WARN else "that node is outside enforceOn"
            return CheckResult(STALE_WRITE, Status.OK, f"the webhook warned of {subject}, as {why}")
        return CheckResult(STALE_WRITE, Status.FAILED, f"the webhook only warned of {subject}")
    return CheckResult(STALE_WRITE, Status.FAILED, f"{subject} passed without a word from the webhook")


def _may_impersonate(client: Client, namespace: str, account: str) -> bool:
    access = {"verb": "impersonate", "resource": "serviceaccounts", "namespace": namespace, "name": account}
    path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
    return bool(client.create(path, {"spec": {"resourceAttributes": access}})["status"]["allowed"])


def _deploy_label(client: Client, selector: str) -> tuple[str, str, str] | None:
    """A node, and the key and value of a deploy label that it has. A dry run cannot set one up."""
    for node in selected(client, NODES, selector):
        for key, value in node.get("labels", {}).items():
            if is_deploy_key(key) and value:
                return node["name"], key, value
    return None
