"""Which writes the chart's Node webhooks see. The server is dead, so under `Fail` each one seen fails."""

import pytest

from dev.chart import admission_objects, registered, render
from dev.control_plane import NODES
from dev.processes import free_port
from dev.writes import account_client, write_labels
from kubeio.client import Client, PatchType

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"


def dead_webhook(plane, **node_webhooks):
    url = f"https://127.0.0.1:{free_port()}"
    return registered(plane, admission_objects(plane, url, {"nodeWebhooks": node_webhooks}))


def test_by_default_they_point_at_the_service_and_fail_open_within_a_second():
    hooks = [
        hook
        for each in render()
        for hook in each.get("webhooks", [])
        if "nodes" in hook["rules"][0]["resources"]
    ]
    service = {"name": "gpuwarden", "namespace": "gpuwarden", "port": 443}
    assert [(hook["clientConfig"], hook["failurePolicy"], hook["timeoutSeconds"]) for hook in hooks] == [
        ({"service": {**service, "path": "/mutate/nodes"}}, "Ignore", 1),
        ({"service": {**service, "path": "/validate/nodes"}}, "Ignore", 1),
    ]


def test_a_dead_server_blocks_nothing_by_default(plane):
    node = plane.create_node({PLUGIN: "true"})
    with dead_webhook(plane):
        assert write_labels(account_client(plane, "nvidia-driver"), node, {PLUGIN: ""}).status == 200
        assert write_labels(plane.admin, node, {PLUGIN: "false"}).status == 200


def test_a_node_selector_limits_them_to_one_pool(plane):
    inside = plane.create_node({"pool": "trial", PLUGIN: "false"})
    with dead_webhook(plane, failurePolicy="Fail", nodeSelector={"pool": "trial"}):
        for client in (plane.admin, account_client(plane, "nvidia-driver")):
            outside = plane.create_node({PLUGIN: "false"})
            assert write_labels(client, inside, {PLUGIN: "true"}).status == 500
            assert write_labels(client, outside, {PLUGIN: "true"}).status == 200
            assert write_labels(client, outside, {PLUGIN: None}).status == 200


class TestUnderFail:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def dead(cls, plane):
        with dead_webhook(plane, failurePolicy="Fail"):
            yield

    @pytest.fixture(scope="class", params=["guard", "policy"])
    @classmethod
    def writer(cls, request, plane):
        return request.param, account_client(
            plane, "gpu-operator"
        ) if request.param == "guard" else plane.admin

    def test_a_kubelet_registers_and_sends_heartbeats(self, plane):
        kubelet = Client(str(plane.user("system:node:joining", ["system:nodes"])))
        kubelet.create(NODES, {"metadata": {"name": "joining", "labels": {PLUGIN: "false"}}})
        beat = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
        node = kubelet.patch(f"{NODES}/joining/status", beat, PatchType.STRATEGIC)
        assert node["status"]["conditions"][0]["status"] == "True"

    @pytest.mark.parametrize("labels", [{}, {PLUGIN: "true"}])
    def test_a_cordon_and_other_labels_pass(self, plane, writer, labels):
        node = plane.create_node(labels)
        assert writer[1].patch(f"{NODES}/{node}", {"spec": {"unschedulable": True}})["spec"]["unschedulable"]
        for value in ("1", "2", None):
            assert write_labels(writer[1], node, {"notnvidia.com/x": value, **labels}).status == 200

    @pytest.mark.parametrize("subresource", ["", "status"])
    @pytest.mark.parametrize(("live", "sent"), [({}, ""), ({PLUGIN: "true"}, "false"), ({PLUGIN: ""}, None)])
    def test_the_policy_sees_each_change_of_an_nvidia_label(self, plane, live, sent, subresource):
        answer = write_labels(plane.admin, plane.create_node(live), {PLUGIN: sent}, subresource=subresource)
        assert 'failed calling webhook "policy.gpuwarden.dev"' in answer.message

    @pytest.mark.parametrize(
        ("account", "live", "sent", "is_seen"),
        [
            ("gpu-operator", None, "true", False),
            ("gpu-operator", "", "true", False),
            ("gpu-operator", "true", None, True),
            ("gpu-operator", "false", None, True),
            ("gpu-operator", "false", "true", True),
            ("nvidia-driver", "true", "paused-for-driver-upgrade", False),
            ("nvidia-driver", "paused-for-driver-upgrade", "true", False),
            ("nvidia-driver", None, "", False),
            ("nvidia-driver", None, "true", True),
            ("nvidia-driver", "paused-for-mig-change", "true", True),
            ("nvidia-mig-manager", None, "paused-for-mig-change", False),
            ("nvidia-mig-manager", "true", "paused-for-driver-upgrade", True),
            ("nvidia-cc-manager", "paused-for-cc-mode-change", "true", False),
            ("nvidia-vgpu-device-manager", "true", "paused-for-vgpu-change", True),
            ("nvidia-vgpu-device-manager", "paused-for-vgpu-change", "true", True),
        ],
    )
    def test_the_guard_sees_no_plain_write(self, plane, account, live, sent, is_seen):
        node = plane.create_node({} if live is None else {PLUGIN: live})
        answer = write_labels(account_client(plane, account), node, {PLUGIN: sent})
        assert answer.status == (500 if is_seen else 200)
        assert ('failed calling webhook "guard.gpuwarden.dev"' in answer.message) is is_seen
