"""The output of `kubectl get -o json|yaml`, or manifests, as a source."""

from collections.abc import Iterator
from typing import IO, Any

from gpuconfig.config_faults import plugin_configs_in
from gpuconfig.configmaps import offer_of
from gpuwarden.objects.kinds import CONFIG_MAPS, NODES, RESOURCES, TEMPLATES, Resource, Source
from gpuwarden.objects.pool_template import node_labels_in, required_values
from gpuwarden.objects.selectors import parse_selector
from gpuwarden.sources.snapshot.format import Snapshot, is_snapshot, name_of, snapshot_in
from gpuwarden.sources.snapshot.replay import SnapshotSource
from kubeio.documents import DocumentError, load_documents, read_limited
from kubeio.logs import shorten
from kubeio.objects import Json, dig, mapping

MAX_FILE_BYTES = 512 * 2**20
# A program that writes YAML may give thousands of nodes one anchor for their labels.
_MOST_ALIASED_BYTES = 64 * 2**20

# Most of a node's size.
_UNWANTED = ("managedFields", "images")
_EXPECTED = "expected the output of `kubectl get nodes -o json` or `-o yaml`"


class SavedSource(Source):
    is_live = False

    def __init__(self, name: str = "the input") -> None:
        self._name = name
        self._objects: dict[Resource, dict[object, Json]] = {}
        self._unread: set[str] = set()
        self._documents = 0
        self.snapshot: SnapshotSource | None = None
        """It stands in for this source, if the input is one."""
        self.cut_short: set[str] = set()
        """The kinds of which the input holds a first page, and no last one."""

    def add(self, file: IO[bytes]) -> None:
        """An object that comes twice counts once, as it came last. Each version of a template counts."""
        data = read_limited(file, MAX_FILE_BYTES)
        documents = load_documents(data, unwanted=_UNWANTED, most_aliased=_MOST_ALIASED_BYTES)
        if not documents:
            raise DocumentError(f"empty; {_EXPECTED}")
        for document in documents:
            self._documents += 1
            if self.snapshot or (is_snapshot(document) and self._documents > 1):
                raise DocumentError("a snapshot must be the only input")
            if is_snapshot(document):
                self.snapshot = SnapshotSource(_checked(snapshot_in(document)))
            else:
                self._add(document, None)

    def why_no_fleet(self) -> str:
        """Empty if it holds a node, a template, or a ConfigMap of MIG layouts or device plugin configs."""
        offers = map(offer_of, self.items(CONFIG_MAPS))
        if any(each in self._objects for each in (NODES, *TEMPLATES)) or any(
            each.mig or plugin_configs_in(each) for each in offers
        ):
            return ""
        kinds = sorted(self._unread | {resource.kind for resource in self._objects})
        found = shorten(", ".join(kinds), 200) or "an empty list, as kubectl prints when it has failed"
        return f"{self._name}: holds no Node or NodePool, only {found}; {_EXPECTED}"

    def gaps(self) -> Iterator[tuple[str, str]]:
        if self._unread:
            yield (
                f"objects of the kinds {shorten(', '.join(sorted(self._unread)), 200)}",
                "no rule reads them",
            )
        for kind in sorted(self.cut_short):
            yield f"the rest of the {shorten(kind)}s", "the input holds only the first page of their list"

    def holds_all(self, resource: Resource) -> bool:
        """Whoever gives one object of a kind is taken to have given them all."""
        return resource in self._objects and resource.kind not in self.cut_short

    def _add(self, document: Any, listed_kind: str | None) -> None:
        if isinstance(document, list):
            document = {"kind": "List", "items": document}
        kind = dig(document, "kind") or listed_kind
        if not isinstance(document, dict) or not isinstance(kind, str):
            raise DocumentError(f"holds something that is no Kubernetes object; {_EXPECTED}")
        if kind.endswith("List") and "items" in document:
            self._add_list(document, kind)
        elif resource := self._resource_of(kind, document.get("apiVersion")):
            name = dig(document, "metadata", "name")
            if resource is NODES or resource in TEMPLATES:
                _check_labelled(resource, name, document)
            # Two files may each hold a template of one name, for two clusters.
            version = hash(repr(document.get("spec"))) if resource in TEMPLATES else 0
            identity = (str(dig(document, "metadata", "namespace")), str(name or id(document)), version)
            self._objects.setdefault(resource, {})[identity] = document

    def _add_list(self, document: Json, kind: str) -> None:
        items, listed_kind = document["items"] or [], kind.removesuffix("List") or None
        if not isinstance(items, list):
            raise DocumentError(f"the items of a {shorten(kind)} are no list")
        for item in items:
            self._add(item, listed_kind)
        kinds = {str(dig(item, "kind") or listed_kind) for item in items}
        is_cut_short = dig(document, "metadata", "continue")
        self.cut_short = self.cut_short | kinds if is_cut_short else self.cut_short - kinds

    def _resource_of(self, kind: str, api_version: object) -> Resource | None:
        """Other groups have a NodePool and a ClusterPolicy too."""
        named = [each for each in RESOURCES if each.kind == kind]
        group = str(api_version).rpartition("/")[0]
        found = next((each for each in named if not api_version or each.group == group), None)
        if found is None:
            self._unread.add(f"{kind} of {api_version}" if named else kind)
        return found

    def items(
        self, resource: Resource, namespace: str | None = None, *, labels: str = "", fields: str = ""
    ) -> Iterator[Json]:
        matches = parse_selector(labels)
        wanted = [term.partition("=") for term in fields.split(",") if term]
        for each in self._objects.get(resource, {}).values():
            if (
                # A manifest often leaves its namespace to `kubectl apply -n`.
                (namespace is None or dig(each, "metadata", "namespace") in (None, namespace))
                and matches(mapping(each, "metadata", "labels"))
                and all((dig(each, *path.split(".")) or "") == value for path, _, value in wanted)
            ):
                yield each

    def named(self, resource: Resource, name: str) -> Json | None:
        return next((each for each in self.items(resource) if dig(each, "metadata", "name") == name), None)


def _checked(snapshot: Snapshot) -> Snapshot:
    """A person may have edited it before sharing it."""
    labelled = {name_of(each): each for each in (NODES, *TEMPLATES)}
    found = [(labelled.get(saved.query.resource), item) for saved in snapshot.lists for item in saved.items]
    for resource, item in (*found, *((NODES, each) for each in snapshot.relabelled.values() if each)):
        if resource:
            _check_labelled(resource, dig(item, "metadata", "name"), item)
    return snapshot


def _check_labelled(resource: Resource, name: Any, document: Json) -> None:
    kind = resource.kind
    if not isinstance(name, str) or not name:
        raise DocumentError(f"a {kind} has no text in metadata.name")
    labels = dig(document, "metadata", "labels") if resource is NODES else node_labels_in(resource, document)
    if not isinstance(labels := labels or {}, dict):
        raise DocumentError(f"{kind} {shorten(name)}: the labels are no mapping")
    labels |= {key: "" for key, value in labels.items() if value is None}  # As `key:` with no value is meant.
    required = [(key, value) for key, values in required_values(document) for value in values]
    for key, value in (*labels.items(), *required):
        if not isinstance(key, str) or not isinstance(value, str):
            raise DocumentError(
                f"{kind} {shorten(name)}: the label {shorten(str(key))} is not text, which the API server "
                "refuses too; put it in quotes"
            )
