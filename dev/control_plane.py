"""A real etcd and kube-apiserver on loopback. No controller manager, scheduler or kubelet runs."""

import json
import os
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from dev.pki import Pki
from dev.processes import Process, free_port, wait_until
from dev.tools import KUBERNETES_VERSION, tool
from kubeio.client import Client
from kubeio.errors import ApiError, KubeError
from kubeio.objects import Json

NODES = "/api/v1/nodes"
RBAC = "/apis/rbac.authorization.k8s.io/v1"
WRITE_NODES: Json = {
    "apiGroups": [""],
    "resources": ["nodes", "nodes/status"],
    "verbs": ["get", "list", "watch", "update", "patch"],
}

# The API server's flags for MutatingAdmissionPolicy, which is behind a gate in 1.34 and 1.35.
HAS_MUTATING_POLICY = tuple(map(int, KUBERNETES_VERSION.split(".")[:2])) >= (1, 34)
MUTATING_POLICY_FLAGS = (
    "--feature-gates=MutatingAdmissionPolicy=true",
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
)


class ControlPlane:
    """A context manager. `admin` is a client, and `kubeconfig` a file, for the person `admin`."""

    def __init__(self, *apiserver_flags: str) -> None:
        self._flags = apiserver_flags

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self.folder = Path(tempfile.mkdtemp(prefix="gpuwarden-"))
            cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
            self.pki = Pki(self.folder)
            self._serving = self.pki.server()
            self._token_signer = self.pki.server()
            self.port = free_port()
            self.url = f"https://127.0.0.1:{self.port}"
            self.kubeconfig = self.user("admin")
            self.admin = Client(str(self.kubeconfig), timeout=60)
            cleanup.enter_context(self._start_etcd())
            self.start_apiserver()
            cleanup.callback(self.stop_apiserver)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _start_etcd(self) -> Process:
        self.etcd_url, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        flags = [
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={self.etcd_url}",
            f"--advertise-client-urls={self.etcd_url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--unsafe-no-fsync",
        ]
        return Process([tool("etcd"), *flags], self.folder / "etcd.log")

    def start_apiserver(self) -> None:
        flags = [
            f"--etcd-servers={self.etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            f"--tls-cert-file={self._serving.cert}",
            f"--tls-private-key-file={self._serving.key}",
            f"--client-ca-file={self.pki.ca}",
            f"--service-account-key-file={self._token_signer.cert}",
            f"--service-account-signing-key-file={self._token_signer.key}",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--allow-privileged",
            *self._flags,
        ]
        self.apiserver = Process([tool("kube-apiserver"), *flags], self.folder / "apiserver.log")
        try:
            self.apiserver.wait_until(self._is_ready, "kube-apiserver to be ready")
        except BaseException:
            self.stop_apiserver()
            raise

    def stop_apiserver(self) -> None:
        self.apiserver.kill()

    def _is_ready(self) -> bool:
        with suppress(KubeError):
            self.admin.request("GET", "/readyz", timeout=2)
            return self.admin.find("/api/v1/namespaces/default") is not None
        return False

    def write_kubeconfig(self, credentials: Mapping[str, str], server: str | None = None) -> Path:
        cluster = {"server": server or self.url, "certificate-authority": str(self.pki.ca)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": credentials}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local"}}],
            "current-context": "local",
        }
        path = self.folder / f"{uuid.uuid4().hex}.kubeconfig"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def user(self, name: str, groups: Sequence[str] = ("system:masters",)) -> Path:
        """A kubeconfig with a client certificate in this name."""
        pair = self.pki.user(name, groups)
        return self.write_kubeconfig({"client-certificate": str(pair.cert), "client-key": str(pair.key)})

    def service_account(self, namespace: str, name: str, rules: Sequence[Json] = (WRITE_NODES,)) -> Path:
        """A kubeconfig with a real token of this account, which is created and granted `rules`."""
        self.ensure_account(namespace, name)
        if rules:
            self._grant(namespace, name, rules)
        return self.write_kubeconfig({"token": self.token(namespace, name)})

    def ensure_account(self, namespace: str, name: str = "default") -> None:
        self.ensure("/api/v1/namespaces", {"metadata": {"name": namespace}})
        self.ensure(f"/api/v1/namespaces/{namespace}/serviceaccounts", {"metadata": {"name": name}})

    def token(self, namespace: str, name: str, spec: Json | None = None) -> str:
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
        return str(self.admin.create(path, {"spec": spec or {}})["status"]["token"])

    def _grant(self, namespace: str, name: str, rules: Sequence[Json]) -> None:
        role = f"dev-{uuid.uuid4().hex}"
        self.admin.create(f"{RBAC}/clusterroles", {"metadata": {"name": role}, "rules": list(rules)})
        binding = {
            "metadata": {"name": role},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": name}],
        }
        self.admin.create(f"{RBAC}/clusterrolebindings", binding)
        rule = rules[0]
        resource, _, subresource = rule["resources"][0].partition("/")
        access = {
            "group": rule["apiGroups"][0],
            "resource": resource,
            "subresource": subresource,
            "verb": rule["verbs"][0],
            "name": rule.get("resourceNames", [""])[0],
        }
        review = {"spec": {"user": f"system:serviceaccount:{namespace}:{name}", "resourceAttributes": access}}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        wait_until(lambda: self.admin.create(path, review)["status"]["allowed"], "the grant to take effect")

    def ensure(self, path: str, body: Json) -> None:
        """Creates an object unless it exists."""
        try:
            self.admin.create(path, body)
        except ApiError as error:
            if error.reason != "AlreadyExists":
                raise

    def create_node(self, labels: Mapping[str, str] | None = None, name: str | None = None) -> str:
        name = name or f"node-{uuid.uuid4().hex[:10]}"
        self.admin.create(NODES, {"metadata": {"name": name, "labels": dict(labels or {})}})
        return name

    def labels(self, node: str) -> dict[str, str]:
        return dict(self.admin.get(f"{NODES}/{node}")["metadata"].get("labels", {}))

    def set_labels(self, node: str, labels: Mapping[str, str | None]) -> None:
        self.admin.patch(f"{NODES}/{node}", {"metadata": {"labels": dict(labels)}})

    def run(self, name: str, *arguments: str, stdin: str | None = None) -> str:
        """The output of `kubectl` or `helm`, run as the admin."""
        env = {**os.environ, "KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": str(self.folder / "cache")}
        done = subprocess.run([tool(name), *arguments], input=stdin, env=env, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{name} {' '.join(arguments)}: {done.stderr}")
        return done.stdout
