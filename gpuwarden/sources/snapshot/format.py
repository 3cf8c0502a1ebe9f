"""A snapshot, and the JSON file that holds it."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any

import msgspec

from gpuwarden.objects.kinds import NODES, Resource
from kubeio.documents import DocumentError
from kubeio.logs import shorten
from kubeio.objects import Json, dig

KIND = "GpuwardenSnapshot"
VERSION = 1
# A node's `managedFields` go by this name, because whatever has theirs is dropped as a file is read.
FIELD_MANAGERS = "fieldManagers"

# Nearer to the calendar's end, an added span overflows.
_LAST_YEAR = 9000
_NamespaceName = Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9-]{1,63}\Z")]


class _Piece(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel", forbid_unknown_fields=True):
    pass


class ListQuery(_Piece, frozen=True):
    resource: str
    namespace: str | None = None
    labels: str = ""
    fields: str = ""

    def covers(self, other: "ListQuery") -> bool:
        return (
            self.resource == other.resource
            and self.namespace in (None, other.namespace)
            and self.labels in ("", other.labels)
            and set(filter(None, self.fields.split(","))) <= set(other.fields.split(","))
        )


class SavedFailure(_Piece, frozen=True):
    status: int
    """0 if the API server gave no answer."""
    message: str


class SavedList(_Piece, frozen=True):
    query: ListQuery
    failure: SavedFailure | None = None
    items: list[dict[str, Any]] = []


class SavedLog(_Piece, frozen=True):
    namespace: str
    pod: str
    container: str
    previous: bool
    line: str = ""
    failure: SavedFailure | None = None


class Snapshot(_Piece, frozen=True, omit_defaults=False):
    taken_at: Annotated[datetime, msgspec.Meta(tz=True)]
    taken_by: str
    """The release of gpuwarden."""
    holds: list[str]
    """For whoever opens the file."""
    operator_namespace: _NamespaceName | None
    """As it was given on the command line, like the next."""
    own_namespace: _NamespaceName | None
    logs: list[SavedLog] | None
    """None if they were not asked for."""
    relabelled: dict[str, dict[str, Any] | None]
    """The nodes whose labels changed while the pods were read, as they were then. None if one had gone."""
    lists: list[SavedList]


def name_of(resource: Resource) -> str:
    return f"{resource.plural}.{resource.group}".rstrip(".")


def is_snapshot(document: object) -> bool:
    return bool(dig(document, "kind") == KIND)


def snapshot_in(document: Json) -> Snapshot:
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise DocumentError(
            f"the snapshot has format version {version}, and this release reads {VERSION}; upgrade gpuwarden"
        )
    if version != VERSION:
        raise DocumentError("the snapshot is damaged: it has no valid version")
    try:
        rest = {key: value for key, value in document.items() if key not in ("kind", "version")}
        snapshot = msgspec.convert(rest, Snapshot)
    except msgspec.ValidationError as error:
        raise DocumentError(f"the snapshot is damaged: {shorten(str(error), 200)}") from error
    if not 1970 <= snapshot.taken_at.year < _LAST_YEAR:
        raise DocumentError(f"the snapshot is damaged: it claims the year {snapshot.taken_at.year}")
    if not any(each.query == ListQuery(name_of(NODES)) and not each.failure for each in snapshot.lists):
        raise DocumentError("the snapshot is damaged: it has no list of nodes")
    return snapshot


def text_of(snapshot: Snapshot) -> Iterator[str]:
    """In ASCII. It has a line for each object, so that `grep` can search it and no room goes to indents."""
    head = msgspec.to_builtins(msgspec.structs.replace(snapshot, lists=[]))
    del head["lists"]
    yield json.dumps({"kind": KIND, "version": VERSION, **head}, indent=2).removesuffix("\n}")
    yield ',\n  "lists": ['
    for number, saved in enumerate(snapshot.lists):
        opening = json.dumps(msgspec.to_builtins(msgspec.structs.replace(saved, items=[])))
        yield f'{"," * bool(number)}\n    {opening.removesuffix("}")}, "items": ['
        for index, item in enumerate(saved.items):
            yield f"{',' * bool(index)}\n      {json.dumps(item, separators=(',', ':'))}"
        yield "]}"
    yield "\n  ]\n}\n"
