"""The output of `kubectl get -o json|yaml`, or manifests, as a source."""

from collections.abc import Iterator
from typing import IO, Any

from gpuwarden.fleet.selectors import parse_selector
from gpuwarden.fleet.source import NODE_POOLS, NODES, RESOURCES, Resource
from kubeio.documents import DocumentError, load_documents, read_limited
from kubeio.logs import shorten
from kubeio.objects import Json, dig, listed

MAX_FILE_BYTES = 512 * 2**20

# Most of a node's size.
_UNWANTED = ("managedFields", "images")
_EXPECTED = "expected the output of `kubectl get nodes -o json` or `-o yaml`"


class SavedSource:
    is_live = False

    def __init__(self) -> None:
        self._objects: dict[str, dict[tuple[str, str], Json]] = {}
        self._has_empty_list = False

    def add(self, file: IO[bytes]) -> None:
        """An object that comes twice counts once, as it came last."""
        documents = load_documents(read_limited(file, MAX_FILE_BYTES), unwanted=_UNWANTED)
        if not documents:
            raise DocumentError(f"empty; {_EXPECTED}")
        for document in documents:
            self._add(document, None)

    def require_nodes(self) -> None:
        if not (self._has_empty_list or any(next(self.items(each), None) for each in (NODES, NODE_POOLS))):
            found = shorten(", ".join(sorted(self._objects))) or "an empty list"
            raise DocumentError(f"holds no Node or NodePool, only {found}; {_EXPECTED}")

    @property
    def unread_kinds(self) -> list[str]:
        return sorted(self._objects.keys() - {resource.kind for resource in RESOURCES})

    def _add(self, document: Any, listed_kind: str | None) -> None:
        if isinstance(document, list):
            document = {"kind": "List", "items": document}
        kind = dig(document, "kind") or listed_kind
        if not isinstance(document, dict) or not isinstance(kind, str):
            raise DocumentError(f"holds something that is no Kubernetes object; {_EXPECTED}")
        if kind.endswith("List") and "items" in document:
            items = document["items"] or []
            if not isinstance(items, list):
                raise DocumentError(f"the items of a {shorten(kind)} are no list")
            self._has_empty_list |= not items and kind in ("List", "NodeList")
            for item in items:
                self._add(item, kind.removesuffix("List") or None)
            return
        name = dig(document, "metadata", "name")
        if kind in (NODES.kind, NODE_POOLS.kind):
            _check_labelled(kind, name, document)
        identity = (str(dig(document, "metadata", "namespace")), str(name or id(document)))
        self._objects.setdefault(kind, {})[identity] = document

    def items(
        self, resource: Resource, namespace: str | None = None, *, labels: str = "", fields: str = ""
    ) -> Iterator[Json]:
        matches = parse_selector(labels)
        wanted = [term.partition("=") for term in fields.split(",") if term]
        for each in self._objects.get(resource.kind, {}).values():
            own_labels = dig(each, "metadata", "labels")
            if (
                # Other groups have a NodePool and a ClusterPolicy too.
                str(each.get("apiVersion") or f"{resource.group}/").rpartition("/")[0] == resource.group
                # A manifest often leaves its namespace to `kubectl apply -n`.
                and (namespace is None or dig(each, "metadata", "namespace") in (None, namespace))
                and matches(own_labels if isinstance(own_labels, dict) else {})
                and all(dig(each, *path.split(".")) == value for path, _, value in wanted)
            ):
                yield each

    def named(self, resource: Resource, name: str) -> Json | None:
        return next((each for each in self.items(resource) if dig(each, "metadata", "name") == name), None)


def _check_labelled(kind: str, name: Any, document: Json) -> None:
    if not isinstance(name, str) or not name:
        raise DocumentError(f"a {kind} has no text in metadata.name")
    holder = document if kind == NODES.kind else dig(document, "spec", "template")
    labels = dig(holder, "metadata", "labels") or {}
    if not isinstance(labels, dict):
        raise DocumentError(f"{kind} {shorten(name)}: the labels are no mapping")
    labels |= {key: "" for key, value in labels.items() if value is None}  # As `key:` with no value is meant.
    pairs = list(labels.items())
    if kind == NODE_POOLS.kind:
        pairs += [(key, value) for key, values in required_values(document) for value in values]
    for key, value in pairs:
        if not isinstance(key, str) or not isinstance(value, str):
            raise DocumentError(
                f"{kind} {shorten(name)}: the label {shorten(str(key))} is not text, which the API server "
                "refuses too; put it in quotes"
            )


def required_values(pool: Json) -> list[tuple[str, list[str]]]:
    """Karpenter gives each node of the pool one of these values as a label."""
    return [
        (each.get("key"), listed(each, "values"))
        for each in listed(pool, "spec", "template", "spec", "requirements")
        if dig(each, "operator") == "In"
    ]
