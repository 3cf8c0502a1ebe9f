"""What the webhook's token can do with its CA's rights, and what Events each of our tokens can send."""

import shlex

import pytest

from dev.chart import ADMISSION, POLICIES, WEBHOOKS, collection, render, settle
from dev.control_plane import NODES
from dev.controller import enforcing
from dev.writes import heartbeat
from kubeio.client import Client, PatchType
from kubeio.errors import ApiError
from tests.support.charts import agent_kubeconfig, helm_install, installed

DRY_RUN = {"dryRun": "All"}
SECRETS, EVENTS = "/api/v1/namespaces/gpuwarden/secrets", "/api/v1/namespaces/default/events"
HOOK = "/webhooks/0"


@pytest.fixture(scope="module")
def notes(own_plane):
    with installed(own_plane, enforcing()) as notes:
        yield notes


@pytest.fixture(scope="module")
def tokens(own_plane, notes):
    plane = own_plane
    accounts = {"webhook": "gpuwarden", "controller": "gpuwarden-controller", "unbound": "gpuwarden-agent"}
    files = {
        who: plane.write_kubeconfig({"token": plane.token("gpuwarden", account)})
        for who, account in accounts.items()
    }
    files["agent"] = agent_kubeconfig(plane, plane.create_node(name="gpu-1"))
    return {who: Client(str(file), timeout=60) for who, file in files.items()}


def refusal(send, *arguments):
    try:
        send(*arguments, params=DRY_RUN)
    except ApiError as error:
        if error.status != 403:
            raise
        return str(error)
    return ""


def put(path, value):
    return {"op": "add", "path": path, "value": value}


def drop(path):
    return {"op": "remove", "path": path}


BUNDLE = put(f"{HOOK}/clientConfig/caBundle", "Y2E=")
OWNER = {"apiVersion": "v1", "kind": "Namespace", "name": "gone", "uid": "1"}


@pytest.mark.parametrize("kind", WEBHOOKS)
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ([put(f"{HOOK}/rules/0/resources", ["secrets"])], "only caBundle"),
        ([put(f"{HOOK}/clientConfig", {"url": "https://127.0.0.1:1/"})], "only caBundle"),
        ([put(f"{HOOK}/clientConfig/service/namespace", "tenant")], "only caBundle"),
        ([put(f"{HOOK}/failurePolicy", "Fail")], "only caBundle"),
        ([drop(f"{HOOK}/matchConditions")], "only caBundle"),
        ([drop(HOOK)], "only caBundle"),
        ([drop("/webhooks")], "only caBundle"),
        (
            [{"op": "copy", "from": HOOK, "path": "/webhooks/0"}, put(f"{HOOK}/name", "more.gpuwarden.dev")],
            "only caBundle",
        ),
        ([drop("/metadata/labels")], "labels, annotations"),
        ([put("/metadata/annotations/a", "b")], "labels, annotations"),
        ([put("/metadata/finalizers", ["example.com/stay"])], "owners or finalizers"),
        ([put("/metadata/ownerReferences", [OWNER])], "owners or finalizers"),
    ],
)
def test_the_webhook_may_change_only_the_bundle(own_plane, tokens, kind, changes, cause):
    path = f"{collection(kind)}/gpuwarden"
    assert refusal(tokens["webhook"].patch, path, [BUNDLE], PatchType.JSON) == ""
    assert cause in refusal(tokens["webhook"].patch, path, [BUNDLE, *changes], PatchType.JSON)
    assert refusal(own_plane.admin.patch, path, changes, PatchType.JSON) == ""


TOKEN = {
    "metadata": {"name": "gpuwarden-ca", "annotations": {"kubernetes.io/service-account.name": "default"}},
    "type": "kubernetes.io/service-account-token",
}


@pytest.mark.parametrize(
    "secret", [TOKEN, {"metadata": {"name": "other"}}, {"metadata": {"generateName": "gpuwarden-ca"}}]
)
def test_the_webhook_may_create_only_its_ca(own_plane, tokens, secret):
    assert refusal(tokens["webhook"].create, SECRETS, {"metadata": {"name": "gpuwarden-ca"}}) == ""
    assert "only the Secret gpuwarden-ca" in refusal(tokens["webhook"].create, SECRETS, secret)
    assert refusal(own_plane.admin.create, SECRETS, secret) == ""


def event(component, host=None, node="gpu-1", **fields):
    return {
        "metadata": {"name": "an-event"},
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": node},
        "source": {"component": component, "host": host},
        **fields,
    }


OWN = {
    "webhook": event("gpuwarden-webhook"),
    "controller": event("gpuwarden-controller"),
    "agent": event("gpuwarden-agent", "gpu-1"),
}
POD = {"apiVersion": "v1", "kind": "Pod", "name": "gpu-1", "namespace": "default"}


@pytest.mark.parametrize("who", OWN)
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"source": {"component": "kubelet", "host": "gpu-1"}}, "under its own name"),
        ({"source": {"component": "gpuwarden-release"}}, "under its own name"),
        ({"source": None}, "under its own name"),
        ({"reportingComponent": "kubelet"}, "under its own name"),
        ({"reportingInstance": "gpu-2"}, "another host"),
        ({"involvedObject": POD}, "only about a Node"),
        ({"involvedObject": None}, "only about a Node"),
        ({"related": POD}, "only about a Node"),
    ],
)
def test_each_token_sends_events_only_as_itself(own_plane, tokens, who, fields, cause):
    assert refusal(tokens[who].create, EVENTS, OWN[who]) == ""
    assert cause in refusal(tokens[who].create, EVENTS, OWN[who] | fields)
    assert refusal(own_plane.admin.create, EVENTS, OWN[who] | fields) == ""


@pytest.mark.parametrize(
    ("who", "sent", "cause"),
    [
        ("agent", event("gpuwarden-agent", "gpu-1", node="gpu-2"), "that its token is bound to"),
        ("agent", event("gpuwarden-agent", "gpu-2"), "another host"),
        ("unbound", event("gpuwarden-agent", node=""), "that its token is bound to"),
        ("agent", event("gpuwarden-controller", "gpu-1"), "under its own name"),
        ("controller", event("gpuwarden-agent", "gpu-1"), "under its own name"),
    ],
)
def test_no_token_speaks_for_another_node_or_component(tokens, who, sent, cause):
    assert cause in refusal(tokens[who].create, EVENTS, sent)


def test_a_node_joins_beats_and_sends_events_even_if_the_policy_for_events_is_broken(own_plane, notes):
    kubelet = Client(str(own_plane.user("system:node:new", ["system:nodes"])))
    path = f"{ADMISSION}/validatingadmissionpolicies/gpuwarden-events"
    before = own_plane.admin.get(path)["spec"]["matchConditions"]
    own_plane.admin.patch(path, {"spec": {"matchConditions": [{"name": "a", "expression": "object.a == 1"}]}})
    try:
        settle(own_plane, POLICIES)
        kubelet.create(NODES, {"metadata": {"name": "new"}})
        assert heartbeat(kubelet, "new", 1).status == 200
        assert refusal(kubelet.create, EVENTS, event("kubelet", "new", "new")) == ""
    finally:
        own_plane.admin.patch(path, {"spec": {"matchConditions": before}})
        settle(own_plane, POLICIES)


def test_the_emergency_switch_leaves_every_token_held(own_plane, notes, tokens):
    switch = notes[notes.index("kubectl delete mutating") :].replace("\\\n", "")
    own_plane.run(*shlex.split(switch))
    settle(own_plane, POLICIES)
    try:
        assert not own_plane.admin.find(f"{collection(WEBHOOKS[0])}/gpuwarden")
        assert "only the Secret gpuwarden-ca" in refusal(tokens["webhook"].create, SECRETS, TOKEN)
        assert "under its own name" in refusal(tokens["agent"].create, EVENTS, event("kubelet"))
    finally:
        helm_install(own_plane, enforcing())


OFF = {"enabled": False}


@pytest.mark.parametrize(
    ("values", "policies"),
    [
        ({"trial": True}, {"gpuwarden-webhook", "gpuwarden-events"}),
        ({"certificates": {"source": "certManager"}}, {"gpuwarden-events"}),
        ({"agent": OFF, "controller": OFF, "recording": {"events": False}}, {"gpuwarden-webhook"}),
    ],
)
def test_a_policy_exists_while_there_is_a_right_to_narrow(values, policies):
    names = {each["metadata"]["name"] for each in render(values) if each["kind"] == POLICIES[1]}
    assert names & {"gpuwarden-webhook", "gpuwarden-events"} == policies
