"""Does the operator run where, and as whom, the server expects? If not, the guard does nothing."""

from contextlib import suppress

from gpuconfig.writers import any_of
from gpuwarden.doctor.results import CheckResult, Status
from gpuwarden.objects.kinds import DEPLOYMENTS
from gpuwarden.sources.cluster import ClusterSource
from gpuwarden.sources.find_operator import OWN_SELECTORS, find_operator
from kubeio.client import Client
from kubeio.errors import ApiError
from webhook.probe import ProbeAnswer

OPERATOR = "operator"


def check_operator(client: Client, server: ProbeAnswer) -> tuple[CheckResult, str | None]:
    """Also returns the operator's service account, if the guard knows it as such."""
    source, expected = ClusterSource(client), server.operator_namespace
    accounts = _accounts(source, expected)
    # A Deployment elsewhere may be a tenant's, so it counts only if there is none where it is expected.
    found = (
        expected if accounts else find_operator(source).namespace or find_operator(source, expected).namespace
    )
    if found is None:
        message = f"no GPU Operator was found, in {expected} or elsewhere: install it, or check your rights"
        return CheckResult(OPERATOR, Status.FAILED, message), None
    if found != expected:
        message = f"it runs in {found}, but gpuwarden expects {expected}: set operatorNamespace={found}"
        return CheckResult(OPERATOR, Status.FAILED, message), None

    if not accounts:
        message = f"it is in {found}, but its Deployment was not found, so its service account is unconfirmed"
        usual = next((name for name in server.operator_accounts if "*" not in name), None)
        return CheckResult(OPERATOR, Status.WARNING, message), usual
    known = any_of(server.operator_accounts)
    if account := next(filter(known.fullmatch, accounts), None):
        return CheckResult(OPERATOR, Status.OK, f"it runs in {found} as {account}"), account
    message = (
        f"it runs in {found} as {accounts[0]}, which the guard does not know: add it to writers.operator"
    )
    return CheckResult(OPERATOR, Status.FAILED, message), None


def _accounts(source: ClusterSource, namespace: str) -> list[str]:
    with suppress(ApiError):
        return [
            deployment["spec"]["template"]["spec"].get("serviceAccountName", "default")
            for selector in OWN_SELECTORS
            for deployment in source.items(DEPLOYMENTS, namespace, labels=selector)
        ]
    return []
