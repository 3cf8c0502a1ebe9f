"""Follows ClusterPolicy and the operator's ConfigMaps, so that a review needs no request of its own."""

import logging
from collections.abc import Callable
from functools import cache, partial
from time import sleep
from typing import TypeVar
from urllib.parse import quote

from gpuconfig.catalog import Catalog
from gpuconfig.cluster_policy import CLUSTER_POLICIES, ClusterPolicy
from gpuconfig.configmaps import Offer, offer_of
from kubeio.client import Client
from kubeio.errors import ApiError, KubeError
from kubeio.objects import Json
from kubeio.tasks import supervise
from kubeio.watch import Changed, Deleted, Interrupted, Listed, list_and_watch
from webhook.watches.following import TimedReads, client_or_none

log = logging.getLogger(__name__)

T = TypeVar("T")

_NO_ACCESS = "gpuwarden has no access to the API server"
_LONGEST_REST = 60.0


class _Followed:
    """The objects of one collection by name, each cut down by `keep` as it arrives."""

    def __init__(self, path: str, what: str, keep: Callable[[Json], Json]) -> None:
        self.path = path
        self.objects: dict[str, Json] = {}
        self.has_answered = False
        self.doubt = _NO_ACCESS
        self._what = what
        self._keep = keep

    def follow(self, client: Client) -> None:
        rest = 0.0
        for event in list_and_watch(client, self.path, keep=self._keep):
            match event:
                case Listed(items):
                    self.objects, self.doubt = {item["name"]: item for item in items}, ""
                case Changed(item):
                    self.objects[item["name"]] = item
                case Deleted(item):
                    self.objects.pop(item["name"], None)
                case Interrupted(ApiError(status=404)):  # The operator's CRD is not installed.
                    self.objects, self.doubt = {}, ""
                case Interrupted(ApiError(status=401 | 403)):
                    self.doubt = f"gpuwarden may not read {self._what}"
                # Any other gap leaves what is known in use: a refusal follows a fresh read anyway.
            self.has_answered = True
            match event:
                # A missing CRD or right may stay missing for good, unlike an API server.
                case Interrupted(ApiError(status=403 | 404)):
                    sleep(rest)
                    rest = min(2 * rest + 0.25, _LONGEST_REST)
                case Listed():
                    rest = 0.0


class CatalogCache:
    """Knows nothing until `start`, which is how `check` uses it."""

    def __init__(self, namespace: str, reread_seconds: float) -> None:
        self._reread_seconds = reread_seconds
        self._client: Client | None = None
        self._readers = TimedReads("reread")
        self._policies = _Followed(
            CLUSTER_POLICIES, "ClusterPolicy", lambda each: {**each, "name": each["metadata"]["name"]}
        )
        self._maps = _Followed(
            f"/api/v1/namespaces/{namespace}/configmaps",
            f"the ConfigMaps of {namespace}",
            lambda each: {"name": each["metadata"]["name"], "offer": offer_of(each)},
        )

    def start(self) -> None:
        """Never fails, and never waits for the API server."""
        if client := client_or_none("config names will only get warnings"):
            self._client = client.with_timeout(self._reread_seconds)
            supervise("cluster-policies", partial(self._policies.follow, client))
            supervise("config-maps", partial(self._maps.follow, client))

    @property
    def is_cold(self) -> bool:
        """The first lists are still on their way."""
        return self._client is not None and not (self._policies.has_answered and self._maps.has_answered)

    def cached(self) -> Catalog:
        policy = ClusterPolicy.active(list(self._policies.objects.values()))
        return Catalog(policy, self._cached_offer, self._maps.doubt or self._policies.doubt)

    def _cached_offer(self, name: str) -> Offer | None:
        entry = self._maps.objects.get(name)
        return entry["offer"] if entry else None

    def with_fresh(self, use: Callable[[Catalog], T]) -> T | None:
        """What `use` makes of a catalog that is read now, or None if that fails or is late."""
        if (client := self._client) is None:
            return None

        @cache
        def offer(name: str) -> Offer | None:
            found = client.find(f"{self._maps.path}/{quote(name, safe='')}")
            return offer_of(found) if found else None

        def read() -> T:
            policies = (client.find(CLUSTER_POLICIES) or {}).get("items") or ()
            return use(Catalog(ClusterPolicy.active(policies), offer))

        try:
            return self._readers.within(self._reread_seconds, read)
        except (KubeError, TimeoutError) as error:
            log.warning("could not read the config names again", extra={"cause": str(error) or "too slow"})
            return None
