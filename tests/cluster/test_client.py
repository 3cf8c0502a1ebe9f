"""Requests, lists and watches against a server that is busy, forgets versions, and holds large objects."""

import itertools
import socket
import ssl
import threading
import time
import tracemalloc
from contextlib import ExitStack, suppress
from functools import partial

import pytest
import urllib3

from dev.control_plane import NODES, ControlPlane
from dev.processes import free_port, wait_until
from kubeio.client import Client
from kubeio.errors import ApiError, UnreachableError
from kubeio.events import NODE_EVENTS, EventQueue, node_event
from kubeio.updates import KeptChangingError, patch_locked, update_locked
from kubeio.watch import Changed, Deleted, Interrupted, Listed, list_and_watch
from tests.support.api_relay import ApiRelay
from tests.support.operands import unique

FLOW_CONTROL = "/apis/flowcontrol.apiserver.k8s.io/v1"
ALL_ON_MAPS = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["*"]}


@pytest.fixture(scope="module")
def plane():
    """The watch cache would go on serving a version that etcd has forgotten."""
    with ControlPlane("--watch-cache=false") as own:
        yield own


def new_maps(plane, names=(), data=None, namespace=None):
    plane.ensure_account(namespace := namespace or unique("maps"))
    path = f"/api/v1/namespaces/{namespace}/configmaps"
    for name in names:
        plane.admin.create(path, {"metadata": {"name": name}, "data": data or {}})
    return path


def names(items):
    return [item["metadata"]["name"] for item in items]


def in_thread_only(monkeypatch, sleep):
    """The relay and pytest have threads of their own, which must go on sleeping."""
    own, real = threading.current_thread(), time.sleep
    monkeypatch.setattr(time, "sleep", lambda s: (sleep if threading.current_thread() is own else real)(s))


@pytest.fixture
def crowded(plane):
    """A kubeconfig whose priority level has one seat, its path, and a context that occupies the seat."""
    name = unique("crowded")
    kubeconfig, path = plane.service_account(name, name, [ALL_ON_MAPS]), new_maps(plane, namespace=name)
    limited = {"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}}
    level = {"metadata": {"name": name}, "spec": {"type": "Limited", "limited": limited}}
    plane.admin.create(f"{FLOW_CONTROL}/prioritylevelconfigurations", level)
    rule = {
        "subjects": [{"kind": "ServiceAccount", "serviceAccount": {"namespace": name, "name": name}}],
        "resourceRules": [{**ALL_ON_MAPS, "namespaces": ["*"]}],
    }
    spec = {"priorityLevelConfiguration": {"name": name}, "matchingPrecedence": 2, "rules": [rule]}
    schema = plane.admin.create(f"{FLOW_CONTROL}/flowschemas", {"metadata": {"name": name}, "spec": spec})
    client = Client(str(kubeconfig), timeout=600)
    wait_until(
        lambda: (
            client.request("GET", path).headers["X-Kubernetes-PF-FlowSchema-UID"] == schema["metadata"]["uid"]
        ),
        "the flow schema",
    )
    head = f"POST {path} HTTP/1.1\r\nHost: api\r\nAuthorization: Bearer {plane.token(name, name)}\r\n"

    with ExitStack() as seat:

        def is_full():
            """A write whose body never comes holds the seat."""
            plain = socket.create_connection(("127.0.0.1", plane.port))
            tls = ssl.create_default_context(cafile=plane.pki.ca).wrap_socket(
                plain, server_hostname="localhost"
            )
            seat.enter_context(tls).sendall(f"{head}Content-Length: 9\r\n\r\n".encode())
            try:
                client.with_timeout(0.9).get(path)
            except UnreachableError:
                return False
            except ApiError as error:
                return error.status == 429
            return False

        wait_until(is_full, "the seat to be taken")
        yield client, path, seat.close


def test_a_429_is_sent_again_when_the_server_says(crowded, monkeypatch):
    client, path, make_room = crowded
    pauses, sleep = [], time.sleep
    in_thread_only(monkeypatch, lambda seconds: (pauses.append(seconds), make_room(), sleep(0.2)))
    assert client.create(path, {"metadata": {"name": "a"}})["metadata"]["name"] == "a"
    assert pauses[0] >= 1


def test_a_wait_that_would_pass_the_timeout_is_not_begun(crowded, monkeypatch):
    client, path, _ = crowded
    in_thread_only(monkeypatch, lambda _: pytest.fail("it waited"))

    def refusal():
        with suppress(UnreachableError), pytest.raises(ApiError, match=rf"429 .*GET {path}\)$") as raised:
            client.with_timeout(1).get(path)
        return raised.value if raised.type is ApiError else None

    assert wait_until(refusal, "an answer within the timeout").retry_after >= 1


def test_a_watch_gives_up_after_ten_tries_and_then_waits_as_asked(crowded, monkeypatch):
    client, path, make_room = crowded
    pauses, sleep = [], time.sleep
    in_thread_only(monkeypatch, pauses.append)
    events = list_and_watch(client, path)
    assert (next(events).error.status, len(pauses)) == (429, 9)
    make_room()
    in_thread_only(monkeypatch, lambda seconds: (pauses.append(seconds), sleep(0.2)))
    assert next(events) == Listed([])
    assert pauses[9] >= 1


def test_a_failed_request_is_named(plane):
    with pytest.raises(ApiError, match=r"404 .*GET /apis/nvidia.com/v1/clusterpolicies\)$"):
        list(plane.admin.items("/apis/nvidia.com/v1/clusterpolicies"))
    nowhere = Client(str(plane.write_kubeconfig({}, f"https://127.0.0.1:{free_port()}")))
    with pytest.raises(UnreachableError, match=r"\(DELETE /api/v1/nodes/a\)$"):
        nowhere.delete(f"{NODES}/a")


def compact(plane, path):
    """etcd forgets every version before the present one."""
    changed = plane.admin.patch(f"{path}/a", {"data": {"at": unique("now")}})
    body = {"revision": changed["metadata"]["resourceVersion"], "physical": True}
    assert urllib3.request("POST", f"{plane.etcd_url}/v3/kv/compaction", json=body, timeout=60).status == 200


def test_a_list_whose_version_expires_at_every_page_has_no_duplicate_and_no_gap(plane):
    path, seen = new_maps(plane, "abcdefghi"), []
    for page in plane.admin.pages(path, limit=2):
        if not seen:
            plane.admin.delete(f"{path}/b")
            plane.admin.create(path, {"metadata": {"name": "z"}})
        seen += names(page["items"])
        compact(plane, path)
    assert "".join(seen) == "abcdefghiz"


def test_a_watchs_list_starts_again_rather_than_mix_two_versions(plane):
    path = new_maps(plane, "abc")
    client, expiries = Client(str(plane.kubeconfig)), iter([True])
    client.pages = partial(client.pages, limit=2)

    def keep(item):
        if names([item]) == ["b"] and next(expiries, False):
            plane.admin.delete(f"{path}/b")
            compact(plane, path)
        return item

    events = list_and_watch(client, path, keep=keep)
    assert next(events).error.status == 410
    assert names(next(events).items) == ["a", "c"]


def test_a_large_answer_comes_compressed_unless_the_kubeconfig_says_no(plane):
    path = new_maps(plane, "a", {"text": "é" * 200_000})
    response = plane.admin.request("GET", path)
    assert response.headers["Content-Encoding"] == "gzip"
    assert [item["data"] for item in plane.admin.items(path)] == [{"text": "é" * 200_000}]
    plain = plane.user("admin")
    plain.write_text(plain.read_text().replace('"server"', '"disable-compression": true, "server"'))
    assert "Content-Encoding" not in Client(str(plain)).request("GET", path).headers


def test_a_list_of_large_objects_is_never_in_memory_whole(plane):
    namespace = unique("large")
    path = new_maps(plane, (f"large-{n}" for n in range(60)), {"text": "x" * 900_000}, namespace)
    tracemalloc.start()
    try:
        listed = next(list_and_watch(plane.admin, path, keep=lambda item: {"metadata": item["metadata"]}))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sorted(names(listed.items)) == sorted(f"large-{n}" for n in range(60))
    assert peak < 40 * 2**20, "the list holds 52 MiB"


def picky(item):
    if "odd" in item.get("data", {}):
        raise OverflowError("1e1002")
    return item


def test_an_odd_object_costs_only_itself(plane, caplog):
    path = new_maps(plane, "ac")

    def write(name, **data):
        plane.admin.patch(f"{path}/{name}", {"data": data})

    plane.admin.create(path, {"metadata": {"name": "b"}, "data": {"odd": "1"}})
    events = list_and_watch(plane.admin, path, keep=picky)
    assert names(next(events).items) == ["a", "c"]
    write("b", odd="2")
    plane.admin.create(path, {"metadata": {"name": "d"}, "data": {"odd": "1"}})
    plane.admin.delete(f"{path}/d")
    write("a", odd="1")
    write("b", odd=None)
    write("c", fine="1")
    seen = [(type(event), *names([event.item])) for event in itertools.islice(events, 3)]
    assert seen == [(Deleted, "a"), (Changed, "b"), (Changed, "c")]
    logged = [record.object[-1] for record in caplog.records if getattr(record, "path", "") == path]
    assert logged == ["b", "d", "a"]


def test_an_object_that_turns_odd_is_dropped_by_a_new_list_if_its_name_alone_will_not_do(plane):
    path = new_maps(plane, "ab", {"needed": "1"})
    events = list_and_watch(plane.admin, path, keep=lambda item: item["data"]["needed"] and item)
    next(events)
    plane.admin.patch(f"{path}/a", {"data": {"needed": None}})
    assert isinstance(next(events), Interrupted)
    assert names(next(events).items) == ["b"]


def test_a_locked_update_plans_again_after_a_conflict(plane):
    node = plane.create_node({"count": "1"})
    stale = plane.admin.get(f"{NODES}/{node}")
    plane.set_labels(node, {"count": "5"})

    def increment(current):
        return {"metadata": {"labels": {"count": str(int(current["metadata"]["labels"]["count"]) + 1)}}}

    version = stale["metadata"]["resourceVersion"]
    assert patch_locked(plane.admin, f"{NODES}/{node}", version, increment(stale)) is None
    stored = update_locked(plane.admin, f"{NODES}/{node}", increment, known=stale)
    assert stored["metadata"]["labels"] == plane.labels(node) == {"count": "6"}
    assert update_locked(plane.admin, f"{NODES}/{node}", lambda _: None) is None
    plane.admin.delete(f"{NODES}/{node}")
    assert update_locked(plane.admin, f"{NODES}/{node}", increment, known=stored) is None


def test_a_locked_update_that_always_loses_says_so(plane):
    node = plane.create_node()

    def overtaken(_):
        plane.set_labels(node, {"rival": unique("write")})
        return {"metadata": {"labels": {"ours": "1"}}}

    with pytest.raises(KeptChangingError, match=f"^{node} keeps changing"):
        update_locked(plane.admin, f"{NODES}/{node}", overtaken)
    assert "ours" not in plane.labels(node)


def test_events_wait_out_an_outage_and_a_refused_one_holds_up_no_other(plane):
    node = unique("node")
    with ApiRelay(plane) as relay:
        rights = [{"apiGroups": [""], "resources": ["events"], "verbs": ["create"]}]
        plane.service_account("events", node, rights)
        kubeconfig = plane.write_kubeconfig({"token": plane.token("events", node)}, relay.url)
        queue = EventQueue(Client(str(kubeconfig), timeout=2), most_waiting=3)
        events = [node_event({"component": "c"}, node, "u", why, "x" * 2000, warning=True) for why in "ABCD"]
        events[2]["metadata"]["namespace"] = "elsewhere"
        for event in events:
            queue.add(event)
        relay.holding = True
        queue.send()
        relay.holding = False

        def stored():
            queue.send()
            found = list(plane.admin.items(NODE_EVENTS, {"fieldSelector": f"involvedObject.name={node}"}))
            return len(found) > 1 and [(each["reason"], len(each["message"])) for each in found]

        assert wait_until(stored, "the Events") == [("B", 1024), ("D", 1024)]
