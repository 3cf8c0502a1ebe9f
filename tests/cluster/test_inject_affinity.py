"""What a preflight takes from the cluster, with the chart's rights and the real API server and scheduler."""

import pytest

from dev.operand_pods import gpu_pod
from dev.processes import wait_until
from dev.webhook import guarded
from tests.support.charts import webhooks_rights
from tests.support.pod_admission import admit, opted_in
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
    with guarded(
        plane,
        {"rereadSeconds": 20},
        kinds=["MutatingWebhookConfiguration"],
        kubeconfig=webhooks_rights(plane),
    ) as it:
        yield it


@pytest.fixture(scope="module")
def team(plane, webhook):
    return opted_in(plane)


OURS = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": term(RELEASED)}]}


@pytest.mark.parametrize(
    ("own", "added"),
    [({}, OURS), (PREFERRED, {}), (requiring(term(ZONE), term(RELEASED))["nodeAffinity"], OURS)],
)
def test_a_pod_without_a_preference_of_its_own_gets_ours_and_never_a_requirement(plane, team, own, added):
    plane.create_node({FAILURE: "a1", "gpuwarden.dev/healthy": "false"})
    assert admit(plane, team, gpu_pod(affinity={"nodeAffinity": own})).spec["affinity"] == {
        "nodeAffinity": own | added
    }


@pytest.mark.parametrize(
    ("metadata", "spec"),
    [
        ({}, {"nodeName": "gpu-1"}),
        ({"labels": {"kueue.x-k8s.io/pod-group-name": "job"}}, {}),
        ({"annotations": {"kueue.x-k8s.io/pod-group-serving": "true"}}, {}),
    ],
)
def test_a_bound_pod_and_one_of_a_kueue_group_get_none(plane, team, metadata, spec):
    pod = gpu_pod(**spec)
    pod["metadata"] |= metadata
    admitted = admit(plane, team, pod)
    assert admitted.injections == ["inject-preflight"] and "affinity" not in admitted.spec


@pytest.mark.parametrize(
    ("brought", "terms"),
    [
        (requiring(term(RELEASED)), None),
        (requiring(term(not_in("gone")), term(ZONE)), None),
        (
            requiring(term(RELEASED, ZONE, not_in("gone")), {}, {"matchFields": [BY_NAME]} | term(RELEASED)),
            [term(ZONE), {}, {"matchFields": [BY_NAME]}],
        ),
    ],
)
def test_a_copy_of_an_older_pod_loses_our_requirement_and_nothing_else(plane, team, brought, terms):
    pod = admit(plane, team, gpu_pod()).pod
    pod["spec"]["affinity"] = brought
    affinity = {"nodeAffinity": OURS | (requiring(*terms)["nodeAffinity"] if terms else {})}
    assert admit(plane, team, pod).pod == pod | {"spec": pod["spec"] | {"affinity": affinity}}


def test_the_scheduler_avoids_a_failed_node_and_still_uses_it_when_no_other_has_room(plane, team):
    failed, working = (
        schedulable_node(plane, {"gpuwarden.dev/healthy": "false"}),
        schedulable_node(plane, gpus=4),
    )
    with running(plane, "kube-scheduler"):
        pods = [placed(plane, team, gpu_pod({"limits": {"nvidia.com/gpu": 1, "cpu": 8}})) for _ in range(5)]
    assert [pod["spec"]["nodeName"] for pod in pods] == [*[working] * 4, failed]


def variables(plane, team, pod):
    return {
        each["name"]: each.get("value")
        for each in admit(plane, team, pod).container("gpuwarden-preflight")["env"]
    }


def test_a_pod_that_cannot_resolve_the_service_gets_its_address(plane, team):
    assert "whose address is not known" in admit(plane, team, gpu_pod(hostNetwork=True)).warnings[0]
    service = {
        "metadata": {"name": "gpuwarden-agent"},
        "spec": {"clusterIP": "10.96.0.77", "ports": [{"port": 9440}]},
    }
    plane.admin.create("/api/v1/namespaces/gpuwarden/services", service)

    def url(**spec):
        return variables(plane, team, gpu_pod(**spec))["GPUWARDEN_AGENT_URL"]

    wait_until(lambda: url(hostNetwork=True) == "http://10.96.0.77:9440", "the Service's address")
    assert url(dnsPolicy="Default") == "http://10.96.0.77:9440"
    assert (
        url()
        == url(hostNetwork=True, dnsPolicy="ClusterFirstWithHostNet")
        == "http://gpuwarden-agent.gpuwarden.svc:9440"
    )


def test_the_pod_of_a_job_that_ignores_42_does_not_wait(plane, team):
    policy = {"rules": [{"action": "Ignore", "onExitCodes": {"operator": "In", "values": [42]}}]}
    spec = {"podFailurePolicy": policy, "template": {"spec": gpu_pod(restartPolicy="Never")["spec"]}}
    uid = plane.admin.create(
        f"/apis/batch/v1/namespaces/{team}/jobs", {"metadata": {"name": "train"}, "spec": spec}
    )["metadata"]["uid"]

    def wait(name, uid):
        pod = gpu_pod()
        pod["metadata"]["ownerReferences"] = [
            {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid, "controller": True}
        ]
        return variables(plane, team, pod)["GPUWARDEN_FAILURE_WAIT_SECONDS"]

    assert [wait("train", uid), wait("train", "another"), wait("gone", uid)] == ["0", "forever", "forever"]
