"""Finds gpuwarden's own namespace, and our objects in it.

A tenant can give any object our labels and names, so only objects outside all namespaces are believed.
"""

from collections.abc import Iterator
from functools import cached_property

from gpuwarden.objects.kinds import Resource, Source
from kubeio.errors import ApiError
from kubeio.objects import Json, dig, listed

USUAL_NAMESPACE = "gpuwarden"
OURS = "app.kubernetes.io/name=gpuwarden"

# An interrupted `helm test` leaves its binding behind.
_OF_A_RELEASE = f"{OURS},app.kubernetes.io/component!=test"
_ADMISSION = "admissionregistration.k8s.io"
# The bindings come first, because they outlast the emergency switch.
WITNESSES = (
    Resource("ClusterRoleBinding", "clusterrolebindings", "rbac.authorization.k8s.io"),
    Resource("MutatingWebhookConfiguration", "mutatingwebhookconfigurations", _ADMISSION),
    Resource("ValidatingWebhookConfiguration", "validatingwebhookconfigurations", _ADMISSION),
)


class Installation:
    def __init__(self, source: Source, given_namespace: str | None = None) -> None:
        self.source, self._given = source, given_namespace

    @property
    def namespaces(self) -> list[str]:
        """One for each release."""
        return self._search[0] or [USUAL_NAMESPACE]

    @property
    def is_guessed(self) -> bool:
        return self.source.is_live and not self._search[0]

    @property
    def is_hidden(self) -> bool:
        """The search was refused, so there may be a release in another namespace."""
        return self.is_guessed and self._search[1]

    def items(self, resource: Resource, labels: str = "", fields: str = "") -> Iterator[Json]:
        """Files are taken as they are, unless a namespace is given."""
        for namespace in self.namespaces if self.source.is_live else [self._given]:
            yield from self.source.items(resource, namespace, labels=labels, fields=fields)

    @cached_property
    def _search(self) -> tuple[list[str], bool]:
        """The namespaces that were found, and whether a list was refused."""
        if self._given:
            return [self._given], False
        was_refused = False
        for resource in WITNESSES:
            try:
                witnesses = list(self.source.items(resource, labels=_OF_A_RELEASE))
            except ApiError as error:
                if error.status != 403:
                    raise
                was_refused = True
                continue
            if found := {name for each in witnesses for name in _namespaces_named_by(each) if name}:
                return sorted(found), False
        return [], was_refused


def _namespaces_named_by(witness: Json) -> Iterator[str | None]:
    yield from (dig(each, "namespace") for each in listed(witness, "subjects"))
    yield from (dig(each, "clientConfig", "service", "namespace") for each in listed(witness, "webhooks"))
