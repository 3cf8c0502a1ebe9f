"""The agent's port under bad requests and clients that stall."""

import http.client
import importlib.metadata
import re
import select
import socket
import struct
from contextlib import ExitStack

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dev.agent import LocalAgent, agent_account
from dev.nvml import h100s
from tests.support.gpu_agent import samples
from tests.support.metrics_page import documented_metrics

GET = b"GET /verdict HTTP/1.1\r\nHost: agent\r\n"
STALLING = [b""] * 50 + [b"GE"] * 25 + [GET] * 25
BODIES = {
    "empty": b"",
    "not JSON": b"{{",
    "not UTF-8": b"\xff\xfe",
    "deep": b"[" * 100_000,
    "20 MiB": b"x" * 20 * 2**20,
}


def start(agent, head_seconds):
    """With limits of time that the machine's speed cannot reach, unless a test asks for one."""
    limits = f"http._HEAD_SECONDS, http._CONNECTION_SECONDS = {head_seconds}, 3600"
    (agent.folder / "sitecustomize.py").write_text(f"from nodeagent.monitor import http\n{limits}\n")
    agent.start("--interval=3600", PYTHONPATH=str(agent.folder))


@pytest.fixture(scope="module")
def agent(plane, tmp_path_factory):
    with LocalAgent(plane, agent_account(plane), tmp_path_factory.mktemp("port")) as agent:
        agent.nvml.write(h100s(8))
        start(agent, 3600)
        agent.wait_for("True")
        yield agent


@pytest.fixture(autouse=True)
def unharmed(agent):
    yield
    assert agent.verdict()["verdict"] == "healthy"
    assert "Traceback" not in agent.process.output()


def connect(agent, data=b""):
    client = socket.create_connection(("127.0.0.1", agent.port), timeout=60)
    client.sendall(data)
    return client


def exchange(agent, data):
    with connect(agent, data) as client:
        client.shutdown(socket.SHUT_WR)
        return b"".join(iter(lambda: client.recv(1 << 16), b""))


@pytest.mark.parametrize(
    ("request_bytes", "status", "cause"),
    [
        pytest.param(b"", 400, b"cut short", id="nothing"),
        pytest.param(GET, 400, b"cut short", id="cut short"),
        pytest.param(b"\x16\x03\x01\x02\x00\x01", 400, b"not plain HTTP", id="TLS"),
        pytest.param(b"GET /\xff HTTP/1.1\r\n\r\n", 400, b"not plain HTTP", id="not ASCII"),
        pytest.param(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 404, b"no such path", id="HTTP/2"),
        pytest.param(GET + b"no colon\r\n\r\n", 400, b"illegal header", id="header"),
        pytest.param(b"GET /verdict HTTP/1.1\r\n\r\n", 400, b"Host", id="no host"),
        pytest.param(GET + b"Content-Length: " + b"9" * 5000 + b"\r\n\r\n", 400, b"Length", id="length"),
        pytest.param(GET + b"Transfer-Encoding: gzip\r\n\r\n", 400, b"Transfer-Encoding", id="encoding"),
        pytest.param(b"GET /nope HTTP/1.0\r\n\r\n", 404, b"/verdict", id="path"),
        pytest.param(GET + b"Content-Length: 9\r\n\r\nabc", 413, b"no body", id="body cut short"),
        pytest.param(GET + b"Transfer-Encoding: chunked\r\n\r\n", 413, b"no body", id="chunked"),
        pytest.param(GET + b"X: " + b"x" * 20 * 2**20, 431, b"16384 bytes", id="long header"),
        pytest.param(b"GET /" + b"x" * 100_000, 431, b"16384 bytes", id="long path"),
    ],
)
def test_a_bad_request_gets_its_cause(agent, request_bytes, status, cause):
    head, _, body = exchange(agent, request_bytes).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d " % status)
    assert cause in body


@pytest.mark.parametrize("path", ["/verdict", "/metrics", "/healthz"])
def test_no_route_takes_a_body(agent, path):
    for name, body in BODIES.items():
        client = http.client.HTTPConnection("127.0.0.1", agent.port, timeout=60)
        client.request("POST", path, body)
        response = client.getresponse()
        assert (response.status, response.read()) == (405, b"bad request: only GET and HEAD are allowed\n"), (
            name
        )


def test_good_requests_in_their_rarer_forms(agent):
    assert exchange(agent, b"GET /healthz?verbose HTTP/1.0\n\n").endswith(b"\r\n\r\nok\n")
    assert exchange(agent, GET + b"Content-Length: 0\r\n\r\n").startswith(b"HTTP/1.1 200 ")
    head = exchange(agent, b"HEAD /healthz HTTP/1.0\r\n\r\n")
    assert b"Content-Length: 3\r\n" in head and head.endswith(b"\r\n\r\n")


@given(cut=st.integers(0, len(GET)), noise=st.binary(max_size=40), end=st.sampled_from([b"", b"\r\n\r\n"]))
def test_any_bytes_get_a_200_or_a_4xx(agent, cut, noise, end):
    assert re.match(rb"HTTP/1.1 (200|4\d\d) ", exchange(agent, GET[:cut] + noise + GET[cut:] + end))


def test_a_good_request_does_not_wait_for_stalling_ones(agent):
    with ExitStack() as stack:
        stalling = [stack.enter_context(connect(agent, head)) for head in STALLING]
        stack.enter_context(connect(agent, GET + b"Content-Length: 100\r\n\r\nabc"))
        assert agent.verdict()["verdict"] == "healthy"
        assert select.select(stalling, [], [], 0)[0] == [], "it was answered while all of them still waited"


def test_stalling_requests_are_ended(agent, tmp_path):
    with LocalAgent(agent.plane, agent.kubeconfig, tmp_path) as hasty, ExitStack() as stack:
        start(hasty, 0.3)
        stalling = [stack.enter_context(connect(hasty, head)) for head in STALLING]
        assert {client.recv(12) for client in stalling} == {b"HTTP/1.1 408"}


def test_clients_that_reset_the_connection_leave_no_trace(agent):
    process, logged = psutil.Process(agent.process.pid), agent.process.output()
    before = process.num_fds()
    for head in [b"", GET, GET + b"\r\n", b"GET /metrics HTTP/1.0\r\n\r\n"] * 10:
        with connect(agent, head) as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert agent.get("/healthz") == "ok\n"
    agent.process.wait_until(lambda: process.num_fds() <= before, "their sockets to be closed")
    assert agent.process.output() == logged


def test_connections_and_memory_are_bounded(agent):
    process = psutil.Process(agent.process.pid)
    before = process.memory_info().rss
    with ExitStack() as stack:
        for number in range(700):
            stack.enter_context(connect(agent, GET + b"X: " + b"x" * 16_000))
            if number % 50 == 49:
                assert agent.get("/healthz") == "ok\n"
                assert process.num_fds() < 300
        exchange(agent, GET + b"X: " + b"x" * 50 * 2**20)
        assert process.memory_info().rss - before < 15 * 2**20


def test_it_exports_its_version(agent):
    version = importlib.metadata.version("gpuwarden")
    assert samples(agent, "gpuwarden_build_info", component="agent", version=version) == [1]


def test_the_docs_list_every_metric(agent):
    served = set(re.findall(r"^# TYPE (\w+)", agent.get("/metrics"), re.MULTILINE))
    assert served == documented_metrics("agent")
