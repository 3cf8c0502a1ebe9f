"""Follows the cluster IP of the agents' Service, for pods that cannot resolve its name."""

from urllib.parse import urlsplit

from kubeio.objects import dig
from kubeio.watch import Changed, Deleted, Event, Listed, list_and_watch
from webhook.inject.preflight import SERVICE_HOST
from webhook.watches.following import client_or_none, follow


class AgentService:
    def __init__(self, agent_url: str) -> None:
        self._host = SERVICE_HOST.fullmatch(urlsplit(agent_url).hostname or "")
        self._address = ""

    def address(self) -> str:
        return self._address

    def start(self) -> None:
        """Call it after the fork."""
        if self._host and (client := client_or_none("a hostNetwork pod's preflight will not find the agent")):
            path = f"/api/v1/namespaces/{self._host['namespace']}/services"
            events = list_and_watch(client, path, {"fieldSelector": f"metadata.name={self._host['name']}"})
            follow("agent-service", events, self._apply)

    def _apply(self, event: Event) -> None:
        match event:
            case Listed([item]) | Changed(item):
                self._address = str(dig(item, "spec", "clusterIP") or "").removeprefix("None")
            case Listed() | Deleted():
                self._address = ""
