"""The chart's objects, and a release of it on a control plane that has no kubelet."""

import json
import uuid
from contextlib import contextmanager

from dev.chart import CHART, POLICIES, WEBHOOKS, render, settle

EVERYTHING = {"monitoring": {"podMonitors": True, "alerts": True}}


def one(objects, kind, name="gpuwarden"):
    (found,) = (each for each in objects if (each["kind"], each["metadata"]["name"]) == (kind, name))
    return found


def pod_spec(objects, component):
    workload = one(
        objects, *{"webhook": ["Deployment"], "agent": ["DaemonSet", "gpuwarden-agent"]}[component]
    )
    return workload["spec"]["template"]["spec"]


def hooks(objects):
    return {hook["name"].partition(".")[0]: hook for each in objects for hook in each.get("webhooks", ())}


def webhooks_rights(plane, values=None):
    """A kubeconfig for an account that may do across the cluster what the chart lets the webhook do."""
    rules = one(render(values), "ClusterRole")["rules"]
    return plane.service_account("gpuwarden", f"webhook-{uuid.uuid4().hex[:8]}", rules)


def helm_install(plane, values=None, *flags):
    """Installs or upgrades the release `gpuwarden`, and returns what helm printed."""
    arguments = ("gpuwarden", str(CHART), "-n", "gpuwarden", "--create-namespace", "--values=-", *flags)
    output = plane.run("helm", "upgrade", "--install", *arguments, stdin=json.dumps(values or {}))
    settle(plane, WEBHOOKS + POLICIES)
    return output


def helm_uninstall(plane):
    plane.run("helm", "uninstall", "gpuwarden", "-n", "gpuwarden", "--ignore-not-found")
    settle(plane, WEBHOOKS + POLICIES)


@contextmanager
def installed(plane, values=None, *flags):
    try:
        yield helm_install(plane, values, *flags)
    finally:
        helm_uninstall(plane)


def agent_kubeconfig(plane, node):
    """With the token that the kubelet of this node would give its agent."""
    spec = {
        "nodeName": node,
        "serviceAccountName": "gpuwarden-agent",
        "containers": [{"name": "agent", "image": "gpuwarden"}],
    }
    name = f"agent-{uuid.uuid4().hex[:8]}"
    plane.admin.create("/api/v1/namespaces/gpuwarden/pods", {"metadata": {"name": name}, "spec": spec})
    binding = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": name}}
    return plane.write_kubeconfig({"token": plane.token("gpuwarden", "gpuwarden-agent", binding)})
