"""`gpuwarden cleanup`: removes what agents put on the fleet's nodes."""

from collections.abc import Iterator

import click

from gpulabels import agent, keys
from gpulabels.deploy import Pause, paused_keys
from gpuwarden.commands.fleet_options import target_options
from gpuwarden.fleet.target import Target
from kubeio.client import METADATA_LIST, Client, Json, Params, PatchType
from kubeio.commands import CommandError
from kubeio.errors import ApiError
from kubeio.logs import printable

_NODES = "/api/v1/nodes"
_AGENT_PODS: Params = {
    "labelSelector": "app.kubernetes.io/name=gpuwarden,app.kubernetes.io/component=agent",
    "fieldSelector": "status.phase!=Succeeded,status.phase!=Failed",
    "limit": 1,
}
_ATTEMPTS = 5


class NotCleanedError(Exception):
    pass


@click.command()
@click.option("--dry-run", is_flag=True, help="List what would be removed, and change nothing.")
@click.option("--force", is_flag=True, help="Go on despite agent pods, or a vGPU or CC change on a node.")
@target_options
def cleanup(dry_run: bool, force: bool, target: Target) -> None:
    """Remove the agents' labels, annotations and conditions from every node.

    Run it after the agents are gone. Exits 1 if anything is left, and 2 if the cluster cannot be read.
    """
    client = target.client()
    if not force and (pod := _agent_pod(client)):
        problem = f"agents still run, such as the pod {pod}, and would write everything again"
        if not dry_run:
            raise CommandError(f"{problem}; uninstall them first, or pass --force", 1)
        click.echo(f"Note: {problem}.", err=True)

    cleaned = left = 0
    # Read first: a list's continue token may expire while thousands of nodes are written.
    for node in list(_nodes_with_leftovers(client)):
        name = node["metadata"]["name"]
        try:
            removed = _leftovers(node) if dry_run else _clean(client, node, force)
        except (NotCleanedError, ApiError) as error:
            if isinstance(error, ApiError) and error.status in (401, 403) and not cleaned:
                raise
            left += 1
            click.echo(printable(f"{name}: not cleaned: {error}"), err=True)
            continue
        if removed:
            cleaned += 1
            parts = "; ".join(f"{kind} {', '.join(names)}" for kind, names in removed.items())
            click.echo(printable(f"{name}: {parts}"))
    click.echo(f"{'Would clean' if dry_run else 'Cleaned'} {cleaned} node{'s' * (cleaned != 1)}.")
    if left:
        raise CommandError(f"{left} could not be cleaned; run it again later", 1)


def _agent_pod(client: Client) -> str | None:
    try:
        pods = client.get("/api/v1/pods", _AGENT_PODS, accept=METADATA_LIST).get("items") or ()
    except ApiError as error:
        if error.status != 403:
            raise
        click.echo(
            "Note: without the right to list pods, it is unchecked that the agents are gone.", err=True
        )
        return None
    return next((f"{pod['metadata']['namespace']}/{pod['metadata']['name']}" for pod in pods), None)


def _nodes_with_leftovers(client: Client) -> Iterator[Json]:
    for node in client.items(_NODES):
        if _leftovers(node):
            node["metadata"].pop("managedFields", None)
            yield {"metadata": node["metadata"], "status": {"conditions": node["status"].get("conditions")}}


def _leftovers(node: Json) -> dict[str, list[str]]:
    labels, annotations = (node["metadata"].get(part) or {} for part in ("labels", "annotations"))
    conditions = {condition["type"] for condition in node["status"].get("conditions") or ()}
    found = {
        "labels": agent.owned_keys(annotations) & labels.keys(),
        "annotations": annotations.keys() & agent.OWN_ANNOTATIONS,
        "conditions": conditions.intersection(agent.OWN_CONDITIONS),
    }
    return {kind: sorted(names) for kind, names in found.items() if names}


def _clean(client: Client, listed: Json, force: bool) -> dict[str, list[str]]:
    """One patch, locked so that a label which NFD has adopted meanwhile stays."""
    path = f"{_NODES}/{listed['metadata']['name']}"
    node: Json | None = listed
    for _ in range(_ATTEMPTS):
        if not node or not (leftovers := _leftovers(node)):
            return {}
        if not force and _is_in_fragile_change(node["metadata"].get("labels") or {}):
            raise NotCleanedError("a write now could break its vGPU or CC change; wait, or pass --force")
        metadata = {part: dict.fromkeys(leftovers.get(part, ())) for part in ("labels", "annotations")}
        patch = {
            "metadata": {**metadata, "resourceVersion": node["metadata"]["resourceVersion"]},
            "status": {"conditions": [{"type": kind, "$patch": "delete"} for kind in agent.OWN_CONDITIONS]},
        }
        if "conditions" not in leftovers:
            del patch["status"]
        try:
            client.patch(f"{path}/status", patch, PatchType.STRATEGIC)
            return leftovers
        except ApiError as error:
            if error.status not in (404, 409):
                raise
        node = client.find(path)
    raise NotCleanedError("it kept changing")


def _is_in_fragile_change(labels: keys.Labels) -> bool:
    paused = paused_keys(labels)
    return Pause.VGPU in paused or Pause.CC in paused or labels.get(keys.VGPU_CONFIG_STATE) == "pending"
