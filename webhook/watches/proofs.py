"""Tells a review that the API server sent from one that any pod could post to our port.

Kubernetes does not tell a webhook who calls it. So a review is believed only if it holds what the real object
holds and a tenant cannot read: a Node's UID with its machine id, a ConfigMap's UID, or the UID of a pod's
DaemonSet. A Node's UID alone would not do, as every pod's token has it.
"""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec
from prometheus_client import Counter

from kubeio.client import Client
from kubeio.errors import KubeError
from kubeio.objects import NODES, Json, dig, listed
from kubeio.tasks import supervise
from kubeio.watch import Changed, Deleted, Event, Listed, list_and_watch
from webhook.review import Request
from webhook.watches.following import OBJECT_NAME, TimedReads, client_or_none, follow

log = logging.getLogger(__name__)

UNPROVEN = Counter(
    "gpuwarden_unproven_reviews",
    "Reviews not proven real, and so left out of the other counters, the Events and the daily counts.",
)

_MOST_KNOWN = 20_000
# Room for a manager's write to each node of the largest cluster.
_MOST_WAITING_BYTES = 32 * 2**20
_BYTES_OF_A_PLACE = 500
_API_TIMEOUT = 5
# In a burst each read waits behind the writes, so one for each node would fall minutes behind.
_WAITING_FOR_A_LIST = 200
_BETWEEN_LISTS = 300
_NODES_ON_A_PAGE = 50
_LAST_SECONDS = 13


class _Witness(NamedTuple):
    path: str
    secret: int
    """A hash, so that its size is not the caller's to choose. Python keys it anew in each process."""


class _Waiting(NamedTuple):
    then: Callable[[], None]
    size: int


class Proofs:
    """Without credentials it believes every review: the server then knows no name, and stores nothing."""

    def __init__(self, seconds: float, operator_namespace: str) -> None:
        self._seconds = seconds
        self._operands = _daemon_sets_of(operator_namespace)
        self._watched: dict[str, int] = {}
        self._client: Client | None = None
        self._readers = TimedReads("proofs")
        self._known: OrderedDict[str, int] = OrderedDict()
        self._waiting: dict[_Witness, list[_Waiting]] = {}
        self._waiting_bytes = 0
        self._changed = threading.Condition()

    def start(self) -> None:
        """Call it after the fork."""
        self._client = client_or_none("every review is counted, whoever sends it", _API_TIMEOUT)
        if self._client:
            supervise("proofs", partial(self._keep_proving, self._client))
            # An operand's pod keeps what it is created with, so its proof must not wait for a read.
            follow("daemon-sets", list_and_watch(self._client, self._operands, metadata_only=True), self._see)

    def is_real(self, request: Request, spent: float = 0) -> bool:
        """May wait for the API server. `spent` comes off the deadline."""
        if self._client is None:
            return True
        if (witness := _witness_of(request)) is None:
            return False
        try:
            read = partial(self._holds, self._client, witness)
            return self._is_known(witness) or self._readers.within(self._seconds - spent, read)
        except (KubeError, TimeoutError) as error:
            log.warning("cannot prove a review real", extra={"cause": str(error) or "too slow"})
            return False

    def once_real(self, request: Request, then: Callable[[], None], size: Callable[[], int]) -> None:
        """Never waits. `size` gives the bytes that `then` holds. One object's calls keep their order."""
        if self._client is None:
            return then()
        if (witness := _witness_of(request)) is None:
            return UNPROVEN.inc()
        if witness not in self._waiting and self._is_known(witness):
            return then()
        waiting = _Waiting(then, size() + _BYTES_OF_A_PLACE)
        with self._changed:
            if self._waiting_bytes + waiting.size > _MOST_WAITING_BYTES:
                return UNPROVEN.inc()
            self._waiting_bytes += waiting.size
            self._waiting.setdefault(witness, []).append(waiting)
            self._changed.notify_all()
        return None

    def finish(self) -> None:
        """After the last review."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._waiting, _LAST_SECONDS):
                reviews = sum(map(len, self._waiting.values()))
                log.warning("stopping with reviews unproven, and so unrecorded", extra={"reviews": reviews})

    def _see(self, event: Event) -> None:
        match event:
            case Listed(items):
                self._watched = {}
                for item in items:
                    self._see(Changed(item))
            case Changed(item):
                self._watched[f"{self._operands}/{item['metadata']['name']}"] = _secret(
                    item["metadata"]["uid"]
                )
            case Deleted(item):
                self._watched.pop(f"{self._operands}/{item['metadata']['name']}", None)

    def _keep_proving(self, client: Client) -> None:
        last_failure, next_list = "", 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                witness = next(iter(self._waiting))
            if len(self._waiting) >= _WAITING_FOR_A_LIST and time.monotonic() >= next_list:
                self._learn_all_nodes(client)
                next_list = time.monotonic() + _BETWEEN_LISTS
            try:
                is_real = self._is_known(witness) or self._holds(client, witness)
            except KubeError as error:
                if last_failure != (last_failure := str(error)):
                    log.warning("cannot prove reviews real, so they wait", extra={"cause": last_failure})
                with self._changed:  # One kind of object may be readable where the other is not.
                    self._waiting[witness] = self._waiting.pop(witness)
                time.sleep(0.25)
                continue
            with self._changed:
                for waiting in self._waiting[witness]:
                    self._waiting_bytes -= waiting.size
                    (waiting.then if is_real else UNPROVEN.inc)()
                del self._waiting[witness]
                self._changed.notify_all()
            if not is_real:
                log.info("a review is not proven real", extra={"object": witness.path})

    def _is_known(self, witness: _Witness) -> bool:
        return witness.secret in (self._known.get(witness.path), self._watched.get(witness.path))

    def _learn_all_nodes(self, client: Client) -> None:
        try:
            for page in client.pages(NODES, limit=_NODES_ON_A_PAGE):
                for node in listed(page, "items"):
                    self._learn(f"{NODES}/{node['metadata']['name']}", node)
        except KubeError as error:
            log.info("cannot list the nodes, so each is read singly", extra={"cause": str(error)})

    def _holds(self, client: Client, witness: _Witness) -> bool:
        found = client.find(witness.path)
        return found is not None and self._learn(witness.path, found) == witness.secret

    def _learn(self, path: str, found: Json) -> int:
        uid, created = (found["metadata"][key] for key in ("uid", "creationTimestamp"))
        secret = _secret(uid, found.get("status"), created) if path.startswith(NODES) else _secret(uid)
        self._known[path] = secret
        if len(self._known) > _MOST_KNOWN:
            self._known.popitem(last=False)
        return secret


def _witness_of(request: Request) -> _Witness | None:
    try:
        if (
            request.kind.kind == "Node"
            and (node := request.old_object)
            and OBJECT_NAME.fullmatch(request.subject)
        ):
            status = msgspec.to_builtins(_STATUS.decode(node.status))
            return _Witness(
                f"{NODES}/{request.subject}",
                _secret(node.metadata.uid, status, node.metadata.creation_timestamp),
            )
        names = (request.namespace, request.subject)
        if request.kind.kind == "ConfigMap" and request.old_object and all(map(OBJECT_NAME.fullmatch, names)):
            path = f"/api/v1/namespaces/{request.namespace}/configmaps/{request.subject}"
            return _Witness(path, _secret(request.old_object.metadata.uid))
        if request.kind.kind == "Pod" and request.object and OBJECT_NAME.fullmatch(request.namespace):
            for owner in listed(msgspec.json.decode(request.object.metadata.owner_references)):
                if dig(owner, "kind") == "DaemonSet" and OBJECT_NAME.fullmatch(
                    name := str(dig(owner, "name"))
                ):
                    path = f"{_daemon_sets_of(request.namespace)}/{name}"
                    return _Witness(path, _secret(dig(owner, "uid")))
    except (msgspec.DecodeError, RecursionError):
        pass
    return None


def _daemon_sets_of(namespace: str) -> str:
    return f"/apis/apps/v1/namespaces/{namespace}/daemonsets"


def _secret(uid: object, status: object = None, created: str | None = None) -> int:
    """A few hosts have no machine id."""
    return hash((str(uid), str(dig(status, "nodeInfo", "machineID") or created)))


class _NodeInfo(msgspec.Struct):
    machine_id: str | None = msgspec.field(default=None, name="machineID")


class _NodeStatus(msgspec.Struct, rename="camel"):
    """Most of a Node's size is in the rest of it."""

    node_info: _NodeInfo | None = None


_STATUS = msgspec.json.Decoder(_NodeStatus | None)
