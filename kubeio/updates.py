"""The one way to change an object under its version lock."""

from collections.abc import Callable

from kubeio.client import Client, Params, PatchType
from kubeio.errors import ApiError, KubeError
from kubeio.objects import Json

_MOST_TRIES = 5


class KeptChangingError(KubeError):
    """Every try lost to another writer."""


def patch_locked(
    client: Client,
    path: str,
    version: str,
    patch: Json,
    kind: PatchType = PatchType.MERGE,
    params: Params | None = None,
) -> Json | None:
    """One try. Returns the stored object, or None if it is no longer at `version`."""
    locked = {**patch, "metadata": {**patch.get("metadata", {}), "resourceVersion": version}}
    try:
        return client.patch(path, locked, kind, params)
    except ApiError as error:
        if error.status == 409:
            return None
        raise


def update_locked(
    client: Client,
    path: str,
    plan: Callable[[Json], Json | None],
    *,
    known: Json | None = None,
    subresource: str = "",
    kind: PatchType = PatchType.MERGE,
    params: Params | None = None,
) -> Json | None:
    """Writes the patch that `plan` makes of the object, and plans anew from a fresh read after a conflict.

    `known` spares the first read. Returns the stored object, or None if it is gone or `plan` gave no patch.
    """
    target = f"{path}/{subresource}" if subresource else path
    for _ in range(_MOST_TRIES):
        current, known = known or client.find(path), None
        if current is None or not (patch := plan(current)):
            return None
        try:
            if stored := patch_locked(
                client, target, current["metadata"]["resourceVersion"], patch, kind, params
            ):
                return stored
        except ApiError as error:
            if error.status == 404:
                return None
            raise
    raise KeptChangingError(f"{path.rpartition('/')[2]} keeps changing, so nothing was written")
