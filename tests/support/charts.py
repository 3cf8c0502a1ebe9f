"""The chart's objects, and a release of it on a control plane that has no kubelet."""

import json
import uuid
from contextlib import contextmanager

from dev.chart import CHART, POLICIES, WEBHOOKS, WITH_IMAGE, installed_objects, settle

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
    """A kubeconfig for the webhook's account, with the roles that the chart gives it."""
    objects = installed_objects(values)
    bindings = [each for each in objects if any(it["name"] == "gpuwarden" for it in each.get("subjects", ()))]
    names = {each["roleRef"]["name"] for each in bindings}
    items = [
        *bindings,
        *(each for each in objects if each["kind"].endswith("Role") and each["metadata"]["name"] in names),
    ]
    account = f"webhook-{uuid.uuid4().hex[:8]}"
    for each in items:
        plane.ensure_account(each["metadata"].get("namespace", "gpuwarden"))
        for named in (each["metadata"], each.get("roleRef", {}), *each.get("subjects", ())):
            named["name"] = named.get("name", "").replace("gpuwarden", account)
    plane.run(
        "kubectl",
        "create",
        "--validate=false",
        "-f-",
        stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}),
    )
    # The API server loads grants in order, so this last one shows that it has them all.
    return plane.service_account(
        "gpuwarden", account, [{"apiGroups": [""], "resources": ["componentstatuses"], "verbs": ["get"]}]
    )


def helm_install(plane, values=None, *flags):
    """Installs or upgrades the release `gpuwarden`, and returns what helm printed."""
    plane.ensure_account((values or {}).get("operatorNamespace", "gpu-operator"))
    release = ("gpuwarden", str(CHART), "-n", "gpuwarden", "--create-namespace")
    arguments = (*release, WITH_IMAGE, "--values=-", *flags)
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
