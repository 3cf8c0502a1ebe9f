"""Preflight's node affinity, with the chart's rights, the real API server and the real scheduler."""

import copy
from base64 import b64decode
from contextlib import contextmanager

import pytest

from dev.control_plane import NODES
from dev.operand_pods import gpu_pod, pod_review
from dev.processes import wait_until
from dev.webhook import guarded
from tests.support.charts import webhooks_rights
from tests.support.pod_admission import admit, changed, opted_in
from tests.support.scheduler import placed, running, schedulable_node

FAILURE = "gpuwarden.dev/failure"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
RELEASED = {"key": "gpuwarden.dev/healthy", "operator": "NotIn", "values": ["false"]}
ZONE = {"key": "zone", "operator": "In", "values": ["a"]}
BY_NAME = {"key": "metadata.name", "operator": "In", "values": ["gpu-1"]}
PREFERRED = {
    "preferredDuringSchedulingIgnoredDuringExecution": [
        {"weight": 1, "preference": {"matchExpressions": [ZONE]}}
    ]
}


def not_in(*ids):
    return {"key": FAILURE, "operator": "NotIn", "values": list(ids)}


def term(*expressions):
    return {"matchExpressions": list(expressions)}


def requiring(*terms):
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}


def terms_of(spec):
    return spec.get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED, {}).get("nodeSelectorTerms")


@pytest.fixture(scope="module")
def plane(own_plane):
    return own_plane


@pytest.fixture(scope="module")
def webhook(plane):
    with guarded(plane, {}, kinds=["MutatingWebhookConfiguration"], kubeconfig=webhooks_rights(plane)) as it:
        yield it


@pytest.fixture(scope="module")
def team(plane, webhook):
    return opted_in(plane)


def await_ids(plane, team, *ids):
    expected = [term(not_in(*ids))] if ids else None
    wait_until(lambda: terms_of(admit(plane, team, gpu_pod()).spec) == expected, f"the ids {ids}")


@contextmanager
def failed(plane, team, *ids):
    nodes = [schedulable_node(plane, {FAILURE: each}) for each in ids]
    try:
        await_ids(plane, team, *sorted(ids))
        yield nodes
    finally:
        for node in nodes:
            plane.admin.delete(f"{NODES}/{node}")
    await_ids(plane, team)


def test_the_ids_follow_the_nodes_and_without_one_there_is_no_affinity(plane, team):
    plane.create_node({"gpuwarden.dev/healthy": "false"})
    plane.create_node({FAILURE: ""})
    assert changed(plane, team, gpu_pod()) == {
        "/metadata/annotations",
        "/spec/initContainers/gpuwarden-preflight",
    }
    with failed(plane, team, "b2", "a1") as (second, first):
        plane.set_labels(first, {FAILURE: "c3"})
        await_ids(plane, team, "b2", "c3")
        plane.set_labels(second, {FAILURE: None})
        await_ids(plane, team, "c3")


def as_injected(plane, team, affinity, **spec):
    pod = admit(plane, team, gpu_pod(**spec)).pod
    pod["spec"]["affinity"] = copy.deepcopy(affinity)
    return pod


@pytest.fixture(scope="class")
def one_failure(plane, team):
    with failed(plane, team, "a1"):
        yield


@pytest.mark.usefixtures("one_failure")
class TestWhileANodeHasFailed:
    @pytest.mark.parametrize(
        ("affinity", "terms"),
        [
            ({}, [term(not_in("a1"))]),
            ({"nodeAffinity": PREFERRED}, [term(not_in("a1"))]),
            (
                requiring(term(ZONE), {}, {"matchFields": [BY_NAME]}, term(not_in("a1"))),
                [
                    term(ZONE, not_in("a1")),
                    {},
                    {"matchFields": [BY_NAME]} | term(not_in("a1")),
                    term(not_in("a1")),
                ],
            ),
            pytest.param(
                requiring(term(RELEASED, not_in("mine"))),
                [term(RELEASED, not_in("mine"), not_in("a1"))],
                id="what the user wrote stays",
            ),
        ],
    )
    def test_every_term_that_matches_any_node_avoids_it(self, plane, team, affinity, terms):
        stored = admit(plane, team, gpu_pod(affinity=affinity)).spec["affinity"]["nodeAffinity"]
        assert stored == {**affinity.get("nodeAffinity", {}), REQUIRED: {"nodeSelectorTerms": terms}}

    @pytest.mark.parametrize(
        ("metadata", "spec"),
        [
            ({}, {"nodeName": "gpu-1"}),
            ({"labels": {"kueue.x-k8s.io/pod-group-name": "job"}}, {}),
            ({"annotations": {"kueue.x-k8s.io/pod-group-name": "job"}}, {}),
            ({"annotations": {"kueue.x-k8s.io/pod-group-serving": "true"}}, {}),
        ],
    )
    def test_a_bound_pod_and_one_of_a_kueue_group_get_none(self, plane, team, metadata, spec):
        pod = gpu_pod(**spec)
        pod["metadata"] |= metadata
        admitted = admit(plane, team, pod)
        assert admitted.injections == ["inject-preflight"] and "affinity" not in admitted.spec

    def test_kueues_other_pods_get_it(self, plane, team):
        pod = gpu_pod(schedulingGates=[{"name": "kueue.x-k8s.io/admission"}])
        pod["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = "team"
        assert terms_of(admit(plane, team, pod).spec) == [term(not_in("a1"))]

    @pytest.mark.parametrize(
        ("brought", "terms"),
        [
            (None, [term(not_in("a1"))]),
            (requiring(term(RELEASED)), [term(not_in("a1"))]),
            (requiring(term(not_in("gone"))), [term(not_in("a1"))]),
            (requiring(term(not_in("a1"))), [term(not_in("a1"))]),
            (
                requiring(
                    term(RELEASED, ZONE, not_in("gone")), {}, {"matchFields": [BY_NAME]} | term(RELEASED)
                ),
                [term(ZONE, not_in("a1")), {}, {"matchFields": [BY_NAME]} | term(not_in("a1"))],
            ),
        ],
    )
    def test_a_copy_gets_todays_affinity_and_nothing_else(self, plane, team, brought, terms):
        pod = as_injected(plane, team, brought)
        pod["spec"]["initContainers"][0]["image"] = "gpuwarden:older"
        pod["metadata"]["annotations"]["gpuwarden.dev/injected"] = (
            '{"version":1,"injections":["inject-preflight"],"image":"gpuwarden:older"}'
        )
        stored = admit(plane, team, pod).pod
        assert stored == pod | {"spec": pod["spec"] | {"affinity": requiring(*terms)}}

    def test_a_bound_copy_loses_ours(self, plane, team):
        pod = as_injected(plane, team, requiring(term(ZONE, RELEASED, not_in("a1"))), nodeName="gpu-1")
        assert terms_of(admit(plane, team, pod).spec) == [term(ZONE)]


@pytest.mark.parametrize("ours", [RELEASED, not_in("gone")])
def test_a_copy_is_never_left_with_a_term_that_matches_no_node(plane, team, ours):
    affinity = {"nodeAffinity": requiring(term(ours))["nodeAffinity"] | PREFERRED}
    assert admit(plane, team, as_injected(plane, team, affinity)).spec["affinity"] == {
        "nodeAffinity": PREFERRED
    }


def test_the_scheduler_avoids_a_failed_node_but_not_one_that_fails_later(plane, team):
    with running(plane, "kube-scheduler"), failed(plane, team, "a1", "b2"):
        # The failed nodes are empty, so the scheduler would rather use them.
        working = schedulable_node(plane)
        pods = [placed(plane, team, gpu_pod({"limits": {"nvidia.com/gpu": 1, "cpu": 8}})) for _ in range(4)]
        assert {pod["spec"]["nodeName"] for pod in pods} == {working}

        # The kubelet asks the same of a running pod when it restarts: does its affinity match this node?
        plane.set_labels(working, {"gpuwarden.dev/healthy": "false", FAILURE: "c3"})
        await_ids(plane, team, "a1", "b2", "c3")
        twin = gpu_pod({}, affinity=pods[0]["spec"]["affinity"])
        assert placed(plane, team, twin)["spec"]["nodeName"] == working
        plane.admin.delete(f"{NODES}/{working}")


def test_what_is_known_stays_in_use_while_the_api_server_is_away(plane, webhook, team):
    def patch():
        return b64decode(
            webhook.post("/mutate/pods", pod_review(gpu_pod(), team)).json()["response"]["patch"]
        )

    with failed(plane, team, "a1") as (node,):
        seen = len(webhook.process.output())
        plane.stop_apiserver()
        try:
            wait_until(lambda: "/api/v1/nodes" in webhook.process.output()[seen:], "the interruption")
            assert b'"a1"' in patch()
        finally:
            plane.start_apiserver()
        plane.set_labels(node, {FAILURE: "b2"})
        await_ids(plane, team, "b2")
