"""`gpuwarden serve` under gunicorn over TLS, with no API server."""

import http.client
import io
import json
import os
import resource
import select
import signal
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest
from werkzeug.exceptions import BadRequest, TooManyRequests

from dev.pki import Pki
from dev.processes import wait_until
from dev.reviews import account_user, node_review
from dev.tools import own_command
from dev.webhook import Webhook
from tests.support.children import children_run_first, constant
from webhook.body import with_body

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
ROUTES = ["/mutate/nodes", "/validate/nodes", "/mutate/pods"]
STALE = node_review(account_user("gpu-operator"), {PLUGIN: "false"}, {PLUGIN: "true"})


@pytest.fixture(scope="module")
def webhook(tmp_path_factory):
    """Its deadline for a client is far off, so that no test races it."""
    folder = tmp_path_factory.mktemp("server")
    with ExitStack() as stack:
        with children_run_first(constant("webhook.worker._DEADLINE_SECONDS", 600)):
            running = stack.enter_context(
                Webhook(folder, Pki(folder), {"rules": {"manager-opt-out": "warn"}})
            )
        yield running


def worker(webhook):
    return psutil.Process(webhook.process.pid).children()[0]


@pytest.fixture
def unharmed(webhook):
    before = worker(webhook)
    yield
    assert webhook.post("/mutate/nodes", STALE).json()["response"]["status"]["code"] == 409
    assert worker(webhook) == before
    assert not [line for line in webhook.log_lines() if "exception" in line]


def connect(webhook, sending=b"", *, tls=True):
    connection = socket.create_connection(("127.0.0.1", webhook.port), timeout=30)
    if tls:
        connection = webhook.tls.wrap_socket(connection, server_hostname="127.0.0.1")
    connection.sendall(sending)
    return connection


def head(route, header):
    return f"POST {route} HTTP/1.1\r\nHost: gpuwarden\r\n{header}\r\n\r\n".encode()


def read_answer(connection):
    with connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response.status, response.read().decode()


def is_open(connection):
    readable = select.poll()
    readable.register(connection, select.POLLIN)
    return not readable.poll(0)


def test_it_is_healthy_and_ready_without_an_api_server(webhook):
    assert [webhook.http.request("GET", webhook.url + path).status for path in ("/healthz", "/readyz")] == [
        200,
        200,
    ]


def test_unknown_fields_and_a_node_without_labels_are_fine(webhook):
    review = node_review(account_user("gpu-operator"), {}, {}) | {"future": [1]}
    assert webhook.post("/mutate/nodes", review).json() == {
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "response": {"uid": "5f0c7f0e-6d55-4f0b-9d0a-3c1f6f1a2b3c", "allowed": True},
    }


def test_one_log_line_says_what_enforce_would_have_done(webhook):
    before = len(webhook.log_lines())
    webhook.post(
        "/mutate/nodes", node_review(account_user("nvidia-driver"), {PLUGIN: "false"}, {PLUGIN: "true"})
    )
    (line,) = [line for line in webhook.log_lines()[before:] if "writer" in line]
    assert (line["message"], line["node"], line["writer"]) == ("warned", "gpu-1", "driver-manager")
    expected = {
        "rule": "manager-opt-out",
        "ifEnforced": "repaired",
        "key": PLUGIN,
        "live": "false",
        "sent": "true",
    }
    assert expected.items() <= line["findings"][0].items()


def test_metrics_count_every_review_on_every_connection(webhook):
    def counts():
        return [
            webhook.metric("gpuwarden_reviews_total", writer="operator", outcome="denied"),
            webhook.metric("gpuwarden_rule_reviews_total", rule="operator-stale-overwrite", outcome="denied"),
            webhook.metric("gpuwarden_review_duration_seconds_count", hook="/mutate/nodes"),
        ]

    before = counts()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: webhook.post("/mutate/nodes", STALE), range(80)))
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [80, 80, 80]


def test_the_series_of_doctors_probe_starts_at_zero(webhook):
    series = 'gpuwarden_rule_reviews_total{outcome="denied",rule="doctor-probe",writer="doctor"} 0.0'
    assert series in webhook.http.request("GET", f"{webhook.url}/metrics").data.decode().splitlines()


def test_users_text_neither_forges_a_line_nor_grows_the_metrics(webhook):
    def series_after(numbers):
        for number in numbers:
            text = f'\n{{"message": "forged"}}\x1b[2J\x9b\x7f\u2028{number}'
            webhook.post("/validate/nodes", node_review(text, {}, {PLUGIN: text}))
            webhook.post(
                "/mutate/nodes", node_review(account_user("gpu-operator"), {PLUGIN: "a"}, {PLUGIN: text})
            )
            webhook.post(f"/{number}", b"")
        return webhook.http.request("GET", f"{webhook.url}/metrics").data.count(b"\n")

    assert series_after(range(2)) == series_after(range(2, 30))
    assert "forged" not in {line["message"] for line in webhook.log_lines()}
    assert "forged" in webhook.process.output()
    assert webhook.process.output().replace("\n", "").isprintable()


BAD_BODIES = {
    "empty": (b"", 400, "empty"),
    "not JSON": (b"hello", 400, "not JSON"),
    "not UTF-8": (json.dumps(STALE).encode()[:-1] + b', "x": "\xff"}', 400, "not UTF-8"),
    "wrong shape": (b"[]", 400, "not an AdmissionReview"),
    "wrong type": (json.dumps(STALE).replace('"false"', "false").encode(), 400, "metadata.labels"),
    "wrong kind": (json.dumps(STALE).replace('"Node"', '"Secret"').encode(), 400, 'not of "Secret"'),
    "no old object": (json.dumps(STALE).replace("oldObject", "x").encode(), 400, "needs `request.oldObject`"),
    "no object": (json.dumps(STALE).replace('"object"', '"x"').encode(), 400, "needs `request.object`"),
    "more labels than etcd holds": (
        json.dumps(node_review("a", {}, dict.fromkeys(map(str, range(200_001)), ""))).encode(),
        400,
        "length <= 200000",
    ),
    "too many objects": (
        json.dumps(STALE | {"x": [{"a": 1}] * 200_000}).encode(),
        400,
        "200000 JSON objects",
    ),
    "half": (json.dumps(STALE).encode()[:300], 400, "truncated"),
    "deep": (b'{"x":' + b"[" * 100_000 + b"]" * 100_000 + b"}", 400, "nested too deeply"),
    "20 MiB": (b" " * 20 * 2**20, 413, "limit of 19 MiB"),
}


@pytest.mark.usefixtures("unharmed")
@pytest.mark.parametrize("route", ROUTES)
class TestBadInput:
    @pytest.mark.parametrize("name", BAD_BODIES)
    def test_a_bad_body(self, webhook, route, name):
        body, status, cause = BAD_BODIES[name]
        answer = read_answer(connect(webhook, head(route, f"Content-Length: {len(body)}") + body))
        assert answer[0] == status
        assert cause in json.loads(answer[1])["error"]

    def test_a_body_that_stops_coming(self, webhook, route):
        status, text = read_answer(connect(webhook, head(route, "Content-Length: 900") + b'{"kind"'))
        assert status == 408
        assert "cut short" in text

    def test_chunks_past_the_limit(self, webhook, route):
        chunks = (b"100000\r\n" + b" " * 2**20 + b"\r\n") * 20 + b"0\r\n\r\n"
        assert read_answer(connect(webhook, head(route, "Transfer-Encoding: chunked") + chunks))[0] == 413

    def test_broken_chunks(self, webhook, route):
        status, text = read_answer(connect(webhook, head(route, "Transfer-Encoding: chunked") + b"zz\r\n"))
        assert status == 400
        assert "badly framed" in text


def reading(sent, declared, use=len):
    return with_body({"CONTENT_LENGTH": str(declared), "wsgi.input": io.BytesIO(bytes(sent))}, use)


def test_only_a_body_that_really_is_large_waits_for_its_turn():
    def meanwhile(large):
        with pytest.raises(BadRequest, match="cut short at 900 of 1048576 bytes"):
            reading(900, 2**20)
        with pytest.raises(TooManyRequests):
            reading(2**20, 2**20)
        return len(large), reading(900, 900)

    assert reading(2**20, 2**20, meanwhile) == (2**20, 900)


def status_unless_cut_off(webhook, request):
    """A refused client that is still sending after 2 s is cut off, as it may be on a busy machine."""
    with suppress(ConnectionError, ssl.SSLError):
        return read_answer(connect(webhook, request))[0]


@pytest.mark.usefixtures("unharmed")
def test_the_largest_review_passes_and_many_fit_under_a_memory_cap(webhook):
    # 1.5 MiB of a character that the API server's JSON spells in six bytes, in both objects.
    node = {"metadata": {"name": "big"}, "status": {"x": "<" * (3 * 2**19)}}
    body = json.dumps(node_review("a", {}, {}, node)).replace("<", "\\u003c").encode()
    before = worker(webhook).memory_info().rss
    assert webhook.post("/mutate/nodes", body).status == 200
    with ThreadPoolExecutor(20) as pool:
        request = head("/mutate/nodes", f"Content-Length: {len(body)}") + body
        statuses = set(pool.map(lambda _: status_unless_cut_off(webhook, request), range(20)))
    assert 200 in statuses and statuses <= {200, 408, 429, None}
    with open(f"/proc/{worker(webhook).pid}/status") as status:  # noqa: PTH123
        peak_kib = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    assert peak_kib < 200 * 1024
    wait_until(lambda: worker(webhook).memory_info().rss < before + 50 * 2**20, "the memory to be given back")


STALLS = {
    "headers": {"sending": b"POST /mutate/nodes HTTP/1.1\r\nHo"},
    "handshake": {"sending": b"\x16\x03\x01", "tls": False},
    "silent": {"tls": False},
}


@pytest.mark.usefixtures("unharmed")
def test_a_review_is_answered_while_stalled_clients_are_still_connected(webhook):
    with ExitStack() as stack:
        stalled = [stack.enter_context(connect(webhook, **how)) for how in STALLS.values() for _ in range(50)]
        for _ in range(50):
            stack.enter_context(connect(webhook, head("/mutate/nodes", "Content-Length: 900") + b"{"))
        body = json.dumps(STALE).encode()
        assert (
            read_answer(connect(webhook, head("/mutate/nodes", f"Content-Length: {len(body)}") + body))[0]
            == 200
        )
        assert is_open(stalled[-1])


def test_a_stalled_client_is_dropped_at_its_deadline(tmp_path):
    with (
        children_run_first(constant("webhook.worker._DEADLINE_SECONDS", 2)),
        Webhook(tmp_path, Pki(tmp_path)) as hasty,
    ):
        stalled = [connect(hasty, **how) for how in STALLS.values()]
        for connection in stalled:
            with connection:
                assert connection.recv(1) == b""


@pytest.mark.usefixtures("unharmed")
def test_more_stalled_clients_than_threads_make_room(webhook):
    with ExitStack() as stack:
        stalled = [stack.enter_context(connect(webhook, **STALLS["handshake"])) for _ in range(300)]
        assert read_answer(connect(webhook, b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n")) == (200, "ok\n")
        assert is_open(stalled[-1])


@pytest.mark.usefixtures("unharmed")
def test_more_silent_clients_than_connections_make_room_and_leave_nothing_behind(webhook):
    with ExitStack() as stack:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        silent = [stack.enter_context(connect(webhook, tls=False)) for _ in range(1100)]
        assert read_answer(connect(webhook, b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n")) == (200, "ok\n")
        assert (is_open(silent[0]), is_open(silent[500])) == (False, True)
    wait_until(lambda: worker(webhook).num_fds() < 30, "the connections to be closed")


@pytest.mark.usefixtures("unharmed")
def test_plain_http_is_dropped_with_a_log_line(webhook):
    with pytest.raises(ConnectionError):
        read_answer(connect(webhook, b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n", tls=False))
    wait_until(lambda: "http request" in webhook.process.output(), "the log line")


def test_a_killed_worker_is_replaced_and_sigterm_ends_the_server(tmp_path):
    with Webhook(tmp_path, Pki(tmp_path)) as own:
        worker(own).kill()
        wait_until(own.is_ready, "a new worker")
        own.process.popen.terminate()
        assert own.process.popen.wait(60) == 0


BREAKABLE = """#!{python}
import pathlib, threading
from certs.files import FileCertificates
from gpuwarden.cli import main

def reload(self, now):
    fault = pathlib.Path(__file__).with_name("fault")
    if fault.exists() and threading.current_thread() is not threading.main_thread():
        if fault.read_text() == "once":
            fault.unlink()
        raise RuntimeError("a bug")

FileCertificates.reload = reload
main()
"""


def test_a_task_that_ends_gets_a_new_worker_and_one_that_keeps_ending_ends_the_server(tmp_path):
    command = tmp_path / "breakable"
    command.write_text(BREAKABLE.format(python=sys.executable))
    command.chmod(0o700)
    with Webhook(tmp_path, Pki(tmp_path), command=command) as own:
        first = worker(own)
        (tmp_path / "new").write_text("once")
        (tmp_path / "new").rename(tmp_path / "fault")
        first.wait(60)
        assert own.post("/mutate/nodes", STALE).json()["response"]["status"]["code"] == 409
        (tmp_path / "fault").write_text("always")
        assert own.process.popen.wait(120) == 1
        broken = [line["task"] for line in own.log_lines() if "a bug" in line.get("exception", "")]
        assert broken == ["certificate-files"] * 5
        assert "the worker ended 5 times within 300 s" in own.process.output()


def test_ctrl_c_does_not_wait_for_a_stalled_client(tmp_path):
    with Webhook(tmp_path, Pki(tmp_path)) as own, connect(own, **STALLS["headers"]):
        os.killpg(own.process.pid, signal.SIGINT)
        assert own.process.popen.wait(60) == 0
    assert [line for line in own.log_lines() if line["level"] == "error"] == []


def failure_to_start(folder, *flags):
    pair = Pki(folder).server()
    command = [own_command("gpuwarden"), "serve", f"--tls-cert={pair.cert}", f"--tls-key={pair.key}", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    return done.stderr


def test_a_mistyped_rule_stops_the_start(tmp_path):
    (tmp_path / "config").write_text("rules: {operator-stale-overwrit: warn}")
    stderr = failure_to_start(tmp_path, "--host=127.0.0.1", f"--config={tmp_path / 'config'}")
    assert 'the nearest is "operator-stale-overwrite"' in stderr


@pytest.mark.parametrize(("host", "cause"), [("127.0.0.1", "already in use"), ("é..", "hostname")])
def test_an_address_that_cannot_be_used_stops_the_start_in_one_line(webhook, tmp_path, host, cause):
    (line,) = failure_to_start(tmp_path, f"--host={host}", f"--port={webhook.port}").splitlines()
    assert line.startswith(f"Error: cannot listen on {host} port {webhook.port}: ")
    assert cause in line


@pytest.mark.parametrize(("path", "status"), [("/mutate/nodes", 405), ("/nowhere", 404)])
def test_a_wrong_method_or_path_is_refused_in_json(webhook, path, status):
    response = webhook.http.request("GET", webhook.url + path)
    assert (response.status, list(response.json())) == (status, ["error"])
