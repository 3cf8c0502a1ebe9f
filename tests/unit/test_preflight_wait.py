"""How long the check waits on a failed GPU, and how the webhook chooses that."""

import json
import math
from types import SimpleNamespace

import pytest

from dev.operand_pods import gpu_pod
from nodeagent.preflight import check as checking
from nodeagent.preflight.outcome import PreflightOutcome, PreflightResult
from tests.support.fleet import gpuwarden


def play(monkeypatch, limit, *periods):
    """Each period is an answer, and the second until which it is given. Returns the result and its time."""
    clock, asked_at = SimpleNamespace(now=0.0), []

    def sleep(seconds):
        clock.now += seconds

    def ask(_is_waiting):
        asked_at.append(clock.now)
        return PreflightOutcome(PreflightResult[next(name for name, end in periods if clock.now < end)], "")

    monkeypatch.setattr(checking, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    outcome = checking.check(ask, 60, limit, lambda _message: None)
    assert all(later - earlier <= 5 for earlier, later in zip(asked_at, asked_at[1:], strict=False))  # noqa: RUF007
    return outcome.result.name, clock.now


@pytest.mark.parametrize(
    ("limit", "periods", "end"),
    [
        (0, [("FAILED", math.inf)], ("FAILED", 0)),
        (90, [("FAILED", math.inf)], ("FAILED", 90)),
        (math.inf, [("FAILED", 20_000), ("HEALTHY", math.inf)], ("HEALTHY", 20_000)),
        (math.inf, [("FAILED", 10), ("SPARED", math.inf)], ("SPARED", 10)),
        (math.inf, [("FAILED", 11), ("UNCHECKED", math.inf)], ("UNCHECKED", 310)),
        (math.inf, [("FAILED", 11), ("NOT_READY", math.inf)], ("UNCHECKED", 310)),
        (
            math.inf,
            [("FAILED", 1), ("UNCHECKED", 290), ("FAILED", 291), ("UNCHECKED", math.inf)],
            ("UNCHECKED", 590),
        ),
        (90, [("FAILED", 1), ("UNCHECKED", math.inf)], ("UNCHECKED", 300)),
        (90, [("FAILED", 1), ("UNCHECKED", 120), ("FAILED", math.inf)], ("FAILED", 120)),
        (math.inf, [("UNCHECKED", math.inf)], ("UNCHECKED", 0)),
    ],
)
def test_the_wait_ends(monkeypatch, limit, periods, end):
    assert play(monkeypatch, limit, *periods) == end


def rule(action, operator, *values, **more):
    return {"action": action, "onExitCodes": {"operator": operator, "values": list(values), **more}}


IGNORE_42 = rule("Ignore", "In", 42)


def injected_wait(tmp_path, rules=(), annotation=None, setting=None, **spec):
    pod = gpu_pod(**spec)
    pod["metadata"]["annotations"] = {"gpuwarden.dev/preflight-wait": annotation} if annotation else {}
    job = {
        "kind": "Job",
        "metadata": {"name": "train"},
        "spec": {"podFailurePolicy": {"rules": rules}, "template": pod},
    }
    (config := tmp_path / "config.yaml").write_text(
        json.dumps({"injection": {"preflightWaitSeconds": setting}})
    )
    report = json.loads(gpuwarden("check", "-o", "json", "--config", config, stdin=json.dumps(job)).stdout)
    (check,) = report["patch"][0]["value"]
    variables = {each["name"]: each.get("value") for each in check["env"]}
    return variables["GPUWARDEN_FAILURE_WAIT_SECONDS"], [each["outcome"] for each in report["findings"]]


@pytest.mark.parametrize(
    ("given", "wait"),
    [
        ({}, "forever"),
        ({"setting": 600}, "600"),
        ({"setting": 600, "annotation": "forever"}, "forever"),
        ({"annotation": "0"}, "0"),
        ({"rules": [IGNORE_42], "setting": 600}, "0"),
        ({"rules": [IGNORE_42], "annotation": "30"}, "30"),
        ({"rules": [IGNORE_42], "nodeName": "gpu-1"}, "forever"),
        ({"rules": [rule("Ignore", "NotIn", 1)]}, "0"),
        ({"rules": [rule("Ignore", "In", 43)]}, "forever"),
        ({"rules": [rule("Ignore", "In", 42, containerName="train")]}, "forever"),
        ({"rules": [rule("FailJob", "NotIn", 1), IGNORE_42]}, "forever"),
        (
            {
                "rules": [
                    rule("FailJob", "In", 1),
                    {"action": "Count", "onPodConditions": [{"type": "DisruptionTarget"}]},
                    IGNORE_42,
                ]
            },
            "0",
        ),
        (
            {
                "rules": [
                    {"action": "FailJob", "onPodConditions": [{"type": "Ready", "status": "False"}]},
                    IGNORE_42,
                ]
            },
            "forever",
        ),
    ],
)
def test_it_exits_only_where_that_costs_nothing_or_is_asked_for(tmp_path, given, wait):
    assert injected_wait(tmp_path, **given) == (wait, ["injected"])


@pytest.mark.parametrize("text", ["10m", "-1", "604801", "1.5", "\u0663"])
def test_an_annotation_that_is_no_wait_draws_a_warning(tmp_path, text):
    assert injected_wait(tmp_path, annotation=text) == ("forever", ["injected", "warned"])
