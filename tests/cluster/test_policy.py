"""Each row of the policy's table, through the real API server and the chart's own webhook configurations."""

import json
from contextlib import ExitStack

import pytest

from dev.operator_objects import (
    CONTAINER_NODE,
    config_map,
    installed_operator,
    mig_config_map,
    vgpu_config_map,
)
from dev.webhook import guarded
from dev.writes import account_client, write_labels
from kubeio.client import Client

MAPS = "/api/v1/namespaces/gpu-operator/configmaps"
DEPLOY = "nvidia.com/gpu.deploy."
MIG = "nvidia.com/mig.config"
SPEC = {
    "mig": {"strategy": "single"},
    "migManager": {"config": {"name": "our-mig"}},
    "devicePlugin": {"config": {"name": "our-plugin"}},
    **{
        section: {"enabled": True}
        for section in ("sandboxWorkloads", "vgpuManager", "vgpuDeviceManager", "ccManager")
    },
}
# The rights that docs/reference/rights.md lists.
RIGHTS = [
    {"apiGroups": ["nvidia.com"], "resources": ["clusterpolicies"], "verbs": ["list", "watch"]},
    {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "list", "watch"]},
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]},
    {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]},
]
VGPU_HOST = {"nvidia.com/gpu.workload.config": "vm-vgpu"}
CONFIG = {
    "rereadSeconds": 20,
    "programs": {"users": ["robot-*"], "holdToRules": ["system:serviceaccount:ci:*"]},
}


@pytest.fixture(scope="module")
def webhook(own_plane):
    with ExitStack() as stack:
        stack.enter_context(installed_operator(own_plane, SPEC))
        for each in (
            mig_config_map("our-mig"),
            config_map("our-plugin", {"shared-4": "version: v1", "whole": "version: v1"}),
            vgpu_config_map("default-vgpu-devices-config", "A10-4Q", "A10-12Q"),
        ):
            own_plane.admin.create(MAPS, each)
        kubeconfig = own_plane.service_account("gpuwarden", "gpuwarden", RIGHTS)
        yield stack.enter_context(guarded(own_plane, CONFIG, kubeconfig=kubeconfig))


@pytest.fixture
def write(own_plane, webhook):
    def write(patch, live=None, client=None, **options):
        before = CONTAINER_NODE | (live or {})
        node = own_plane.create_node(before)
        answer = write_labels(client or own_plane.admin, node, patch, **options)
        landed = {key: value for key, value in (before | patch).items() if value is not None}
        assert own_plane.labels(node) == (landed if answer.status == 200 else before)
        return answer

    return write


@pytest.mark.parametrize(
    ("patch", "live", "words"),
    [
        ({DEPLOY + "dcgm": "False"}, {}, ["[deploy-near-miss]", 'set it to "false"']),
        ({DEPLOY + "dcgm": "no"}, {}, ['set it to "false"']),
        ({DEPLOY + "dcgm": "0"}, {}, ['set it to "false"']),
        ({DEPLOY + "operands": "disabled"}, {}, ['set it to "false"']),
        ({DEPLOY + "dcgm": "yes"}, {}, ['set it to "true"']),
        ({"nvidia.com/gpu.workload.config": "vgpu"}, {}, ["container, vm-passthrough, vm-vgpu"]),
        ({"nvidia.com/cc.mode": "true"}, {}, ["[unknown-value]", "on, off, devtools, ppcie"]),
        ({"nvidia.com/gpu-driver-upgrade-state": "done"}, {}, ["upgrade-required", "upgrade-done"]),
        ({"nvidia.com/gpu-operator.resource-allocation.mode": "DRA"}, {}, ["device-plugin, dra"]),
        ({MIG: "all-1g.10g"}, {}, ["[unknown-config]", "our-mig", "names are all-1g.10gb"]),
        ({"nvidia.com/device-plugin.config": "shared4"}, {}, ["our-plugin", "names are shared-4"]),
        ({"nvidia.com/vgpu.config": "a10-4q"}, {}, ["default-vgpu-devices-config", "names are A10-4Q"]),
        ({MIG: "all-1g.10gb"}, {"nvidia.com/mig.capable": "false"}, ['nvidia.com/mig.capable is "false"']),
        ({MIG: "all-balanced"}, {}, ["[mig-strategy]", "ClusterPolicy", '"mixed"']),
        (
            {DEPLOY + "dcgm": "off", "nvidia.com/cc.mode": "yes", MIG: "nope"},
            {},
            ["[deploy-near-miss]", "[unknown-value]", "[unknown-config]"],
        ),
    ],
)
def test_refused(write, patch, live, words):
    answer = write(patch, live)
    assert answer.status == 403
    for word in words:
        assert word in answer.message


@pytest.mark.parametrize(
    ("patch", "live", "words"),
    [
        (
            {DEPLOY + "operator-validator": "false"},
            {DEPLOY + "dcgm": "false"},
            "gpu-feature-discovery, dcgm-exporter would wait",
        ),
        ({DEPLOY + "dcgm": "maintenance"}, {}, "so dcgm will not run"),
        ({DEPLOY + "dra-driver": "true"}, {}, "device-plugin and dra-driver are both on"),
        ({DEPLOY + "vgpu-manager": "true"}, {}, "workload is container, which has no use for vgpu-manager"),
        ({DEPLOY + "dcgm": "true"}, {DEPLOY + "dcgm": "paused-for-mig-change"}, "the MIG manager's"),
        ({DEPLOY + "device_plugin": "false"}, {}, "you may mean nvidia.com/gpu.deploy.device-plugin"),
    ],
)
def test_allowed_with_a_warning(write, patch, live, words):
    answer = write(patch, live)
    assert answer.status == 200
    [warning] = answer.warnings
    assert words in warning


@pytest.mark.parametrize(
    ("patch", "live"),
    [
        ({DEPLOY + "dcgm": "false", DEPLOY + "driver": "pre-installed", DEPLOY + "client": ""}, {}),
        ({DEPLOY + "dcgm": "paused-for-mig-change_paused-for-driver-upgrade"}, {}),
        ({MIG: "all-1g.10gb", "nvidia.com/device-plugin.config": "whole"}, {}),
        ({"nvidia.com/vgpu.config": "A10-12Q", "nvidia.com/cc.mode": "ppcie"}, VGPU_HOST),
        ({DEPLOY + "dcgm": "false"}, {DEPLOY + "dcgm": "paused-for-mig-change"}),
        ({MIG: ""}, {MIG: "all-1g.10gb"}),
        ({MIG: None}, {MIG: "all-1g.10gb"}),
        ({MIG: "all-disabled"}, {"nvidia.com/mig.capable": "false"}),
        ({DEPLOY + "operator-validator": None}, {}),
        ({"nvidia.com/team": "vision"}, {}),
        ({DEPLOY + "dcgm": "false"}, {MIG: "typo", DEPLOY + "operator-validator": "false"}),
        ({MIG: "all-3g.40gb"}, {MIG: "typo", DEPLOY + "dcgm": "False"}),
    ],
)
def test_passes_in_silence(write, patch, live):
    answer = write(patch, live)
    assert (answer.status, answer.warnings) == (200, ())


def test_the_status_subresource_is_no_way_round(write):
    assert write({DEPLOY + "dcgm": "False"}, subresource="status").status == 403


@pytest.mark.parametrize(
    ("user", "status"),
    [
        ("system:serviceaccount:nfd:node-feature-discovery", 200),
        ("eks:node-manager", 200),
        ("aksService", 200),
        ("robot-7", 200),
        ("system:admin", 403),
        ("system:serviceaccount:ci:deployer", 403),
    ],
)
def test_programs_get_warnings_in_place_of_refusals(own_plane, write, user, status):
    answer = write({DEPLOY + "dcgm": "False"}, client=Client(str(own_plane.user(user)), timeout=60))
    assert answer.status == status
    assert "[deploy-near-miss]" in answer.message + "".join(answer.warnings)


def test_only_the_nodes_strategy_label_is_a_warning(own_plane, write):
    policy = "/apis/nvidia.com/v1/clusterpolicies/cluster-policy"
    own_plane.admin.patch(policy, {"spec": {"mig": {"strategy": "mixed"}}})
    try:
        answer = write({MIG: "all-balanced"}, {"nvidia.com/mig.strategy": "single"})
    finally:
        own_plane.admin.patch(policy, {"spec": {"mig": {"strategy": "single"}}})
    assert answer.status == 200
    assert 'nvidia.com/mig.strategy is "single"' in answer.warnings[0]


def test_each_write_calls_at_most_one_hook_once(own_plane, webhook, write):
    def counts():
        hooks = ("/mutate/nodes", "/validate/nodes")
        return [webhook.metric("gpuwarden_reviews_total", hook=hook) for hook in hooks]

    manager = account_client(own_plane, "nvidia-mig-manager")
    mutating, validating = counts()
    write({DEPLOY + "dcgm": "false"})
    assert counts() == [mutating, validating + 1]
    write({DEPLOY + "dcgm": "paused-for-mig-change"}, client=manager)
    assert counts() == [mutating, validating + 1]
    stacked = {DEPLOY + "dcgm": "paused-for-mig-change_paused-for-driver-upgrade"}
    write(stacked, {DEPLOY + "dcgm": "paused-for-driver-upgrade"}, client=manager)
    assert counts() == [mutating + 1, validating + 1]


def test_the_captured_operator_writes_pass_untouched(own_plane, write, captured):
    operator = account_client(own_plane, "gpu-operator")
    reviews = [path for path in (captured / "node-reviews").iterdir() if not path.name.startswith("STALE")]
    assert reviews
    for path in reviews:
        request = json.loads(path.read_text())["request"]
        live, sent = (request[side]["metadata"]["labels"] for side in ("oldObject", "object"))
        node = own_plane.create_node(live)
        answer = write_labels(operator, node, dict.fromkeys(live) | sent)
        assert (answer.status, answer.warnings, own_plane.labels(node)) == (200, (), sent), path.name
