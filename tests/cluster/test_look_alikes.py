"""A tenant has copies of the chart's objects in its own namespace. Ours is not the usual one."""

import json
import shlex

import pytest

from dev.chart import CHART, POLICIES, WEBHOOKS, WITH_IMAGE, render, settle
from dev.controller import enforcing
from gpuconfig.settings.config import Config
from gpuwarden.sources.cluster import ClusterSource
from gpuwarden.sources.reader import FleetReader
from tests.support.controller import CLOSED, HELD, Site
from tests.support.doctor import examine
from tests.support.fleet import found, gpuwarden
from webhook.recording.store import CountStore

OURS = "/apis/apps/v1/namespaces/infra/deployments/gpuwarden-controller"
SWITCH = (
    "kubectl delete mutatingwebhookconfigurations,validatingwebhookconfigurations "
    "--selector app.kubernetes.io/name=gpuwarden"
)


def imitate(plane, namespace):
    objects = render(enforcing() | {"image": {"tag": "theirs"}}, namespace=namespace)
    copies = [each for each in objects if each["kind"] in ("Deployment", "DaemonSet", "ConfigMap")]
    for each in [each for each in copies if each["kind"] != "ConfigMap"]:
        template = each["spec"]["template"]
        plane.ensure_account(namespace, template["spec"]["serviceAccountName"])
        metadata = template["metadata"] | {"name": each["metadata"]["name"]}
        plane.admin.create(f"/api/v1/namespaces/{namespace}/pods", template | {"metadata": metadata})
    manifest = {"apiVersion": "v1", "kind": "List", "items": copies}
    plane.run("kubectl", "create", "--validate=false", "-f-", stdin=json.dumps(manifest))
    CountStore(plane.admin, namespace).save()


@pytest.fixture(scope="module")
def tenants(own_plane):
    imitate(own_plane, "tenant")
    return own_plane


@pytest.fixture
def site(tenants):
    """The release is there, with its webhooks switched off as in an emergency."""
    plane = tenants
    (site := Site(plane)).clear()
    release = ("gpuwarden", "--namespace=infra")
    values = {"controller": {"quarantine": {"mode": "enforce"}}}
    flags = (str(CHART), "--create-namespace", WITH_IMAGE, "--values=-")
    plane.run("helm", "install", *release, *flags, stdin=json.dumps(values))
    plane.run(*shlex.split(SWITCH))
    settle(plane, WEBHOOKS + POLICIES)
    yield site
    plane.run("helm", "uninstall", *release, "--ignore-not-found")


def run(site, *arguments, kubeconfig=None):
    return gpuwarden(*arguments, kubeconfig=kubeconfig or site.plane.kubeconfig)


def test_cleanup_waits_for_our_controller_and_for_nothing_of_the_tenants(site):
    site.add("closed", "False", taints=[CLOSED])
    refused = run(site, "cleanup", "--wait=0")
    assert refused.exit_code == 1 and "the Deployment infra/gpuwarden-controller" in refused.stderr

    site.admin.delete(OURS)
    assert (run(site, "cleanup", "--wait=0").exit_code, site.taints("closed")) == (0, [])


def test_after_an_uninstall_it_looks_in_the_usual_namespace_unless_it_is_told_another(site):
    site.plane.run("helm", "uninstall", "gpuwarden", "--namespace=infra")
    guessed = run(site, "cleanup", "--wait=0")
    assert guessed.exit_code == 0 and "looking for our pods in gpuwarden. If they ran" in guessed.stderr

    told = run(site, "cleanup", "--wait=0", "--namespace=tenant")
    assert told.exit_code == 1 and "the pod tenant/gpuwarden-agent" in told.stderr


def test_doctor_tells_only_of_ours(site):
    site.admin.patch(
        f"{OURS}/status", {"status": {"replicas": 1, "readyReplicas": 1, "availableReplicas": 1}}
    )
    checks = examine(site.plane.kubeconfig)[1]
    assert checks["controller"].startswith("ok: infra/gpuwarden-controller runs")
    assert "tenant" not in str(checks) and "theirs" not in str(checks)


def test_report_reads_our_counts(site):
    CountStore(site.admin, "infra").save()
    assert json.loads(run(site, "report", "-o", "json").stdout)["namespace"] == "infra"


def test_audit_takes_neither_the_tenants_controller_nor_its_config_for_ours(site):
    theirs = OURS.replace("infra", "tenant")
    site.admin.patch(
        f"{theirs}/status", {"status": {"replicas": 1, "readyReplicas": 1, "availableReplicas": 1}}
    )
    site.add("new", taints=[HELD])
    assert "startup-taint-stays" in found(run(site, "audit", "-o", "json"))
    fleet = FleetReader(ClusterSource(site.admin), Config()).fleet()
    assert fleet.injections.config.injection.image == "gpuwarden:0.2.0"


def test_who_may_not_search_is_told_so_and_not_that_there_is_no_controller(site):
    site.add("new", taints=[HELD])
    rules = [
        {"apiGroups": ["", "apps"], "resources": ["nodes", "pods", "deployments"], "verbs": ["get", "list"]}
    ]
    viewer = site.plane.service_account("default", "viewer", rules)

    result = run(site, "audit", "-o", "json", kubeconfig=viewer)
    assert "startup-taint-stays" not in found(result)
    assert "you may not search for gpuwarden; pass its --namespace" in result.stdout
    told = run(site, "audit", "-o", "json", "--namespace=infra", kubeconfig=viewer)
    assert "startup-taint-stays" in found(told)
