"""What a pod gets that posts made-up reviews to the webhook's port. The server has the chart's rights."""

from base64 import b64decode

import pytest

from dev.chart import PATIENT
from dev.control_plane import NODES
from dev.deployment import Deployment
from dev.operand_pods import gpu_pod, pod_review, vgpu_device_manager_pod
from dev.operator_objects import CONTAINER_NODE, installed_operator, mig_config_map
from dev.processes import wait_until
from dev.reviews import account_user, node_review
from dev.webhook import Webhook
from dev.writes import write_labels
from tests.support.api_relay import ApiRelay
from tests.support.real_objects import of_real_daemon_set
from tests.support.recording import counts, events

MIG, DCGM = "nvidia.com/mig.config", "nvidia.com/gpu.deploy.dcgm"
SPEC = {
    "migManager": {"config": {"name": "secret-layouts"}},
    "validator": {"vgpuManager": {"env": [{"name": "LICENCE", "value": "secret-value"}]}},
}


@pytest.fixture(scope="module")
def replica(own_plane):
    with installed_operator(own_plane, SPEC):
        own_plane.admin.create("/api/v1/namespaces/gpu-operator/configmaps", mig_config_map("secret-layouts"))
        with Deployment(own_plane, 1, PATIENT, rereadSeconds=20) as deployment:
            yield deployment.replicas[0]


@pytest.fixture(scope="module")
def real(own_plane, replica):
    own_plane.ensure_account("tenant")
    pod = gpu_pod(nodeName="gpu-1") | {"metadata": {"name": "secret-pod"}}
    own_plane.admin.create("/api/v1/namespaces/tenant/pods", pod)
    node = {
        "metadata": {"name": "gpu-1", "labels": CONTAINER_NODE},
        "status": {"nodeInfo": {"machineID": "m1"}},
    }
    return own_plane.admin.create(NODES, node)


def forged(real):
    """A pod's token tells it the name and the UID of its node."""
    return {"metadata": {"name": "gpu-1", "uid": real["metadata"]["uid"]}}


def answer(replica, route, review):
    return replica.post(route, review).json()["response"]


@pytest.mark.parametrize(
    ("layout", "allowed", "rule", "name"),
    [("all-disabled", True, "node-busy", "secret-pod"), ("typo", False, "unknown-config", "secret-layouts")],
)
def test_a_forged_review_gets_the_verdict_and_no_name(replica, real, layout, allowed, rule, name):
    def said(node):
        review = node_review("mallory", CONTAINER_NODE, {MIG: layout}, node)
        review["request"]["dryRun"] = True
        return answer(replica, "/validate/nodes", review)

    wait_until(lambda: name in str(said(real)), "the name, in a real review")
    got = said(forged(real))
    assert got["allowed"] is allowed and f"[{rule}]" in str(got)
    assert "secret" not in str(got) and "all-1g" not in str(got)


def test_a_forged_operand_gets_the_patch_without_cluster_policys_variables(own_plane, replica):
    def patch(pod):
        review = pod_review(pod)
        review["request"]["dryRun"] = True
        return b64decode(answer(replica, "/mutate/pods", review)["patch"]).decode()

    pod = of_real_daemon_set(own_plane, vgpu_device_manager_pod())
    variable = ',{"name":"LICENCE","value":"secret-value"}'
    wait_until(lambda: variable in patch(pod), "the variable, in a real review")
    expected = patch(pod).replace(variable, "")
    pod["metadata"]["ownerReferences"][0]["uid"] = "guessed"
    assert patch(pod) == patch(vgpu_device_manager_pod()) == expected


def test_a_name_that_is_a_selector_confirms_no_guess(replica, real):
    node = {"metadata": {"name": "gpu-1,metadata.name=secret-pod"}}
    review = node_review("mallory", CONTAINER_NODE, {MIG: "all-disabled"}, node)
    assert "warnings" not in answer(replica, "/validate/nodes", review)


def test_the_uid_alone_proves_nothing_of_a_node_without_a_machine_id(own_plane, replica, real):
    node = own_plane.admin.create(NODES, {"metadata": {"name": "bare"}})
    guessed = {"metadata": {"name": "bare", "uid": node["metadata"]["uid"]}}
    review = node_review("mallory", CONTAINER_NODE, {MIG: "typo"}, guessed)
    assert "proven real" in answer(replica, "/validate/nodes", review)["status"]["message"]


def test_a_real_operand_is_proven_while_the_api_server_hangs(own_plane, replica, tmp_path):
    pod = of_real_daemon_set(own_plane, vgpu_device_manager_pod())
    with ApiRelay(own_plane) as relay:
        kubeconfig = own_plane.write_kubeconfig(
            {"token": own_plane.token("gpuwarden", "gpuwarden")}, relay.url
        )
        with Webhook(tmp_path, own_plane.pki, kubeconfig=kubeconfig) as webhook:
            watched = ("daemonsets", "clusterpolicies", "configmaps")
            wait_until(lambda: all(each in str(relay.watches()) for each in watched), "the watches")
            relay.holding = True
            assert b"secret-value" in b64decode(answer(webhook, "/mutate/pods", pod_review(pod))["patch"])


def test_a_real_event_counts_the_pods_and_names_none(own_plane, replica, real):
    (warning,) = write_labels(own_plane.admin, "gpu-1", {MIG: "all-disabled"}).warnings
    assert "(tenant/secret-pod)" in warning
    (event,) = wait_until(lambda: events(own_plane, "gpu-1"), "the Event")
    assert event["message"].endswith(
        "the GPU pods that run on the node (1 of them): drain the node first. "
        "`kubectl get pods -A --field-selector=spec.nodeName=gpu-1` lists its pods."
    )


def test_forged_reviews_leave_no_event_count_or_metric_but_preflights(own_plane, replica, real):
    own_plane.create_node({DCGM: "false"}, "gpu-2")
    for node in (forged(real), {"metadata": {"name": "made-up"}}, {"metadata": {"name": "../secrets"}}):
        stale = node_review(account_user("gpu-operator"), {DCGM: "false"}, {DCGM: "true"}, node)
        assert answer(replica, "/mutate/nodes", stale)["status"]["code"] == 409
        assert answer(replica, "/validate/nodes", node_review("mallory", {}, {DCGM: "false"}, node))[
            "allowed"
        ]
    assert answer(replica, "/mutate/pods", pod_review(vgpu_device_manager_pod()))["patch"]
    assert answer(replica, "/mutate/pods", pod_review(gpu_pod(), "tenant"))["patch"]
    odd = pod_review(gpu_pod({"limits": {"nvidia.com/gpu": "mallory"}}), "tenant")
    assert "unreadable-pod" in str(answer(replica, "/mutate/pods", odd))

    # Reviews are proven in their order, so this one comes after all of those.
    write_labels(own_plane.admin, "gpu-2", {DCGM: "true"})
    wait_until(lambda: events(own_plane, "gpu-2"), "a real write's Event")
    assert replica.metric("gpuwarden_reviews_total", writer="operator") == 0
    assert replica.metric("gpuwarden_rule_reviews_total", writer="operator") == 0
    assert replica.metric("gpuwarden_unproven_reviews_total") >= 8
    replica.shut_down()
    assert "mallory" not in str(own_plane.admin.get("/api/v1/namespaces/default/events"))
    assert {rule for rule, *_ in counts(own_plane, "-n", "gpuwarden")} - {"node-busy"} == {"inject-preflight"}
