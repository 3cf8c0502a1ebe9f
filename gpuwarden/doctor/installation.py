"""The hooks that are registered with the API server."""

from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import quote, urlsplit

from certs.bundles import COLLECTIONS
from gpulabels.keys import Labels
from gpuwarden.sources.find_installation import OURS
from kubeio.client import Client
from kubeio.objects import Json, dig

_VERSION = "app.kubernetes.io/version"
_REQUIREMENTS = {
    "In": "{key} in ({values})",
    "NotIn": "{key} notin ({values})",
    "Exists": "{key}",
    "DoesNotExist": "!{key}",
}


class AmbiguousError(Exception):
    pass


@dataclass(frozen=True)
class RegisteredHook:
    spec: Json
    configuration: str
    """The name of the webhook configuration, which the release's other objects share."""
    chart_version: str

    @property
    def namespace(self) -> str | None:
        """Of its Service."""
        return dig(self.spec, "clientConfig", "service", "namespace") or None

    @property
    def name(self) -> str:
        return str(self.spec["name"])

    @property
    def route(self) -> str:
        target = self.spec["clientConfig"]
        return str(urlsplit(target["url"]).path if "url" in target else target["service"].get("path", ""))

    def selector(self, field: str) -> str:
        """`objectSelector` or `namespaceSelector`, as a list request takes it."""
        return as_query(self.spec.get(field, {}))


def as_query(selector: Json) -> str:
    terms = [as_selector(labels)] if (labels := selector.get("matchLabels")) else []
    terms += [
        _REQUIREMENTS[term["operator"]].format(key=term["key"], values=",".join(term.get("values", ())))
        for term in selector.get("matchExpressions", ())
    ]
    return ",".join(terms)


def as_selector(labels: Labels) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


def registered_hooks(client: Client, configuration: str | None) -> list[RegisteredHook]:
    """Without a name, finds the chart's configurations by their label."""
    found = list(_configurations(client, configuration))
    if len(names := {each["metadata"]["name"] for each in found}) > 1:
        raise AmbiguousError(
            f"several releases are installed ({', '.join(sorted(names))}); "
            "choose one with --webhook-configuration"
        )
    return [
        RegisteredHook(spec, each["metadata"]["name"], dig(each, "metadata", "labels", _VERSION) or "")
        for each in found
        for spec in each.get("webhooks", ())
    ]


def _configurations(client: Client, name: str | None) -> Iterator[Json]:
    for collection in COLLECTIONS:
        if name is None:
            yield from client.items(collection, {"labelSelector": OURS})
        elif found := client.find(f"{collection}/{quote(name, safe='')}"):
            yield found
