"""Finds what agents have put on nodes, and removes it."""

import time
from collections.abc import Callable, Iterator

from gpulabels import agent
from gpulabels.managers import is_in_fragile_change
from gpuwarden.fleet.pods import AGENT_SELECTOR
from gpuwarden.fleet.resources import DAEMON_SETS, NODES, PODS
from kubeio.client import METADATA_LIST, Client, PatchType
from kubeio.errors import ApiError
from kubeio.objects import Json, dig, listed, mapping
from kubeio.updates import KeptChangingError, update_locked

Leftovers = dict[str, list[str]]
"""The names of the labels, annotations and conditions on a node."""

_AGENT_PODS = {
    "labelSelector": AGENT_SELECTOR,
    "fieldSelector": "status.phase!=Succeeded,status.phase!=Failed",
}


class NotCleanedError(Exception):
    pass


def remaining_agent(client: Client, wait: float, on_waiting: Callable[[int], None]) -> str | None:
    """An agent's pod that is still there, after up to `wait` seconds for those that are leaving."""
    deadline = time.monotonic() + wait
    while pods := [
        each["metadata"] for each in client.items(PODS.path("v1"), _AGENT_PODS, accept=METADATA_LIST)
    ]:
        staying = _first_staying(client, pods)
        if staying or time.monotonic() >= deadline:
            pod = staying or pods[0]
            return f"{pod['namespace']}/{pod['name']}"
        on_waiting(len(pods))
        time.sleep(1)
    return None


def _first_staying(client: Client, pods: list[Json]) -> Json | None:
    """A pod outlives its DaemonSet until the garbage collector comes to it."""
    gone: set[str] = set()
    for pod in (each for each in pods if "deletionTimestamp" not in each):
        owner = next(
            (each["name"] for each in listed(pod, "ownerReferences") if each["kind"] == DAEMON_SETS.kind), ""
        )
        path = f"{DAEMON_SETS.path('v1', pod['namespace'])}/{owner}"
        if path not in gone and (not owner or _is_there(client, path)):
            return pod
        gone.add(path)
    return None


def _is_there(client: Client, path: str) -> bool:
    try:
        found = client.find(path)
    except ApiError as error:
        if error.status != 403:
            raise
        return True
    return found is not None and not dig(found, "metadata", "deletionTimestamp")


def nodes_with_leftovers(client: Client) -> Iterator[Json]:
    for node in client.items(NODES.path("v1")):
        if leftovers_on(node):
            if not agent.edited_keys(node["metadata"]):  # They are most of a node's size.
                node["metadata"].pop("managedFields", None)
            yield {
                "metadata": node["metadata"],
                "status": {"conditions": listed(node, "status", "conditions")},
            }


def leftovers_on(node: Json) -> Leftovers:
    labels, annotations = (mapping(node, "metadata", part) for part in ("labels", "annotations"))
    conditions = {condition["type"] for condition in listed(node, "status", "conditions")}
    found = {
        "labels": (agent.owned_keys(annotations) - agent.edited_keys(node["metadata"])) & labels.keys(),
        "annotations": annotations.keys() & agent.OWN_ANNOTATIONS,
        "conditions": conditions.intersection(agent.OWN_CONDITIONS),
    }
    return {kind: sorted(names) for kind, names in found.items() if names}


def clean(client: Client, known: Json, force: bool) -> Leftovers:
    """One patch, locked so that a label which NFD has adopted meanwhile stays. Returns what it removed."""
    removed: Leftovers = {}

    def patch_for(node: Json) -> Json | None:
        nonlocal removed
        if not (removed := leftovers_on(node)):
            return None
        if not force and is_in_fragile_change(mapping(node, "metadata", "labels")):
            raise NotCleanedError("a write now could break its vGPU or CC change; wait, or pass --force")
        patch: Json = {
            "metadata": {part: dict.fromkeys(removed.get(part, ())) for part in ("labels", "annotations")}
        }
        if "conditions" in removed:
            patch["status"] = {
                "conditions": [{"type": kind, "$patch": "delete"} for kind in agent.OWN_CONDITIONS]
            }
        return patch

    path = f"{NODES.path('v1')}/{known['metadata']['name']}"
    try:
        stored = update_locked(
            client, path, patch_for, known=known, subresource="status", kind=PatchType.STRATEGIC
        )
    except KeptChangingError as error:
        raise NotCleanedError("it kept changing") from error
    return removed if stored else {}
