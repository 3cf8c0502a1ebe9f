"""JSON Patch operations that touch one field each."""

from collections.abc import Collection, Sequence
from typing import Any

from webhook.findings import PatchOperation
from webhook.inject.pod import Container


def from_field(name: str, path: str) -> dict[str, Any]:
    """A variable that the downward API fills in."""
    return {"name": name, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}}


NODE_NAME = from_field("NODE_NAME", "spec.nodeName")


def put(path: str, value: Any) -> PatchOperation:
    return {"op": "add", "path": path, "value": value}


def remove(path: str) -> PatchOperation:
    return {"op": "remove", "path": path}


def append(path: str, present: Collection[object], values: Sequence[Any]) -> list[PatchOperation]:
    """A list that is empty may be absent."""
    if not present and values:
        return [put(path, list(values))]
    return [put(f"{path}/-", value) for value in values]


def replace_entries(
    path: str, keys: Sequence[str], key: str, values: Sequence[dict[str, Any]]
) -> list[PatchOperation]:
    """Appends `values` to a list whose entries have these `keys`, and removes those that they repeat."""
    taken = {value[key] for value in values}
    repeated = [remove(f"{path}/{index}") for index, each in enumerate(keys) if each in taken]
    return [*reversed(repeated), *append(path, keys, values)]


def set_security(path: str, container: Container, fields: dict[str, Any]) -> list[PatchOperation]:
    if container.security_context is None and fields:
        return [put(f"{path}/securityContext", fields)]
    return [put(f"{path}/securityContext/{name}", value) for name, value in fields.items()]


def unused_name(wanted: str, taken: Collection[str]) -> str:
    candidates = (wanted, *(f"{wanted}-{number}" for number in range(2, len(taken) + 2)))
    return next(name for name in candidates if name not in taken)
