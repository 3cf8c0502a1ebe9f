"""The webhook's Events and log lines, with the chart's flags and rights, and `gpuwarden history`."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime

import pytest

from dev.agent import LocalAgent, agent_account
from dev.chart import PATIENT, REPAIR_POLICY, WEBHOOKS, WITH_REPAIR_POLICY
from dev.control_plane import NODES
from dev.deployment import Deployment
from dev.nvml import GPU_IS_LOST, h100s
from dev.processes import wait_until
from dev.reviews import node_review
from dev.webhook import Webhook, guarded
from dev.writes import account_client, heartbeat, write_labels
from kubeio.client import Client
from kubeio.errors import ApiError
from kubeio.events import NODE_EVENTS, node_event
from tests.support.api_relay import ApiRelay
from tests.support.children import children_run_first, constant
from tests.support.real_objects import READ_NODES, real_node
from tests.support.recording import counts, events, in_json, run

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
DCGM = "nvidia.com/gpu.deploy.dcgm"
MODE = "nvidia.com/cc.mode"


@pytest.fixture(scope="module")
def replica(own_plane):
    with ExitStack() as stack:
        with children_run_first(constant("webhook.recording.repeats._WINDOW_SECONDS", 600)):
            deployment = stack.enter_context(Deployment(own_plane, 1, PATIENT, rereadSeconds=20))
        yield deployment.replicas[0]


@pytest.fixture(scope="module")
def alice(own_plane):
    return Client(str(own_plane.user("alice")), timeout=60)


def timeline(plane, node, count):
    wait_until(lambda: len(events(plane, node)) >= count, "the Events")
    return in_json(plane.kubeconfig, "history", node)["events"]


def changes_logged(webhook, node):
    return [line for line in webhook.log_lines() if line.get("node") == node and "changes" in line]


def test_a_change_a_denial_and_a_repair_are_told_in_order(own_plane, replica, alice):
    node = own_plane.create_node({PLUGIN: "true"})
    alice.patch(f"{NODES}/{node}", {"metadata": {"labels": {DCGM: "false"}}}, params={"dryRun": "All"})
    write_labels(alice, node, {PLUGIN: "false"})
    assert write_labels(alice, node, {DCGM: "False"}).status == 403
    write_labels(account_client(own_plane, "nvidia-driver"), node, {PLUGIN: "true"})
    assert own_plane.labels(node)[PLUGIN] == "false"

    asked, denied, repaired = timeline(own_plane, node, 3)
    assert asked["message"] == f'alice asked to change {PLUGIN} from "true" to "false".'
    assert (asked["source"], asked["reason"], asked["type"]) == (
        "gpuwarden-webhook",
        "LabelChangeAsked",
        "Normal",
    )
    assert denied["reason"] == "LabelChangeDenied" and 'from absent to "False"' in denied["message"]
    assert repaired["message"].startswith("system:serviceaccount:gpu-operator:nvidia-driver asked")
    assert repaired["reason"] == "LabelChangeRepaired" and not repaired["ofEarlierNode"]
    (line,) = changes_logged(replica, node)
    assert (line["user"], line["changes"]) == ("alice", [{"key": PLUGIN, "live": "true", "sent": "false"}])
    assert "LabelChangeAsked" in own_plane.run("kubectl", "describe", "node", node)


def test_it_warns_that_a_repaired_write_takes_the_label_from_whoever_chose_it(own_plane, replica):
    node, manager = own_plane.create_node({PLUGIN: "true"}), account_client(own_plane, "nvidia-mig-manager")
    own_plane.run("kubectl", "label", "--overwrite", "node", node, f"{PLUGIN}=false")
    manager.patch(
        f"{NODES}/{node}", {"metadata": {"labels": {PLUGIN: "true"}}}, params={"fieldManager": "mig"}
    )
    text = " ".join(run(own_plane.kubeconfig, "history", node).stdout.split())
    assert "nvidia.com/gpu.deploy.device-plugin false mig " in text
    assert (
        "A write that gpuwarden repaired counts too, so the program may have asked for another value." in text
    )


def test_a_repair_by_the_repair_policy_is_an_event_and_a_count(gated_plane):
    plane, parts = gated_plane, (*WEBHOOKS, *REPAIR_POLICY)
    plane.ensure_account("traced")
    node, manager = plane.create_node({PLUGIN: "false"}), account_client(plane, "nvidia-driver")
    # With the rule off in the webhook, only the policy can have made the repair.
    config = {"rules": {"manager-opt-out": "off"}}
    with guarded(
        plane,
        config,
        values=PATIENT | WITH_REPAIR_POLICY,
        kinds=parts,
        kubeconfig=plane.kubeconfig,
        namespace="traced",
    ) as webhook:
        manager.patch(f"{NODES}/{node}", {"metadata": {"labels": {PLUGIN: None}}}, params={"dryRun": "All"})
        write_labels(manager, node, {PLUGIN: "true"})
        (event,) = timeline(plane, node, 1)
        webhook.shut_down()
    assert plane.labels(node)[PLUGIN] == "false" and len(events(plane, node)) == 1
    assert event["reason"] == "LabelChangeRepaired"
    assert f'{PLUGIN} from "false" to "true". Repaired: [manager-opt-out]' in event["message"]
    assert counts(plane, "-n", "traced") == {("manager-opt-out", "driver-manager", "repaired", "repaired"): 1}


def test_a_write_that_has_lost_its_version_lock_is_not_told_as_a_repair(own_plane, replica, alice):
    node = own_plane.create_node({PLUGIN: "true", MODE: "off"})
    manager = account_client(own_plane, "nvidia-vgpu-device-manager")
    read_before = manager.get(f"{NODES}/{node}")
    write_labels(alice, node, {PLUGIN: "false", MODE: "on"})
    with pytest.raises(ApiError, match="the object has been modified"):
        manager.replace(f"{NODES}/{node}", read_before)

    read_after = manager.get(f"{NODES}/{node}")
    read_after["metadata"]["labels"][PLUGIN] = "paused-for-vgpu-change"
    manager.replace(f"{NODES}/{node}", read_after)
    wait_until(lambda: "paused-for-vgpu-change" in str(events(own_plane, node)), "the last Event")
    asked, *others = timeline(own_plane, node, 2)
    assert asked["message"].startswith("alice asked")
    assert [each["message"].partition(" Repaired:")[0] for each in others] == [
        "system:serviceaccount:gpu-operator:nvidia-vgpu-device-manager asked to change "
        'nvidia.com/gpu.deploy.device-plugin from "false" to "paused-for-vgpu-change".'
    ]


def test_a_patch_that_the_api_server_reviews_twice_is_told_once(own_plane, replica, alice):
    node, reviews = own_plane.create_node({MODE: "off"}), "gpuwarden_reviews_total"
    before, writes, racing = replica.metric(reviews), 0, True

    def race():
        for number in range(100_000):
            if not racing:
                return
            heartbeat(own_plane.admin, node, number)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(race)
        try:
            while replica.metric(reviews) - before == writes and writes < 500:
                assert write_labels(alice, node, {MODE: ("on", "off")[writes % 2]}).status == 200
                writes += 1
        finally:
            racing = False
    assert replica.metric(reviews) - before > writes
    write_labels(alice, node, {DCGM: "false"})
    wait_until(lambda: any(DCGM in each["message"] for each in events(own_plane, node)), "the last Event")
    assert len(events(own_plane, node)) == len(changes_logged(replica, node)) == writes + 1


def test_the_agents_and_the_controllers_events_join_the_timeline(own_plane, replica, alice, tmp_path):
    with LocalAgent(own_plane, agent_account(own_plane), tmp_path) as agent:
        node = agent.node_name
        write_labels(alice, node, {DCGM: "false"})
        timeline(own_plane, node, 1)
        agent.nvml.write(h100s(1, handle=GPU_IS_LOST))
        agent.start("--interval=0.2")
        wait_until(lambda: any("lost" in each["message"] for each in agent.events()), "the agent's Event")
        agent.stop()
        for component, reason in (("gpuwarden-controller", "NodeClosed"), ("kubelet", "Rebooted")):
            event = node_event({"component": component}, node, node, reason, "\x1b[2J[red]x", warning=True)
            own_plane.admin.create(NODE_EVENTS, event | {"count": 3})
        sources = [each["source"] for each in timeline(own_plane, node, 4)]
        assert list(dict.fromkeys(sources)) == [
            "gpuwarden-webhook",
            "gpuwarden-agent",
            "gpuwarden-controller",
        ]
        text = run(own_plane.kubeconfig, "history", f"node/{node}", "--all-sources").stdout
    assert "kubelet  Rebooted  (the last of 3)\n  \\x1b[2J[red]x\n" in text


def test_a_deleted_node_keeps_its_events_and_a_new_one_does_not_inherit_them(own_plane, replica, alice):
    node = own_plane.create_node()
    write_labels(alice, node, {DCGM: "false"})
    timeline(own_plane, node, 1)
    own_plane.admin.delete(f"{NODES}/{node}")
    text = run(own_plane.kubeconfig, "history", node).stdout
    assert "alice asked" in text and "The node no longer exists." in text
    own_plane.create_node(name=node)
    assert "(an earlier node of this name)" in run(own_plane.kubeconfig, "history", node).stdout


def test_with_nothing_installed_it_names_each_labels_manager_and_only_a_limit_for_when(plane):
    node = plane.create_node({"nvidia.com/gpu.count": "8", "pool": "a"})
    plane.run("kubectl", "label", "node", node, f"{PLUGIN}=false")
    manifest = f"{{apiVersion: v1, kind: Node, metadata: {{name: {node}, labels: {{{MODE}: 'on'}}}}}}"
    for manager in ("flux", "terraform"):
        plane.run("kubectl", "apply", "--server-side", f"--field-manager={manager}", "-f-", stdin=manifest)

    def setters():
        history = in_json(plane.kubeconfig, "history", node)
        assert history["events"] == []
        return {label["key"]: label["setBy"] for label in history["labels"]}

    first = setters()
    assert [(key, sorted(each["manager"] for each in found)) for key, found in first.items()] == [
        (MODE, ["flux", "terraform"]),
        (PLUGIN, ["kubectl-label"]),
        ("nvidia.com/gpu.count", ["gpuwarden"]),
    ]
    time.sleep(1.1)
    plane.run("kubectl", "label", "node", node, "unrelated=yes")
    then, now = (datetime.fromisoformat(each[PLUGIN][0]["noLaterThan"]) for each in (first, setters()))
    assert now > then
    text = run(plane.kubeconfig, "history", node).stdout
    assert "No later than" in text and "so the label may be older" in text and "There are none." in text

    plane.admin.patch(f"{NODES}/{node}", {"metadata": {"managedFields": [{}]}})
    assert setters()[PLUGIN] == []
    assert "not recorded" in run(plane.kubeconfig, "history", node).stdout


def test_without_the_right_to_read_events_it_says_so_and_shows_the_labels(plane):
    node = plane.create_node({PLUGIN: "false"})
    result = run(plane.service_account("gpuwarden-dev", "no-events"), "history", node)
    assert result.exit_code == 0 and PLUGIN in result.stdout
    assert "They cannot be read: events is forbidden" in result.stdout


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nowhere", 'there is no node "nowhere"'),
        ("", "is no node's name"),
        ("a,b=/..\n", "is no node's name"),
    ],
)
def test_a_wrong_name_is_one_line(plane, name, cause):
    result = run(plane.kubeconfig, "history", name)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1) and cause in result.stderr


def change(webhook, node):
    review = node_review("alice", {}, {DCGM: "false"}, node)
    assert webhook.post("/validate/nodes", review).json()["response"]["allowed"]


def test_with_events_off_a_change_is_still_logged(plane, tmp_path):
    node = plane.create_node()
    with Webhook(
        tmp_path, plane.pki, {"recording": {"events": False}}, kubeconfig=plane.kubeconfig
    ) as webhook:
        change(webhook, real_node(plane, node))
        webhook.shut_down()
        assert len(changes_logged(webhook, node)) == 1
    assert events(plane, node) == []


def test_a_forbidden_event_waits_for_its_right_and_its_cause_is_logged_once(plane, tmp_path):
    account = plane.service_account("gpuwarden-dev", "late-events", [READ_NODES])
    with Webhook(tmp_path, plane.pki, kubeconfig=account) as webhook:
        for _ in range(3):
            change(webhook, real_node(plane, plane.create_node()))
        wait_until(lambda: "cannot record an Event" in webhook.process.output(), "the refusal")
        plane.service_account(
            "gpuwarden-dev",
            "late-events",
            [{"apiGroups": [""], "resources": ["events"], "verbs": ["create"]}],
        )
        wait_until(lambda: webhook.metric("gpuwarden_events_total", result="sent") == 3, "three Events")
        assert webhook.process.output().count("cannot record an Event") == 1


def test_writes_in_an_outage_are_answered_at_once_and_all_recorded_after_it(plane, tmp_path):
    nodes = [real_node(plane, plane.create_node()) for _ in range(12)]
    plane.service_account("gpuwarden-dev", "prover", [READ_NODES])
    with ApiRelay(plane) as relay:
        kubeconfig = plane.write_kubeconfig({"token": plane.token("gpuwarden-dev", "prover")}, relay.url)
        with Webhook(tmp_path, plane.pki, {"recording": {"events": False}}, kubeconfig=kubeconfig) as webhook:
            relay.holding = True
            for number in range(1200):
                review = node_review(f"user-{number}", {}, {DCGM: "false"}, nodes[number % 12])
                assert webhook.post("/validate/nodes", review).status == 200
            assert "asked to change" not in webhook.process.output()
            relay.holding = False
            wait_until(lambda: webhook.process.output().count("asked to change") == 1200, "every write")
