import itertools
import re
import sys
import threading
import time

import pytest

from dev.pod_parts import READ_NODES
from dev.processes import free_port, wait_until
from kubeio.client import Client
from kubeio.watch import Changed, Interrupted, Listed, list_and_watch
from nodeagent.node_watch import Follower, follow_node
from tests.support.api_relay import ApiRelay
from tests.support.operands import PluginPod, parked_afterwards, reader_token, unique

NODES = "/api/v1/nodes"


@pytest.fixture(scope="module")
def plane(own_plane):
    return own_plane


@pytest.fixture
def relay(plane):
    with ApiRelay(plane) as relay:
        yield relay


@pytest.fixture
def relayed(plane, relay):
    kubeconfig = plane.write_kubeconfig({"token": reader_token(plane)}, relay.url)
    with parked_afterwards(Client(str(kubeconfig))) as client:
        yield client


def watching(client, node, **options):
    return list_and_watch(client, NODES, {"fieldSelector": f"metadata.name={node}"}, **options)


def step(node):
    return node["metadata"].get("labels", {}).get("step")


def listed_step(events):
    return step(next(event for event in events if isinstance(event, Listed)).items[0])


def test_no_change_is_lost_between_the_list_and_the_watch(plane):
    node, other = plane.create_node(), plane.create_node()
    states = follow_node(plane.admin, node)
    assert step(next(states)) is None
    for value in "123":
        plane.set_labels(other, {"step": f"other-{value}"})
        plane.set_labels(node, {"step": value})
    assert [step(next(states)) for _ in range(3)] == ["1", "2", "3"]


def test_a_missing_or_deleted_node_is_none(plane):
    name = unique("node")
    states = follow_node(plane.admin, name)
    assert next(states) is None
    plane.create_node({"step": "1"}, name)
    assert step(next(states)) == "1"
    plane.admin.delete(f"{NODES}/{name}")
    assert next(states) is None
    plane.create_node({"step": "2"}, name)
    assert step(next(states)) == "2"


def test_a_watch_that_the_server_ends_is_renewed_without_a_list(plane, relay, relayed):
    node = plane.create_node()
    events = watching(relayed, node, renew_after=1, metadata_only=True)
    next(events)
    plane.set_labels(node, {"step": "1"})
    assert step(next(events).item) == "1"

    def change_later():
        wait_until(lambda: len(relay.watches()) >= 2, "a second watch")
        plane.set_labels(node, {"step": "2"})

    threading.Thread(target=change_later).start()
    event = next(events)
    assert isinstance(event, Changed) and step(event.item) == "2"
    assert "status" not in event.item
    assert len(relay.requests) - len(relay.watches()) == 1
    assert relay.connections == 1, "a TLS handshake costs the API server more than the watch"


def test_a_watch_is_renewed_neither_too_often_for_a_fleet_nor_too_late(plane, relay, relayed):
    Follower(relayed, NODES, plane.create_node(), threading.Event())
    [request] = wait_until(relay.watches, "the watch")
    assert 300 <= int(re.search(r"timeoutSeconds=(\d+)", request)[1]) <= 400


def test_a_watch_waits_longer_than_a_bookmark_takes_and_less_than_90_s(plane, monkeypatch):
    silences, client = [], Client(str(plane.kubeconfig))
    lines = client.lines
    monkeypatch.setattr(client, "lines", lambda *a, **k: silences.append(k["silence"]) or lines(*a, **k))
    node = plane.create_node()
    states = follow_node(client, node)
    next(states)
    plane.set_labels(node, {"step": "1"})
    next(states)
    assert 65 < silences[0] <= 82


@pytest.mark.parametrize("fault", [ApiRelay.silence, ApiRelay.cut])
def test_a_steady_watch_that_is_cut_off_is_resumed_without_a_list(plane, relay, relayed, monkeypatch, fault):
    monkeypatch.setattr("kubeio.watch._STEADY_AFTER", 0.5)
    monkeypatch.setattr("kubeio.watch._LONGEST_SILENCE", 4)
    node = plane.create_node()
    events = watching(relayed, node)
    next(events)
    plane.set_labels(node, {"step": "1"})
    assert step(next(events).item) == "1"
    time.sleep(0.6)
    fault(relay)
    wait_until(lambda: fault is ApiRelay.silence or relay.is_idle(), "the connection to close")
    plane.set_labels(node, {"step": "2"})
    assert step(next(events).item) == "2"
    assert (len(relay.requests), len(relay.watches()), relay.connections) == (3, 2, 2)


def test_nodes_that_lose_their_server_together_come_back_apart(plane, relay, relayed, monkeypatch):
    monkeypatch.setattr("kubeio.watch._STEADY_AFTER", 0.5)
    node = plane.create_node()
    fleet = [follow_node(relayed, node) for _ in range(20)]
    for states in fleet:
        next(states)
    plane.set_labels(node, {"step": "1"})
    assert {step(next(states)) for states in fleet} == {"1"}
    time.sleep(0.6)
    relay.cut()
    wait_until(relay.is_idle, "the connections to close")
    plane.set_labels(node, {"step": "2"})
    delays, own_thread, sleep = [], threading.current_thread(), time.sleep
    monkeypatch.setattr(
        time, "sleep", lambda s: delays.append(s) if threading.current_thread() is own_thread else sleep(s)
    )
    assert {step(next(states)) for states in fleet} == {"2"}
    assert len(set(delays)) == 20 and max(delays) <= 4 and max(delays) - min(delays) > 1


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'"type":', b'"type"!'), (b'"type":', b'"typ\xff":'), (b'"object":', b'"abject":')],
)
def test_a_malformed_line_loses_no_change(plane, relay, relayed, old, new):
    node = plane.create_node()
    events = watching(relayed, node)
    next(events)
    relay.garble_once(old, new)
    plane.set_labels(node, {"step": "1"})
    assert "malformed watch event" in str(next(events).error)
    assert listed_step(events) == "1"


def test_a_malformed_list_is_not_a_missing_node(plane, relay, relayed):
    node = plane.create_node({"step": "1"})
    relay.garble_once(b'"items":', b'"atoms":')
    assert step(next(follow_node(relayed, node))) == "1"
    assert len(relay.requests) == 2


@pytest.mark.parametrize(
    ("fault", "renew_after"),
    [
        (ApiRelay.silence, 1),
        (ApiRelay.cut, 3600),
        pytest.param(ApiRelay.vanish, 3600, marks=pytest.mark.skipif(sys.platform != "linux", reason="BPF")),
    ],
)
def test_a_dead_connection_is_replaced(plane, relay, relayed, fault, renew_after):
    node = plane.create_node()
    events = watching(relayed, node, renew_after=renew_after)
    next(events)
    plane.set_labels(node, {"step": "1"})
    assert step(next(events).item) == "1"
    fault(relay)
    plane.set_labels(node, {"step": "2"})
    states = (event for event in events if not isinstance(event, Interrupted))
    event = next(states)
    assert step(event.items[0] if isinstance(event, Listed) else event.item) == "2"


def test_a_rotated_token_file_is_read_again(plane, tmp_path):
    token_file = tmp_path / "token"
    old = unique("old")
    plane.service_account("operands", old, [READ_NODES])
    token_file.write_text(plane.token("operands", old))
    client = Client(str(plane.write_kubeconfig({"tokenFile": str(token_file)})))
    # Not used before, because the server remembers a good token for 10 s.
    plane.admin.delete(f"/api/v1/namespaces/operands/serviceaccounts/{old}")
    events = watching(client, plane.create_node({"step": "1"}))
    assert "refused the credentials (401)" in str(next(events).error)
    token_file.write_text(reader_token(plane) + "\n")
    assert listed_step(events) == "1"


@pytest.mark.parametrize(("granted", "missing"), [("watch", "list"), ("list", "watch")])
def test_a_403_names_the_permission_once(plane, caplog, granted, missing):
    client = Client(
        str(plane.service_account("operands", unique("half"), [{**READ_NODES, "verbs": [granted]}]))
    )
    node = plane.create_node()
    failures = (event.error for event in watching(client, node) if isinstance(event, Interrupted))
    assert [error.status for error in itertools.islice(failures, 3)] == [403, 403, 403]
    [record] = [record for record in caplog.records if node in getattr(record, "cause", "")]
    assert f'cannot {missing} resource "nodes"' in record.cause


def test_the_backoff_grows_is_jittered_and_leaves_time_to_catch_up(plane, monkeypatch):
    delays, own_thread, sleep = [], threading.current_thread(), time.sleep
    client = Client(str(plane.write_kubeconfig({"token": "t"}, f"https://127.0.0.1:{free_port()}")))
    monkeypatch.setattr(
        time, "sleep", lambda s: delays.append(s) if threading.current_thread() is own_thread else sleep(s)
    )
    events = list(itertools.islice(watching(client, "any"), 30))
    assert all("cannot reach the API server" in str(event.error) for event in events)
    assert delays[0] <= 0.2
    assert all(2 <= delay <= 4 for delay in delays[5:])
    assert len(set(delays[5:])) > 20


def test_a_restart_of_the_server_is_survived_with_a_410_or_a_lost_connection(plane, tmp_path):
    node = plane.create_node()
    events = watching(Client(str(plane.kubeconfig)), node)
    next(events)
    plane.set_labels(node, {"step": "1"})
    plane.set_labels(node, {"step": "2"})
    with PluginPod(plane, tmp_path, plane.kubeconfig) as pod:
        pod.label("a")
        sidecar = pod.sidecar()
        pod.wait_for("a", sidecar)
        plane.stop_apiserver()
        try:
            sidecar.logged("Connection refused")
            latecomer = pod.init(CONFIG_FILE_DST=str(tmp_path / "late"), WAIT_SECONDS="600")
            latecomer.logged("Connection refused")
            assert pod.linked() == "a"
        finally:
            plane.start_apiserver()
        assert (latecomer.exit_code(), (tmp_path / "late").read_text()) == (0, "config a")
        pod.label("b")
        pod.wait_for("b", sidecar)
    # A restarted server has no history from before its start.
    assert next(events).error.status == 410
    assert listed_step(events) == "2"


def test_a_follower_tells_unread_from_missing_and_keeps_the_last_state(plane, relay, relayed):
    name = unique("node")
    relay.holding = True
    follower = Follower(relayed, NODES, name, threading.Event())
    wait_until(lambda: relay.requests, "the list")
    assert (follower.latest.item, follower.latest.missing) == (None, False)
    relay.holding = False
    wait_until(lambda: follower.latest.missing, "the node to be missed")
    plane.create_node({"step": "1"}, name)
    wait_until(lambda: follower.latest.item, "the node")
    relay.holding = True
    relay.cut()
    wait_until(lambda: "cannot follow the node" in follower.latest.problem, "the interruption")
    assert step(follower.latest.item) == "1"
