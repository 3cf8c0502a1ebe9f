"""Sends updates and Events. A failure is logged once, and the caller tries again with a fresh update."""

import logging
from urllib.parse import quote

from gpulabels.agent import COMPONENT
from kubeio.client import Client, PatchType
from kubeio.errors import ApiError, KubeError
from kubeio.events import EventQueue, node_event
from kubeio.objects import Json
from kubeio.updates import patch_locked
from nodeagent.monitor.conditions import Update, WantedCondition

log = logging.getLogger(__name__)

_MOST_WAITING_EVENTS = 16


class NodeWriter:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._events = EventQueue(client, _MOST_WAITING_EVENTS)
        self._last_failure = ""

    def write(self, node: Json, update: Update) -> str:
        """Returns "written", "conflict" or "failed".

        Labels and annotations go through the status subresource too. They then change together with the
        condition, and the agent needs no right to the node's spec, so it cannot taint or cordon.
        """
        path = f"/api/v1/nodes/{quote(node['metadata']['name'])}/status"
        version, params = node["metadata"]["resourceVersion"], {"fieldManager": COMPONENT}
        try:
            if not patch_locked(self._client, path, version, update.patch, PatchType.STRATEGIC, params):
                return "conflict"
        except KubeError as error:
            if self._last_failure != str(error):
                self._last_failure = str(error)
                log.warning("cannot update the node", extra={"cause": str(error)})
            # In an upgrade or a rollback, the chart's policy may be older than the agent.
            is_refused = isinstance(error, ApiError) and error.status == 403
            return self.write(node, update.fallback) if is_refused and update.fallback else "failed"
        self._last_failure = ""
        for condition in update.transitions:
            details = {"status": condition.status, "reason": condition.reason, "detail": condition.message}
            log.info(f"{condition.type} changed", extra=details)
            self._events.add(_event(node, condition))
        return "written"

    def send_events(self) -> None:
        self._events.send()


def _event(node: Json, condition: WantedCondition) -> Json:
    name, uid = node["metadata"]["name"], node["metadata"]["uid"]
    message = f"{condition.type} is {condition.status}: {condition.message}"
    source = {"component": COMPONENT, "host": name}
    return node_event(source, name, uid, condition.reason, message, warning=condition.is_bad_news)
