"""The parts of `kubeio` that need no server."""

import io
import json
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from email.utils import formatdate

import pytest

from kubeio.answers import failure
from kubeio.documents import DocumentError, load_documents, read_limited
from kubeio.objects import dig, listed, mapping, moment
from kubeio.proxies import proxy_for
from kubeio.tasks import supervise

PADDING = json.dumps([{"kind": "Node", "metadata": {"name": f"gpu-{n}"}} for n in range(1500)])


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)


def test_a_small_file_is_read_in_an_address_space_smaller_than_its_limit():
    done = python(
        "import resource; from kubeio import documents\n"
        "resource.setrlimit(resource.RLIMIT_AS, (512000 * 1024,) * 2)\n"
        "print(documents.read_limited(open(documents.__file__, 'rb'), 2**30)[:8])"
    )
    assert (done.stdout, done.stderr) == ('b\'"""Reads\'\n', "")


def test_the_limit_is_exact_and_nothing_far_past_it_is_read():
    assert read_limited(io.BytesIO(b"x" * 3 * 2**20), 3 * 2**20) == b"x" * 3 * 2**20
    file = io.BytesIO(b"x" * 9 * 2**20)
    with pytest.raises(DocumentError, match="larger than the limit of 3 MiB"):
        read_limited(file, 3 * 2**20)
    assert file.tell() == 3 * 2**20 + 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_large_json_that_is_cut_anywhere_gets_jsons_own_error(encoding):
    whole = f'{{"items": {PADDING}, "a": [true, null, -1.5e+3, "é\\u00e9\\n"], "b": {{}}}}'.encode(encoding)
    for cut in range(1, 100 if encoding == "utf-16" else 55):
        with pytest.raises(DocumentError, match=r"^cut short, and so not JSON: .*(line 1 column|position)"):
            load_documents(whole[:-cut])


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("{0}\n---\n", 1),
        ("{0}\n...\n", 1),
        ("{0}\n---\n{0}", 2),
        ("[{0}, a]", 1),
        ("[{0},]", 1),
        ("a: {0}", 1),
    ],
)
def test_large_yaml_that_starts_like_json_is_still_read(text, count):
    assert len(load_documents(text.format(PADDING).encode())) == count


@pytest.mark.parametrize(
    ("server", "no_proxy", "is_proxied"),
    [
        ("api.example.test", "", True),
        ("localhost:6443", "", False),
        ("127.8.8.8", "", False),
        ("[::1]:6443", "", False),
        ("api.example.test", "*", False),
        ("api.example.test", "other.test, EXAMPLE.test", False),
        ("api.example.test", "*.example.test", False),
        ("example.test", ".example.test", True),
        ("badexample.test", "example.test", True),
        ("example.test", "example.test:443", False),
        ("example.test:6443", "example.test:443", True),
        ("192.0.2.7:6443", "192.0.2.0/24", False),
        ("192.0.2.7:6443", "192.0.2.7:6443", False),
        ("192.0.2.7", "198.51.100.0/24,,", True),
        ("[2001:db8::1]:6443", "[2001:db8::1]:6443", False),
    ],
)
def test_which_servers_the_environments_proxy_is_for(server, no_proxy, is_proxied):
    proxy = proxy_for(f"https://{server}", "", {"https_proxy": "proxy.test:3128", "NO_PROXY": no_proxy})
    assert (proxy and proxy.geturl()) == ("http://proxy.test:3128" if is_proxied else None)


def test_a_socks_proxy_in_the_environment_is_refused_only_where_it_would_be_used():
    environ = {"HTTPS_PROXY": "socks5://proxy.test"}
    assert proxy_for("https://localhost", "", environ) is None
    with pytest.raises(ValueError, match="HTTPS_PROXY names a SOCKS proxy"):
        proxy_for("https://api.example.test", "", environ)


@pytest.mark.parametrize(
    ("header", "seconds"), [("3", 3), ("-1", 0), ("soon", None), ("9" * 400, None), (None, None)]
)
def test_retry_after_in_seconds(header, seconds):
    assert failure(429, {}, "busy", header).retry_after == seconds


def test_retry_after_as_a_date_or_in_a_watchs_status():
    date = formatdate(time.time() + 7200, usegmt=True)
    assert failure(429, {}, "busy", date).retry_after == pytest.approx(7200, abs=600)
    assert failure(429, {"details": {"retryAfterSeconds": 2}}, "busy").retry_after == 2


@pytest.mark.parametrize("task", ["lambda: None", "lambda: 1 / 0", "sys.exit"])
def test_a_task_that_ends_in_any_way_ends_the_process(task):
    done = python(
        f"import sys, time; from kubeio.tasks import supervise; supervise('t', {task}); time.sleep(99)"
    )
    assert (done.returncode, "a background task ended" in done.stderr) == (1, True)


def test_a_tasks_owner_can_take_its_end_instead(caplog):
    ended = threading.Event()
    supervise("divide", lambda: 1 / 0, ended.set).join()
    assert (ended.is_set(), caplog.records[-1].task) == (True, "divide")


@pytest.mark.parametrize("value", [None, 3, "text", [], {"a": None}, {"a": [{"b": 1}]}, {"a": {"c": 1}}])
def test_an_object_of_any_shape_has_empty_fields(value):
    assert [read(value, "a", "b") for read in (dig, listed, mapping, moment)] == [None, [], {}, None]


def test_nested_fields_are_read_only_as_their_own_type():
    value = {
        "list": [1],
        "map": {"a": 1},
        "zoned": "2026-01-02T04:00:00+01:00",
        "bare": "2026-01-02T03:00:00",
    }
    assert (listed(value, "list"), mapping(value, "map"), dig(value, "map", "a")) == ([1], {"a": 1}, 1)
    assert (listed(value, "map"), mapping(value, "list"), moment({"t": "soon"}, "t")) == ([], {}, None)
    assert moment(value, "zoned") == moment(value, "bare") == datetime(2026, 1, 2, 3, tzinfo=UTC)
