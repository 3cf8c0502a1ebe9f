"""A snapshot as a source, which answers as its cluster did."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from gpuwarden.objects.kinds import CONFIG_MAPS, NODES, PODS, Resource, Source
from gpuwarden.objects.selectors import parse_selector
from gpuwarden.sources.snapshot.format import (
    FIELD_MANAGERS,
    ListQuery,
    SavedFailure,
    SavedList,
    SavedLog,
    Snapshot,
    name_of,
)
from kubeio.errors import ApiError
from kubeio.objects import Json, dig, mapping

_NOT_SAVED = SavedFailure(0, "the snapshot does not hold that")


class SnapshotSource(Source):
    # Only for a cluster is an empty list known to be empty, and a tenant's look-alike not believed.
    is_live = True

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._indexes: dict[tuple[ListQuery, str], dict[str, list[Json]]] = {}

    def items(
        self, resource: Resource, namespace: str | None = None, *, labels: str = "", fields: str = ""
    ) -> Iterator[Json]:
        asked = ListQuery(name_of(resource), namespace, labels, fields)
        failure = _NOT_SAVED
        for query in _widest_first(resource, asked):
            saved = self._list(resource, query)
            if saved and not saved.failure:
                yield from map(_as_sent, self._selected(saved, asked))
                return
            # A refusal names the namespace and the object that were asked for.
            if saved and saved.failure and query.namespace == namespace:
                failure = saved.failure
        raise _error(failure)

    def named(self, resource: Resource, name: str) -> Json | None:
        found = () if "," in name else self.items(resource, fields=f"metadata.name={name}")
        return next(iter(found), None)

    def node_later(self, name: str) -> Json | None:
        """As it was once the pods had been read."""
        if name not in self.snapshot.relabelled:
            return self.named(NODES, name)
        return _as_sent(node) if (node := self.snapshot.relabelled[name]) else None

    def log_tail(self, namespace: str, pod: str, container: str, *, previous: bool) -> str:
        saved = self._log(namespace, pod, container, previous)
        if saved is None or saved.failure:
            raise _error((saved and saved.failure) or _NOT_SAVED)
        # The line has lost its logger's prefix already. As a JSON record it cannot lose another.
        return saved.line and json.dumps({"msg": saved.line})

    def _list(self, _resource: Resource, query: ListQuery) -> SavedList | None:
        lists = self.snapshot.lists
        return next(
            (each for each in lists if (each.query == query if each.failure else each.query.covers(query))),
            None,
        )

    def _log(self, namespace: str, pod: str, container: str, previous: bool) -> SavedLog | None:
        wanted = namespace, pod, container, previous
        logs = self.snapshot.logs or ()
        return next((it for it in logs if (it.namespace, it.pod, it.container, it.previous) == wanted), None)

    def _selected(self, saved: SavedList, asked: ListQuery) -> Iterator[Json]:
        """What the API server has selected already may lack the fields that it was selected by."""
        terms = [
            term for term in asked.fields.split(",") if term and term not in saved.query.fields.split(",")
        ]
        wanted = [(path, value) for path, _, value in (term.partition("=") for term in terms)]
        if asked.namespace != saved.query.namespace:
            wanted.append(("metadata.namespace", str(asked.namespace)))
        has_labels = parse_selector("" if saved.query.labels else asked.labels)
        for item in self._index(saved, wanted[0][0]).get(wanted[0][1], ()) if wanted else saved.items:
            if all(_field(item, path) == value for path, value in wanted) and has_labels(
                mapping(item, "metadata", "labels")
            ):
                yield item

    def _index(self, saved: SavedList, path: str) -> dict[str, list[Json]]:
        if (saved.query, path) not in self._indexes:
            index = defaultdict(list)
            for item in saved.items:
                index[_field(item, path)].append(item)
            self._indexes[saved.query, path] = index
        return self._indexes[saved.query, path]


def _widest_first(resource: Resource, asked: ListQuery) -> list[ListQuery]:
    """One wide list serves every node and selector. A role may allow only a namespace, or certain names."""
    if resource in (NODES, PODS):
        return list(dict.fromkeys([ListQuery(asked.resource), ListQuery(asked.resource, asked.namespace)]))
    if resource is CONFIG_MAPS:
        return list(dict.fromkeys([ListQuery(asked.resource, asked.namespace, asked.labels), asked]))
    fields = ",".join(term for term in asked.fields.split(",") if not term.startswith("spec.nodeName="))
    return [ListQuery(asked.resource, asked.namespace, asked.labels, fields)]


def _field(item: Json, path: str) -> str:
    return str(dig(item, *path.split(".")) or "")


def _as_sent(item: Json) -> Json:
    managers: Any = dig(item, "metadata", FIELD_MANAGERS)
    return item | {"metadata": item["metadata"] | {"managedFields": managers}} if managers else item


def _error(failure: SavedFailure) -> ApiError:
    return ApiError(failure.status, "", failure.message)
