"""May the webhook and the controller follow the operator's ConfigMaps? If not, they only judge less well.

Their Roles lie in the operator's namespace, and are lost when that is deleted and made again.
"""

from collections.abc import Iterator

from gpuwarden.doctor.results import CheckResult, Status
from gpuwarden.objects.kinds import DEPLOYMENTS
from gpuwarden.sources.find_controller import config_of
from gpuwarden.sources.find_installation import OURS, Installation
from kubeio.client import Client
from kubeio.errors import ApiError
from kubeio.objects import Json, dig

CONFIG_MAP_RIGHTS = "config-maps"
_COMPONENT = "app.kubernetes.io/component"
_LOSSES = {
    "controller": "a new node that needs a device plugin config keeps its start-up taint until the deadline",
    "webhook": "a config name that does not exist only gets a warning",
}


def check_config_map_rights(client: Client, installation: Installation) -> Iterator[CheckResult]:
    """Nothing where neither is deployed."""
    allowed, refused = [], []
    try:
        for deployment in installation.items(DEPLOYMENTS, f"{OURS},{_COMPONENT} in ({','.join(_LOSSES)})"):
            if namespace := dig(config_of(deployment), "operatorNamespace"):
                component = deployment["metadata"]["labels"][_COMPONENT]
                if _may_follow(client, deployment, namespace):
                    allowed.append(f"the {component} may read those of {namespace}")
                else:
                    refused.append(
                        f"the {component} may not read those of {namespace}, so {_LOSSES[component]}"
                    )
    except ApiError as error:
        yield CheckResult(CONFIG_MAP_RIGHTS, Status.SKIPPED, f"not proven: {error}")
        return
    if refused:
        message = f"{'; '.join(refused)}. Run helm upgrade, which restores the chart's Roles"
        yield CheckResult(CONFIG_MAP_RIGHTS, Status.FAILED, message)
    elif allowed:
        yield CheckResult(CONFIG_MAP_RIGHTS, Status.OK, "; ".join(allowed))


def _may_follow(client: Client, deployment: Json, namespace: str) -> bool:
    home = deployment["metadata"]["namespace"]
    account = dig(deployment, "spec", "template", "spec", "serviceAccountName") or "default"
    subject = {
        "user": f"system:serviceaccount:{home}:{account}",
        "groups": ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{home}"],
    }
    reviews = (
        {
            "spec": subject
            | {"resourceAttributes": {"verb": verb, "resource": "configmaps", "namespace": namespace}}
        }
        for verb in ("list", "watch")
    )
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    return all(client.create(path, review)["status"]["allowed"] for review in reviews)
