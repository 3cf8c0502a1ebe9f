"""A person's change under running GPU pods, with the real server reading the real API server."""

import json

import pytest

from dev.operand_pods import gpu_pod
from dev.operator_objects import CONTAINER_NODE
from dev.processes import wait_until
from dev.reviews import node_review
from dev.webhook import Webhook
from tests.support.api_relay import ApiRelay
from tests.support.real_objects import READ_NODES, real_node

D = "nvidia.com/gpu.deploy."
MIG = {"nvidia.com/mig.config": "all-disabled"}
LIST_PODS = {"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}


@pytest.fixture(scope="module")
def busy(plane):
    plane.ensure_account("busy")
    pods = "/api/v1/namespaces/busy/pods"
    for name, resources in (("train", None), ("done", None), ("web", {"limits": {"cpu": "1"}})):
        plane.admin.create(pods, gpu_pod(resources, nodeName="busy-node") | {"metadata": {"name": name}})
    plane.admin.patch(f"{pods}/done/status", {"status": {"phase": "Succeeded"}})
    cached = {"fieldSelector": "status.phase=Succeeded", "resourceVersion": "0"}
    wait_until(lambda: plane.admin.get(pods, cached)["items"], "the API server's cache")
    plane.service_account("busy", "reader", [LIST_PODS, READ_NODES])
    return plane.token("busy", "reader")


def serve(plane, token, url=None, **config):
    kubeconfig = plane.write_kubeconfig({"token": token}, url)
    webhook = Webhook(plane.folder, plane.pki, {"rereadSeconds": 20, **config}, kubeconfig=kubeconfig)
    webhook.plane = plane
    return webhook


def said(webhook, patch, user="alice", node="busy-node"):
    review = node_review(user, CONTAINER_NODE, patch, real_node(webhook.plane, node))
    answer = json.loads(webhook.post("/validate/nodes", review).data)["response"]
    texts = [answer.get("status", {}).get("message", ""), *answer.get("warnings", ())]
    return answer["allowed"], " ".join(text for text in texts if "[node-busy]" in text)


def test_it_names_the_gpu_pods_from_the_api_servers_cache(plane, busy):
    with ApiRelay(plane) as relay, serve(plane, busy, relay.url) as webhook:
        for patch in (
            MIG,
            {"nvidia.com/vgpu.config": "A10-4Q"},
            {"nvidia.com/cc.mode": "on"},
            {"nvidia.com/gpu.workload.config": "vm-passthrough"},
            {D + "driver": "false"},
            {D + "operands": "false"},
        ):
            allowed, warning = said(webhook, patch)
            assert allowed and "the GPU pods that run on the node (busy/train)" in warning, patch
        lists = [line for line in relay.requests if "/pods?" in line]
        assert len(lists) == 6 and all("resourceVersion=0" in line for line in lists)
        assert said(webhook, MIG, node="idle-node") == (True, "")
        assert said(webhook, {D + "dcgm": "false", "nvidia.com/gpu.workload.config": "container"}) == (
            True,
            "",
        )


def test_deny_refuses_and_a_late_answer_only_warns(plane, busy):
    deny = {"node-busy": "deny"}
    with serve(plane, busy, rules=deny) as webhook:
        allowed, message = said(webhook, MIG)
        assert not allowed and "busy/train" in message
    with ApiRelay(plane) as relay, serve(plane, busy, relay.url, rules=deny, rereadSeconds=0.3) as webhook:
        relay.holding = True
        allowed, warning = said(webhook, {D + "driver": "false"})
        assert allowed and "could not tell" in warning and "within 0.3 s" in warning


def test_without_the_right_it_only_warns(plane, busy):
    with serve(plane, plane.token("busy", "default"), rules={"node-busy": "deny"}) as webhook:
        allowed, warning = said(webhook, MIG)
    assert allowed and warning.endswith("gpuwarden may not list pods")
