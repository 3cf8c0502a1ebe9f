"""A fleet that has moved to DRA, as `audit` and the controller, under its own account, read it."""

import json

import pytest

from dev.controller import LocalController
from dev.operand_pods import gpu_pod, resource_claim
from tests.support.children import children_run_first, constant
from tests.support.controller import PLUGIN, Site
from tests.support.fleet import found, gpuwarden
from tests.support.prometheus import EAGER_AUDITS

DRA = "/apis/resource.k8s.io/v1"


@pytest.fixture(scope="module")
def site(own_plane):
    if own_plane.admin.find(DRA) is None:
        pytest.skip("DRA needs Kubernetes 1.34")
    site = Site(own_plane)
    for name in (f"dra-{number:02}" for number in range(30)):
        labels = {PLUGIN: "false", "nvidia.com/gpu.deploy.dra-driver": "true"}
        site.add(name, "True", labels, offers={"nvidia.com/gpu": 0})
        pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
        devices = [{"name": f"gpu-{minor}"} for minor in range(8)]
        spec = {"driver": "gpu.nvidia.com", "nodeName": name, "pool": pool, "devices": devices}
        site.admin.create(f"{DRA}/resourceslices", {"metadata": {"name": name}, "spec": spec})
    own_plane.ensure_account("team")
    site.admin.create("/api/v1/namespaces/team/pods", gpu_pod(nodeName="dra-29"))

    site.add("on-the-plugin")
    claim = resource_claim("ResourceClaim", "deep", {"exactly": {"deviceClassName": "gpu.nvidia.com"}})
    claim["spec"]["devices"]["config"] = [{"opaque": {"driver": "gpu.nvidia.com", "parameters": {"a": "X"}}}]
    text = json.dumps(claim).replace('"X"', "[" * 1200 + '"]"' + "]" * 1200)
    own_plane.run("kubectl", "create", f"--raw={DRA}/namespaces/team/resourceclaims", "-f-", stdin=text)
    return site


def test_audit_finds_the_node_and_a_tenants_deep_claim_costs_nothing(site):
    result = gpuwarden("audit", "-o", "json", kubeconfig=site.plane.kubeconfig)
    assert found(result)["gpus-offered-twice"] == ("fault", ["dra-29"])
    assert "ResourceClaims" not in result.stdout


def test_the_standing_audit_comes_round_to_every_node(site):
    restless = constant("gpuwarden.controller.standing_audit._LONGEST_REST", 0.5)
    with children_run_first(EAGER_AUDITS, restless), LocalController(site.plane, {}) as controller:
        controller.process.wait_until(
            lambda: controller.metric("gpuwarden_fleet_findings", rule="gpus-offered-twice") == 1, "the fault"
        )
