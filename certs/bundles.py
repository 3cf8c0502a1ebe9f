"""Reads and writes `caBundle` in our webhook configurations, and nothing else there."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass

from cryptography import x509

from certs.issuing import certs_pem
from kubeio.client import Client, PatchType
from kubeio.objects import Json

COLLECTIONS = tuple(
    f"/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations"
    for kind in ("mutating", "validating")
)


@dataclass(frozen=True)
class Configuration:
    path: str
    resource_version: str
    # One for each hook, in base64 as the API has it.
    ca_bundles: Sequence[str]

    def published(self) -> list[list[x509.Certificate]]:
        return [_certificates(bundle) for bundle in self.ca_bundles]


def read_configurations(client: Client, name: str) -> list[Configuration]:
    """Those that exist: either is absent when its hooks are turned off."""
    return [
        Configuration(
            path,
            found["metadata"]["resourceVersion"],
            [hook["clientConfig"].get("caBundle", "") for hook in found.get("webhooks", ())],
        )
        for path in (f"{collection}/{name}" for collection in COLLECTIONS)
        if (found := client.find(path))
    ]


def publish(client: Client, configuration: Configuration, certs: Sequence[x509.Certificate]) -> bool:
    """Whether it had to write. Fails with a conflict if the configuration changed since it was read."""
    wanted = b64encode(certs_pem(certs)).decode()
    changes: list[Json] = [
        {"op": "add", "path": f"/webhooks/{index}/clientConfig/caBundle", "value": wanted}
        for index, bundle in enumerate(configuration.ca_bundles)
        if bundle != wanted
    ]
    if changes:
        lock = {"op": "replace", "path": "/metadata/resourceVersion", "value": configuration.resource_version}
        client.patch(configuration.path, [lock, *changes], PatchType.JSON)
    return bool(changes)


def _certificates(bundle: str) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(b64decode(bundle))
    except (ValueError, x509.InvalidVersion):
        return []
