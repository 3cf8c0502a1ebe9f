"""Pods' manifests as the reviews that their creation would cause, for `gpuwarden check`."""

from typing import Any

from kubeio.logs import shown
from kubeio.objects import listed

# Where each kind keeps its pod.
_POD_AT: dict[str, tuple[str, ...]] = {
    "Pod": (),
    "CronJob": ("spec", "jobTemplate", "spec", "template"),
    **dict.fromkeys(("DaemonSet", "Deployment", "Job", "ReplicaSet", "StatefulSet"), ("spec", "template")),
}


class ManifestError(ValueError):
    pass


def as_reviews(documents: list[Any], namespace: str) -> list[Any]:
    """Reviews stay as they are, and kinds without a pod are dropped. `namespace` is the default."""
    objects = objects_in(documents)
    if not objects:
        raise ManifestError("empty; expected an AdmissionReview, a Pod or a controller of pods")
    reviews = [
        _as_review(each, namespace) if _kind(each) in _POD_AT else each
        for each in objects
        if _kind(each) in (*_POD_AT, "AdmissionReview", None)
    ]
    if not reviews:
        found = shown(_kind(objects[0]))
        raise ManifestError(f"not an AdmissionReview, a Pod or a controller of pods, but a {found}")
    return reviews


def objects_in(documents: list[Any]) -> list[Any]:
    return [each for document in documents for each in _unlisted(document)]


def failure_rules_in(documents: list[Any]) -> dict[str, list[Any]]:
    """The `podFailurePolicy` of each Job and CronJob, by the uid that its review gives the pod's owner."""
    return {
        str(id(each)): listed(each, *_POD_AT[kind][:-1], "podFailurePolicy", "rules")
        for each in objects_in(documents)
        if (kind := _kind(each)) in ("Job", "CronJob")
    }


def _kind(document: Any) -> str | None:
    kind = document.get("kind") if isinstance(document, dict) else None
    return kind if isinstance(kind, str) else None


def _unlisted(document: Any) -> list[Any]:
    items = document.get("items") if _kind(document) == "List" else None
    return items if isinstance(items, list) else [document]


def _as_review(document: dict[str, Any], namespace: str) -> dict[str, Any]:
    kind = document["kind"]
    pod = _mapping(document, _POD_AT[kind])
    if not _mapping(pod, ("spec",)).get("containers"):
        raise ManifestError(f"the {kind} has no {'.'.join((*_POD_AT[kind], 'spec', 'containers'))}")
    metadata = _mapping(document, ("metadata",))
    own = _mapping(pod, ("metadata",)) | {field: _texts(pod, field) for field in ("labels", "annotations")}
    if kind in ("Job", "CronJob"):
        own["ownerReferences"] = [
            {"apiVersion": "batch/v1", "kind": "Job", "uid": str(id(document)), "controller": True}
        ]
    return {
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "request": {
            "uid": "manifest",
            "kind": {"kind": "Pod"},
            "operation": "CREATE",
            "userInfo": {},
            "name": metadata.get("name") or "",
            "namespace": metadata.get("namespace") or namespace,
            "object": {"metadata": own, "spec": pod["spec"]},
        },
    }


def _texts(pod: dict[str, Any], field: str) -> dict[str, str]:
    """Kubernetes reads a key without a value as empty text, and refuses a bare number or boolean."""
    entries = _mapping(pod, ("metadata", field))
    for key, value in entries.items():
        if not isinstance(value, str | None):
            raise ManifestError(f"the value of {shown(str(key))} in the pod's {field} needs quotes")
    return {key: value or "" for key, value in entries.items()}


def _mapping(value: Any, path: tuple[str, ...]) -> dict[str, Any]:
    for key in path:
        value = value.get(key) or {}
        if not isinstance(value, dict):
            raise ManifestError(f"`{key}` is not a mapping")
    return dict(value)
