"""Where a modelled write lands: in the guard's rules alone, or in a real API server."""

from dev.control_plane import ControlPlane
from dev.races.scenarios import ACCOUNTS
from dev.races.world import Store
from dev.races.writers import PERSON, Snapshot
from dev.reviews import account_user
from dev.writes import LabelPatch, account_client, write_labels
from gpuconfig.outcomes import Outcome
from gpuconfig.settings.config import Config
from kubeio.client import Client
from webhook.guard.hook import guard_write
from webhook.review import LabelWrite


def through_rules(config: Config) -> Store:
    def store(live: Snapshot, account: str, patch: LabelPatch) -> Snapshot | None:
        sent = {key: value for key, value in {**live, **patch}.items() if value is not None}
        user = account if account == PERSON else account_user(account)
        verdict = guard_write(user, LabelWrite(live, sent), config)
        if verdict.outcome is Outcome.DENIED:
            return None
        stored = dict(sent)
        for operation in verdict.patch:
            key = operation["path"].removeprefix("/metadata/labels").lstrip("/").replace("~1", "/")
            if operation["op"] == "remove":
                del stored[key]
            elif key:
                stored[key] = operation["value"]
        return stored

    return store


class Accounts:
    """A client for each modelled writer, with a real token."""

    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self.clients: dict[str, Client] = {
            account: plane.admin if account == PERSON else account_client(plane, account)
            for account in ACCOUNTS
        }

    def store_on(self, node: str) -> Store:
        def store(_live: Snapshot, account: str, patch: LabelPatch) -> Snapshot | None:
            answer = write_labels(self.clients[account], node, patch)
            if answer.status not in (200, 409, 422):
                raise RuntimeError(f"{account} on {node}: {answer}")
            return self._plane.labels(node) if answer.status == 200 else None

        return store
