"""Label changes on a node whose GPUs are in use, through the real API server and with the chart's rights."""

import uuid

import pytest

from dev.chart import PATIENT
from dev.control_plane import NODES
from dev.deployment import Deployment
from dev.operand_pods import gpu_pod
from dev.operator_objects import CONTAINER_NODE, config_map, installed_operator, mig_config_map
from dev.processes import wait_until
from dev.writes import account_client, warnings_of, write_labels
from kubeio.client import PatchType

D, MIG = "nvidia.com/gpu.deploy.", "nvidia.com/mig.config"
MODE, CONFIG = "nvidia.com/gpu-operator.resource-allocation.mode", "nvidia.com/device-plugin.config"
WORKLOAD = "nvidia.com/gpu.workload.config"
SPEC = {
    "migManager": {"config": {"name": "layouts", "default": "all-disabled"}},
    "devicePlugin": {"config": {"name": "plugin", "default": "whole"}},
    "sandboxWorkloads": {"enabled": True},
}
ON_DRA = {D + "device-plugin": "false", D + "dra-driver": "true"}
PLUGINS_POD = gpu_pod()
DRAS_POD = gpu_pod({}, resourceClaims=[{"name": "gpu", "resourceClaimName": "gpu"}])


@pytest.fixture(scope="module")
def said(own_plane):
    """The ids of the rules that warn of a write."""
    plane, pods = own_plane, "/api/v1/namespaces/jobs/pods"

    def said(patch, live=None, pod=None, client=None, manager="kubectl-label"):
        labels = CONTAINER_NODE | (live or {})
        node = plane.create_node({key: value for key, value in labels.items() if value})
        if pod:
            name = uuid.uuid4().hex
            plane.admin.create(pods, {"metadata": {"name": name}, "spec": pod["spec"] | {"nodeName": node}})
            wait_until(lambda: name in str(plane.admin.get(pods, {"resourceVersion": "0"})), "the cache")
        response = (client or plane.admin).request(
            "PATCH",
            f"{NODES}/{node}",
            params={"fieldManager": manager},
            body={"metadata": {"labels": patch}},
            headers={"Content-Type": PatchType.MERGE},
        )
        return [each.partition("[")[2].partition("]")[0] for each in warnings_of(response)]

    with installed_operator(plane, SPEC):
        plane.ensure_account("jobs")
        for each in (mig_config_map("layouts"), config_map("plugin", {"whole": "", "shared": ""})):
            plane.admin.create("/api/v1/namespaces/gpu-operator/configmaps", each)
        with Deployment(plane, 1, PATIENT, rereadSeconds=20):
            node = plane.create_node(CONTAINER_NODE)
            wait_until(lambda: write_labels(plane.admin, node, {CONFIG: "x"}).status == 403, "the configs")
            yield said


@pytest.mark.parametrize(
    ("patch", "live", "pod", "expected"),
    [
        (ON_DRA, {}, PLUGINS_POD, ["node-busy"]),
        ({MODE: "dra"}, {MODE: "device-plugin"}, PLUGINS_POD, ["node-busy"]),
        ({D + "dra-driver": "true"}, {D + "device-plugin": "false"}, PLUGINS_POD, ["node-busy"]),
        ({"nvidia.com/dra-kubelet-plugin": "true"}, {}, PLUGINS_POD, ["node-busy"]),
        ({D + "device-plugin": "true", D + "dra-driver": "false"}, ON_DRA, DRAS_POD, ["node-busy"]),
        ({MODE: "device-plugin"}, ON_DRA | {MODE: "dra", D + "device-plugin": None}, DRAS_POD, ["node-busy"]),
        ({MODE: None}, ON_DRA | {MODE: "dra", D + "device-plugin": None}, DRAS_POD, ["node-busy"]),
        ({MIG: None}, {MIG: "all-1g.10gb", "nvidia.com/mig.capable": "false"}, PLUGINS_POD, []),
        (ON_DRA, {}, None, []),
        ({MODE: "dra"}, ON_DRA, DRAS_POD, []),
        ({D + "device-plugin": "true"}, {D + "device-plugin": "false"}, PLUGINS_POD, []),
        ({CONFIG: "shared"}, {}, PLUGINS_POD, ["node-busy"]),
        ({CONFIG: None}, {CONFIG: "shared"}, PLUGINS_POD, ["node-busy"]),
        ({CONFIG: "whole"}, {}, PLUGINS_POD, []),
        ({MIG: None}, {MIG: "all-1g.10gb"}, None, ["mig-config-removed"]),
        ({MIG: None}, {MIG: "all-disabled"}, None, []),
        ({WORKLOAD: "vm-passthrough"}, {}, None, []),
        (
            {WORKLOAD: "vm-passthrough", D + "dcgm": "true"},
            {D + "dcgm": "false"},
            None,
            ["workload-mismatch"],
        ),
    ],
)
def test_a_persons_change(said, patch, live, pod, expected):
    assert said(patch, live, pod) == expected


def test_a_service_account_is_warned_too(own_plane, said):
    argo = account_client(own_plane, "argocd-application-controller", "argocd")
    assert said({MIG: "all-1g.10gb"}, {}, PLUGINS_POD, argo) == ["node-busy"]


@pytest.mark.parametrize(
    ("manager", "expected"),
    [("gpuwarden-controller", []), ("gpuwarden-unpause", []), ("kubectl-label", ["pause-lifted"])],
)
def test_our_own_lift_draws_no_warning(said, manager, expected):
    assert said({D + "dcgm": "true"}, {D + "dcgm": "paused-for-mig-change"}, manager=manager) == expected
