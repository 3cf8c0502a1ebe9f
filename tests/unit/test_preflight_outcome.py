import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.preflight.outcome import judge

FAILED = {
    "version": 1,
    "node": "gpu-1",
    "verdict": "failed",
    "message": "GPU 3 is lost",
    "ageSeconds": 5,
    "intervalSeconds": 30,
}


def result(own_node="gpu-1", **changes):
    return judge(json.dumps(FAILED | changes).encode(), own_node).result.name


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"ageSeconds": 90}, "FAILED"),
        ({"ageSeconds": 90.5}, "UNCHECKED"),
        ({"ageSeconds": 800, "intervalSeconds": 300}, "FAILED"),
        ({"ageSeconds": 10, "intervalSeconds": 1}, "FAILED"),
        ({"ageSeconds": 11, "intervalSeconds": 1}, "UNCHECKED"),
        ({"ageSeconds": None}, "UNCHECKED"),
        ({"ageSeconds": float("nan")}, "UNCHECKED"),
        ({"ageSeconds": None, "verdict": "not-ready"}, "NOT_READY"),
        ({"ageSeconds": 91, "verdict": "not-ready"}, "UNCHECKED"),
        ({"ageSeconds": 91, "verdict": "healthy"}, "UNCHECKED"),
        ({"node": "gpu-2"}, "UNCHECKED"),
        ({"node": "gpu-2", "own_node": None}, "FAILED"),
        ({"version": 2}, "UNCHECKED"),
        ({"verdict": "degraded"}, "UNCHECKED"),
        ({"aNewField": []}, "FAILED"),
    ],
)
def test_only_a_fresh_verdict_on_this_node_counts(changes, expected):
    assert result(**changes) == expected


@pytest.mark.parametrize(
    ("pod", "expected"),
    [
        ({"namespace": "jobs", "name": "a", "mayStart": True}, "SPARED"),
        ({"namespace": "jobs", "name": "a", "mayStart": "false"}, "FAILED"),
        ({"namespace": "jobs", "name": "b", "mayStart": True}, "FAILED"),
        ([], "FAILED"),
    ],
)
def test_only_a_plain_yes_for_this_very_pod_spares_it(pod, expected):
    assert judge(json.dumps(FAILED | {"pod": pod}).encode(), "gpu-1", ("jobs", "a")).result.name == expected


@pytest.mark.parametrize("answer", [b"", b"<html>", b"null", b"[]", b"{}", b"\xff", b"[" * 60000], ids=len)
def test_what_is_no_verdict_stops_no_pod(answer):
    assert judge(answer, "gpu-1").result.name == "UNCHECKED"


@given(st.sampled_from(sorted(FAILED)), st.none() | st.text() | st.floats() | st.lists(st.integers()))
def test_no_odd_field_turns_health_into_failure(field, value):
    assert result(**{"verdict": "healthy", field: value}) in ("HEALTHY", "UNCHECKED")
