"""The likeliest reason why a hook is not called."""

from gpuwarden.doctor.installation import RegisteredHook
from kubeio.client import Client
from kubeio.errors import ApiError

_OTHER_CAUSES = (
    "Check that the control plane may reach the webhook's port (firewall, NetworkPolicy, hostNetwork), and "
    "that caBundle holds the CA of its certificate; the API server's log names the error"
)


def likely_cause(client: Client, hook: RegisteredHook) -> str:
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
