"""The chart's MutatingAdmissionPolicy on the real API server, alone and in front of the webhook."""

from collections import Counter
from contextlib import contextmanager

import pytest

from dev.chart import PATIENT, REPAIR_POLICY, WEBHOOKS, WITH_REPAIR_POLICY, admission_objects, registered
from dev.control_plane import NODES
from dev.races.stores import through_rules
from dev.webhook import Webhook, guarded
from dev.writes import account_client, heartbeat, write_labels
from gpuconfig.settings.config import Config
from kubeio.client import Client
from tests.support.random_writes import OWN_PAUSE, random_cases, send

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
DCGM = "nvidia.com/gpu.deploy.dcgm"
TRACE = "gpuwarden.dev/repaired"
PROBE = "nvidia.com/gpu.deploy.gpuwarden-probe"
KEPT = f'gpuwarden: [manager-opt-out] {PLUGIN}: "false" in place of "true", '
WARNING = KEPT + "as the operand is switched off on this node"


@pytest.fixture(scope="module")
def plane(gated_plane):
    return gated_plane


@pytest.fixture(scope="module")
def clients(plane):
    return {account: account_client(plane, account) for account in OWN_PAUSE}


@pytest.fixture
def manager(clients):
    return clients["nvidia-mig-manager"]


def policy(plane, values=None):
    return registered(plane, admission_objects(plane, "", WITH_REPAIR_POLICY | (values or {}), REPAIR_POLICY))


@contextmanager
def guard(plane, server):
    with registered(plane, admission_objects(plane, server.url, PATIENT, WEBHOOKS[:1])):
        yield


def annotations(plane, node):
    return plane.admin.get(f"{NODES}/{node}")["metadata"].get("annotations", {})


@pytest.mark.parametrize(
    ("rules", "count"),
    [
        ({}, 500),
        ({"manager-opt-out": "warn", "manager-unset-label": "off"}, 100),
        ({"manager-own-pause": "warn", "operator-opt-out": False}, 100),
    ],
)
def test_the_policy_the_python_rules_and_both_agree(plane, clients, rules, count):
    # With the denials off, each write has labels to compare. The stale-write policy has its own test.
    settings = {"rules": rules | {"operator-stale-overwrite": "off", "operator-stale-upgrade": "off"}}
    config = Config.model_validate(settings)
    cases = [(plane.create_node(case.live), case) for case in random_cases(count, seed=count + len(rules))]

    def send_all():
        return [send(clients[case.account], node, case) for node, case in cases]

    with policy(plane, settings):
        alone = send_all()
        with Webhook(plane.folder, plane.pki, settings) as server, guard(plane, server):
            both = send_all()

    fired = Counter()
    for (_, case), by_policy, by_both in zip(cases, alone, both, strict=True):
        patch = dict.fromkeys(case.live) | case.sent
        expected, rulings = (
            through_rules(config)(case.live, case.account, patch),
            case.by_python(config).rulings,
        )
        assert (by_policy[0], by_policy[1].get("labels", {})) == (200, expected), case
        assert (by_both[0], by_both[1].get("labels", {})) == (200, expected), case
        assert (TRACE in by_policy[1].get("annotations", {})) is (expected != case.sent), case
        assert "annotations" not in by_both[1], case
        assert by_both[2] == tuple(f"gpuwarden: {ruling.text}" for ruling in rulings), case
        fired.update(ruling.finding.message.rpartition(", as ")[2] for ruling in rulings)
    if not rules:
        assert len(fired) == 9, f"a reason for a repair never came up: {fired}"


class TestAlone:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def installed(cls, plane):
        with policy(plane):
            yield

    def test_an_old_false_in_a_pause_pauses(self, plane, manager):
        node = plane.create_node({PLUGIN: "true", DCGM: "true"})
        write_labels(manager, node, {PLUGIN: "false", DCGM: "paused-for-mig-change"})
        assert plane.labels(node) == {PLUGIN: "paused-for-mig-change", DCGM: "paused-for-mig-change"}

    def test_a_put_with_no_labels_keeps_them(self, plane, clients):
        node, client = (
            plane.create_node({PLUGIN: "false", "zone": "a"}),
            clients["nvidia-vgpu-device-manager"],
        )
        whole = client.get(f"{NODES}/{node}")
        del whole["metadata"]["labels"]
        client.replace(f"{NODES}/{node}", whole)
        assert plane.labels(node) == {PLUGIN: "false"}

    def test_a_value_that_no_label_may_have_is_repaired_and_the_trace_stays_small(self, plane, manager):
        keys = [f"nvidia.com/gpu.deploy.operand-{number}" for number in range(80)]
        node = plane.create_node(dict.fromkeys(keys, "false"))
        assert write_labels(manager, node, dict.fromkeys(keys, "x" * 1000 + "\nmore")).status == 200
        assert set(plane.labels(node).values()) == {"false"}
        lines = annotations(plane, node)[TRACE].split("\n")
        assert (len(lines), max(map(len, lines))) == (51, 250)

    def test_a_node_with_thousands_of_labels_is_within_the_cost_limits(self, plane, manager):
        node = plane.create_node(
            {f"nvidia.com/feature.{number}": "a" for number in range(3000)} | {PLUGIN: "false"}
        )
        write_labels(manager, node, {PLUGIN: "true", DCGM: "true"})
        assert plane.labels(node)[PLUGIN] == "false"

    def test_a_node_with_no_room_for_the_trace_is_repaired_without(self, plane, manager):
        node = plane.create_node({PLUGIN: "false"})
        plane.admin.patch(f"{NODES}/{node}", {"metadata": {"annotations": {"a": "é" * (128 * 1024 - 20)}}})
        assert write_labels(manager, node, {PLUGIN: "true", DCGM: "true"}).status == 200
        assert (plane.labels(node), list(annotations(plane, node))) == (
            {PLUGIN: "false", DCGM: "true"},
            ["a"],
        )

    def test_a_person_is_not_repaired_whatever_the_label(self, plane):
        node, labels = plane.create_node({PLUGIN: "false"}), {PLUGIN: "true", PROBE: "a"}
        plane.set_labels(node, labels)
        assert (plane.labels(node), annotations(plane, node)) == (labels, {})


def is_repaired(plane, client, labels=None, more=None):
    node = plane.create_node({PLUGIN: "false", **(labels or {})})
    assert write_labels(client, node, {PLUGIN: None, **(more or {})}).status == 200
    return PLUGIN in plane.labels(node)


def test_it_follows_the_writers(plane):
    expected = {
        ("nvidia-gpu-driver-default-ubuntu24.04", "gpu"): True,
        ("own-mig", "gpu"): True,
        ("a.b", "gpu"): True,
        ("axb", "gpu"): False,
        ("nvidia-driver", "gpu-operator"): False,
    }
    writers = {"mig-manager": ["own-*"], "operator": ["a.b", "own-mig"]}
    with policy(plane, {"operatorNamespace": "gpu", "writers": writers}):
        assert {each: is_repaired(plane, account_client(plane, *each)) for each in expected} == expected
        node = plane.create_node({PLUGIN: "canary"})
        write_labels(account_client(plane, "own-mig", "gpu"), node, {PLUGIN: "paused-for-mig-change"})
        assert plane.labels(node) == {PLUGIN: "canary_paused-for-mig-change"}


def test_it_follows_both_selectors_and_leaves_no_trace_without_the_guard(plane, manager):
    hooks = {"nodeSelector": {"zone": "a"}, "guard": False}
    inside = {"zone": "a", "pool": "canary"}
    with policy(plane, {"enforceOn": {"pool": "canary"}, "nodeWebhooks": hooks}):
        assert is_repaired(plane, manager, inside)
        assert is_repaired(plane, manager, inside, {"pool": None})
        assert is_repaired(plane, manager, {"zone": "a"}, {"pool": "canary"})
        assert not is_repaired(plane, manager, {"zone": "a"})
        assert not is_repaired(plane, manager, {"pool": "canary"})
        node = plane.create_node(inside | {PLUGIN: "false"})
        write_labels(manager, node, {PLUGIN: "true"})
        assert annotations(plane, node) == {}


class TestTheTrace:
    @pytest.fixture(scope="class")
    @classmethod
    def after_an_outage(cls, plane, clients):
        """Nodes that were repaired while no webhook answered."""
        nodes = [plane.create_node({PLUGIN: "false", DCGM: "true"}) for _ in range(2)]
        with policy(plane):
            for node in nodes:
                write_labels(clients["nvidia-mig-manager"], node, {PLUGIN: "true"})
            yield nodes

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def server(cls, plane, after_an_outage):
        with guarded(plane) as running:
            yield running

    @staticmethod
    def repairs(server):
        return server.metric("gpuwarden_rule_reviews_total", rule="manager-opt-out", outcome="repaired")

    def test_a_repair_that_leaves_no_label_changed_is_warned_logged_and_counted(self, plane, server, manager):
        node, before = plane.create_node({PLUGIN: "false"}), self.repairs(server)
        stored = plane.admin.get(f"{NODES}/{node}")
        assert write_labels(manager, node, {PLUGIN: "true"}).warnings == (WARNING,)
        assert self.repairs(server) == before + 1
        assert any(node in str(line) and "manager-opt-out" in str(line) for line in server.log_lines())
        assert plane.admin.get(f"{NODES}/{node}")["metadata"]["labels"] == stored["metadata"]["labels"]
        assert annotations(plane, node) == {}

    def test_the_operator_still_gets_its_conflict(self, plane, server, clients):
        node = plane.create_node({PLUGIN: "false", DCGM: "false"})
        assert write_labels(clients["gpu-operator"], node, {PLUGIN: None, DCGM: "true"}).status == 409

    def test_a_stored_one_is_never_counted_and_only_a_guarded_write_removes_it(
        self, plane, server, clients, after_an_outage
    ):
        node, before = after_an_outage[0], self.repairs(server)
        stored = annotations(plane, node)
        assert stored[TRACE].endswith(f"\nmanager-opt-out {PLUGIN}=true")
        assert write_labels(plane.admin, node, {DCGM: "false"}).status == 200
        assert (
            heartbeat(Client(str(plane.user(f"system:node:{node}", ["system:nodes"]))), node, 1).status == 200
        )
        probe = {"metadata": {"labels": {"zone": "a"}}}
        assert plane.admin.patch(f"{NODES}/{node}", probe)["metadata"]["annotations"] == stored

        answer = write_labels(
            clients["nvidia-vgpu-device-manager"], node, {"nvidia.com/vgpu.config.state": "a"}
        )
        assert (answer.status, answer.warnings, annotations(plane, node)) == (200, (), {})
        assert self.repairs(server) == before

    def test_a_new_one_replaces_a_stored_one_and_counts_once(self, plane, server, manager, after_an_outage):
        node, before = after_an_outage[1], self.repairs(server)
        assert write_labels(manager, node, {PLUGIN: "true"}).warnings == (WARNING,)
        assert (self.repairs(server), annotations(plane, node)) == (before + 1, {})


def test_a_replica_that_is_still_on_trial_reports_what_the_policy_did(plane, manager):
    node = plane.create_node({PLUGIN: "false"})
    with policy(plane), guarded(plane, {"trial": True}):
        assert write_labels(manager, node, {PLUGIN: "true"}).warnings == (WARNING,)
    assert plane.labels(node) == {PLUGIN: "false"}
