"""Runs `gpuwarden doctor` against a cluster that has an operator's Deployment and a GPU node."""

import itertools
import json
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

from click.testing import CliRunner

from gpuwarden.cli import main

NAMESPACE = "nvidia"
VALUES = {"operatorNamespace": NAMESPACE}


def furnish(plane):
    plane.service_account(NAMESPACE, "gpu-operator")
    for namespace in (NAMESPACE, "jobs"):
        plane.ensure_account(namespace)
    labels = {"gpuwarden.dev/preflight": "enabled", "pod-security.kubernetes.io/enforce": "restricted"}
    plane.admin.patch("/api/v1/namespaces/jobs", {"metadata": {"labels": labels}})
    plane.create_node(name="cpu")
    plane.create_node({"nvidia.com/gpu.deploy.dcgm": "false", "pool": "a100"}, name="gpu")


@contextmanager
def operator(plane, namespace=NAMESPACE, account="gpu-operator"):
    labels = {"app": "gpu-operator"}
    pod = {"serviceAccountName": account, "containers": [{"name": "operator", "image": "operator"}]}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    path = f"/apis/apps/v1/namespaces/{namespace}/deployments"
    plane.admin.create(path, {"metadata": {"name": "gpu-operator", "labels": labels}, "spec": spec})
    try:
        yield
    finally:
        plane.admin.delete(f"{path}/gpu-operator")


@contextmanager
def dropping_the_first_connection(port):
    """Yields the URL of a TCP relay to this port."""
    connections = itertools.count()

    def relay(caller, *_):
        if next(connections):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
                peers = {caller: server, server: caller}
                while data := (source := select.select(peers, [], [])[0][0]).recv(65536):
                    peers[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay) as listener:
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield f"https://127.0.0.1:{listener.server_address[1]}"
        finally:
            listener.shutdown()


def run_doctor(kubeconfig, *arguments):
    env = {"KUBECONFIG": str(kubeconfig)}
    return CliRunner().invoke(main, ["doctor", *arguments], env=env, catch_exceptions=False)


def examine(kubeconfig, *arguments):
    """The exit code, and `status: message` by the first word of each check."""
    result = run_doctor(kubeconfig, "-o", "json", *arguments)
    report = json.loads(result.stdout)
    assert report["passed"] is (result.exit_code == 0)
    checks = {
        each["check"].split(".")[0]: f"{each['status']}: {each['message']}" for each in report["checks"]
    }
    return result.exit_code, checks
