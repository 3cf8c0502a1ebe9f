"""AdmissionReviews of node writes, shaped as the API server sends them."""

from collections.abc import Mapping

from kubeio.objects import Json


def account_user(account: str, namespace: str = "gpu-operator") -> str:
    return f"system:serviceaccount:{namespace}:{account}"


def node_review(
    user: str, live: Mapping[str, str], patch: Mapping[str, str | None], node: Json | None = None
) -> Json:
    """`user` applies a merge patch to the labels `live` of `node`."""
    base = node or {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "gpu-1", "resourceVersion": "7"}}
    sent = {key: value for key, value in {**live, **patch}.items() if value is not None}

    def labelled(labels: Mapping[str, str]) -> Json:
        metadata = {key: value for key, value in base["metadata"].items() if key != "labels"}
        return {**base, "metadata": metadata | ({"labels": dict(labels)} if labels else {})}

    return {
        "kind": "AdmissionReview",
        "apiVersion": "admission.k8s.io/v1",
        "request": {
            "uid": "5f0c7f0e-6d55-4f0b-9d0a-3c1f6f1a2b3c",
            "kind": {"group": "", "version": "v1", "kind": "Node"},
            "resource": {"group": "", "version": "v1", "resource": "nodes"},
            "name": base["metadata"]["name"],
            "operation": "UPDATE",
            "userInfo": {"username": user, "groups": ["system:authenticated"]},
            "object": labelled(sent),
            "oldObject": labelled(live),
            "dryRun": False,
        },
    }
