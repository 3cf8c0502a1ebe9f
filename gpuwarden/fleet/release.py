"""An administrator's word that a node's failure has been dealt with: the plan, and its locked write."""

from dataclasses import dataclass
from urllib.parse import quote

from gpulabels.agent import FAILURE_LABEL, HEALTHY_CONDITION, HEALTHY_LABEL, RELEASE_ANNOTATION
from gpulabels.managers import is_in_fragile_change
from kubeio.client import Client
from kubeio.objects import Json, listed, mapping
from kubeio.updates import update_locked


class NotReleasedError(Exception):
    pass


@dataclass(frozen=True)
class Release:
    node: str
    failure_id: str
    # What the agent says of the failure.
    message: str

    @property
    def patch(self) -> Json:
        return {"metadata": {"annotations": {RELEASE_ANNOTATION: self.failure_id}}}


def node_path(name: str) -> str:
    return f"/api/v1/nodes/{quote(name, safe='')}"


def plan_release(node: Json, *, force: bool = False, only: str | None = None) -> Release | None:
    """None if the node has no failure. With `only`, any other failure than the one of that id is refused."""
    name, labels = node["metadata"]["name"], mapping(node, "metadata", "labels")
    if not (failure_id := labels.get(FAILURE_LABEL)):
        if labels.get(HEALTHY_LABEL) == "false":
            raise NotReleasedError(
                f"the failure of {name} has no id: its agent is down, or of an older release"
            )
        return None
    if only not in (None, failure_id):
        raise NotReleasedError(f"the failure of {name} is now {failure_id} and not {only}; look at it first")
    if not force and is_in_fragile_change(labels):
        raise NotReleasedError(
            f"a write now could break the vGPU or CC change on {name}; wait, or pass --force"
        )
    conditions = {each.get("type"): each for each in listed(node, "status", "conditions")}
    return Release(name, failure_id, conditions.get(HEALTHY_CONDITION, {}).get("message", ""))


def write_release(client: Client, agreed: Release, *, force: bool = False) -> bool:
    """Plans anew for each try, so it never names a later failure. False if the failure or node has gone."""

    def patch(node: Json) -> Json | None:
        release = plan_release(node, force=force, only=agreed.failure_id)
        return release.patch if release else None

    return update_locked(client, node_path(agreed.node), patch) is not None
