"""The chart on a control plane that has no kubelet: the webhook's replicas are processes on loopback.

They have the chart's flags, config, account and rights, and keep their own CA.
"""

import json
from contextlib import ExitStack
from typing import Self

import yaml

from dev.balancer import Balancer
from dev.chart import POLICIES, REPAIR_POLICY, WEBHOOKS, installed_objects, settle
from dev.control_plane import ControlPlane
from dev.webhook import Webhook, unverified_pool
from kubeio.objects import Json

NAMESPACE = NAME = "gpuwarden"
_ACCESS = ("ServiceAccount", "Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding")


class Deployment:
    """A context manager. The chart's objects stay behind, so it needs a control plane of its own."""

    def __init__(
        self, plane: ControlPlane, replicas: int, values: Json | None = None, **config: object
    ) -> None:
        """`config` has keys of the config file for which the chart has no value."""
        self._config = config
        self._plane = plane
        self._count = replicas
        # `LocalController` applies the controller's section, which may have waits too short for the chart.
        self._objects = installed_objects({**(values or {}), "controller": {}})
        self.balancer = Balancer()

    def __enter__(self) -> Self:
        for namespace in {NAMESPACE, *(role["metadata"]["namespace"] for role in self._of_kind("Role"))}:
            self._plane.ensure_account(namespace)
        self._apply(self._of_kind(*_ACCESS))
        self.replicas = [self._replica() for _ in range(self._count)]
        port = self.balancer.port if self._count > 1 else self.replicas[0].port
        admission = self._of_kind(*WEBHOOKS, *POLICIES, *REPAIR_POLICY)
        for hook in (hook for each in admission for hook in each.get("webhooks", ())):
            hook["clientConfig"]["service"]["port"] = port
        # The API server dials the external name, and still checks the certificate for the Service's.
        service = {"metadata": {"name": NAME}, "spec": {"type": "ExternalName", "externalName": "localhost"}}
        self._apply([{"apiVersion": "v1", "kind": "Service", **service}, *admission])
        with ExitStack() as cleanup:
            cleanup.enter_context(self.balancer)
            for replica in self.replicas:
                cleanup.enter_context(replica)
                self.balancer.endpoints.append(replica.port)
            settle(self._plane, {each["kind"] for each in admission})
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _of_kind(self, *kinds: str) -> list[Json]:
        return [each for each in self._objects if each["kind"] in kinds]

    def _own(self, kind: str) -> Json:
        """The webhook's, where the controller has one too."""
        return next(each for each in self._of_kind(kind) if each["metadata"]["name"] == NAME)

    def _apply(self, objects: list[Json]) -> None:
        for each in objects:
            if each["kind"] in ("Service", "ServiceAccount", "Role", "RoleBinding"):
                each["metadata"].setdefault("namespace", NAMESPACE)
        manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self._plane.run("kubectl", "create", "--validate=false", "--filename=-", stdin=manifest)

    def _replica(self) -> Webhook:
        (container,) = self._own("Deployment")["spec"]["template"]["spec"]["containers"]
        flags = [flag for flag in container["args"] if not flag.startswith(("--host", "--port", "--config"))]
        config = yaml.safe_load(self._own("ConfigMap")["data"]["config.yaml"])
        config |= self._config
        plane = self._plane
        kubeconfig = plane.write_kubeconfig(
            {"token": plane.token(NAMESPACE, NAME, {"expirationSeconds": 86400})}
        )
        replica = Webhook(plane.folder, plane.pki, config, kubeconfig=kubeconfig, tls_flags=flags)
        replica.http = unverified_pool()
        return replica
