"""The cache of config names, with a relay that counts, delays and swallows the webhook's own requests."""

import re

import pytest

from dev.operator_objects import config_map, existing, installed_operator, mig_config_map
from dev.processes import wait_until
from dev.reviews import node_review
from dev.webhook import Webhook
from tests.support.api_relay import ApiRelay
from tests.support.real_objects import READ_NODES, real_node
from webhook.watches.catalog import _Followed

NAMESPACE = "config-names"
MAPS = f"/api/v1/namespaces/{NAMESPACE}/configmaps"
MIG = "nvidia.com/mig.config"
PLUGIN = "nvidia.com/device-plugin.config"
PROGRAM = "system:node:gpu-1"
READ_MAPS = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "list", "watch"]}
READ_POLICY = {"apiGroups": ["nvidia.com"], "resources": ["clusterpolicies"], "verbs": ["list", "watch"]}


def review(webhook, patch, user="admin"):
    answer = webhook.post("/validate/nodes", node_review(user, {}, patch, webhook.node)).json()["response"]
    return answer["allowed"], answer.get("status", {}).get("message") or " ".join(answer.get("warnings", ()))


def cached_says(webhook, patch, words):
    wait_until(lambda: words in review(webhook, patch, PROGRAM)[1], f"the cache to say '{words}'")


def serve(plane, kubeconfig, reread=20):
    config = {"operatorNamespace": NAMESPACE, "rereadSeconds": reread, "rules": {"node-busy": "off"}}
    webhook = Webhook(plane.folder, plane.pki, config, kubeconfig=kubeconfig)
    webhook.node = real_node(plane, "named-1")
    return webhook


@pytest.fixture
def relay(plane):
    with ApiRelay(plane) as relay:
        plane.service_account(NAMESPACE, "reader", [READ_MAPS, READ_POLICY, READ_NODES])
        relay.kubeconfig = plane.write_kubeconfig({"token": plane.token(NAMESPACE, "reader")}, relay.url)
        yield relay


@pytest.fixture
def policy(plane):
    with (
        installed_operator(plane, {"devicePlugin": {"config": {"name": "plugin"}}}, NAMESPACE) as path,
        existing(plane, MAPS, config_map("plugin", {"whole": ""})),
    ):
        yield path


def test_only_a_refusal_costs_a_request_and_it_sees_what_the_watch_has_missed(plane, policy, relay):
    def reads():
        return [
            line for line in relay.requests if line.startswith("GET") and not re.search("[?]|nodes", line)
        ]

    with serve(plane, relay.kubeconfig) as webhook:
        cached_says(webhook, {PLUGIN: "shared"}, "the nearest names are whole")
        wait_until(lambda: len(relay.watches()) >= 2, "both watches")
        assert review(webhook, {PLUGIN: "whole"}) == (True, "")
        assert review(webhook, {"nvidia.com/gpu.deploy.dcgm": "no"})[0] is False
        assert review(webhook, {MIG: "unlisted"})[0] is True
        assert reads() == []

        relay.silence()
        plane.admin.patch(f"{MAPS}/plugin", {"data": {"shared": ""}})
        assert review(webhook, {PLUGIN: "shared"}) == (True, "")
        assert len(reads()) == 2
        assert review(webhook, {PLUGIN: "shraed"})[0] is False


def test_the_cache_follows_config_maps_and_cluster_policy(plane, policy):
    with (
        serve(plane, plane.kubeconfig) as webhook,
        existing(plane, MAPS, mig_config_map("default-mig-parted-config")),
    ):
        cached_says(webhook, {MIG: "typo"}, "may be incomplete")
        assert review(webhook, {MIG: "typo"})[0] is True
        with existing(plane, MAPS, mig_config_map("named-1-mig-config", {"all-1g.18gb": {"1g.18gb": 7}})):
            cached_says(webhook, {MIG: "typo"}, "the node's own")
            assert review(webhook, {MIG: "all-1g.10gb"})[0] is False
        cached_says(webhook, {MIG: "typo"}, "may be incomplete")
        plane.admin.patch(policy, {"spec": {"migManager": {"config": {"name": "later"}}}})
        cached_says(webhook, {MIG: "typo"}, "the ConfigMap later was not found")


def test_a_read_that_hangs_turns_the_refusal_into_a_warning(plane, policy, relay):
    with serve(plane, relay.kubeconfig, reread=0.2) as webhook:
        cached_says(webhook, {PLUGIN: "typo"}, "the nearest names are whole")
        relay.holding = True
        allowed, text = review(webhook, {PLUGIN: "typo"})
    assert allowed
    assert "could not be read just now" in text
    assert "the nearest names are whole" in text


def test_without_the_right_to_read_cluster_policy_no_list_is_complete(plane, policy):
    kubeconfig = plane.service_account(NAMESPACE, "maps-only", [READ_MAPS, READ_NODES])
    with serve(plane, kubeconfig) as webhook, existing(plane, MAPS, mig_config_map("named-1-mig-config")):
        cached_says(webhook, {MIG: "typo"}, "may be incomplete, as gpuwarden may not read ClusterPolicy")
        assert review(webhook, {MIG: "typo"})[0] is True


def test_without_a_kubeconfig_names_only_warn_and_the_server_is_ready(plane):
    with serve(plane, None) as webhook:
        allowed, text = review(webhook, {MIG: "typo"})
        assert allowed
        assert "no access to the API server" in text
        assert review(webhook, {"nvidia.com/cc.mode": "typo"})[0] is False
        assert webhook.is_ready()


def test_the_defaults_apply_where_the_operators_crd_is_not_installed(own_plane):
    own_plane.ensure_account(NAMESPACE)
    own_plane.admin.create(MAPS, mig_config_map("named-1-mig-config"))
    with serve(own_plane, own_plane.kubeconfig) as webhook:
        assert review(webhook, {MIG: "typo"})[0] is False


def test_a_missing_crd_is_asked_for_ever_less_often(own_plane, monkeypatch):
    rests = []

    def rest(seconds):
        rests.append(seconds)
        if len(rests) == 10:
            raise InterruptedError

    monkeypatch.setattr("webhook.watches.catalog.sleep", rest)
    monkeypatch.setattr("kubeio.watch._FIRST_DELAY", 0)
    with pytest.raises(InterruptedError):
        _Followed("/apis/nvidia.com/v1/clusterpolicies", "ClusterPolicy", dict).follow(own_plane.admin)
    assert rests == [0, 0.25, 0.75, 1.75, 3.75, 7.75, 15.75, 31.75, 60, 60]


def test_an_operator_that_is_installed_later_is_found(own_plane):
    with serve(own_plane, own_plane.kubeconfig) as webhook:
        cached_says(webhook, {PLUGIN: "typo"}, "no ClusterPolicy names")
        with installed_operator(own_plane, {"devicePlugin": {"config": {"name": "later"}}}, NAMESPACE):
            cached_says(webhook, {PLUGIN: "typo"}, "the ConfigMap later was not found")
