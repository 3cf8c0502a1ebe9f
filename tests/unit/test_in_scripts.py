"""What a script relies on, as far as files show it: help, `--rule`, fields, pipes and widths."""

import json
import math
import os
import re
import subprocess

import click
import pytest
from click.testing import CliRunner

from dev.fleet_objects import operand_pods, serving_node, waiting
from dev.operator_objects import cluster_policy, node_pool
from dev.tools import own_command
from gpuwarden.commands.watching import looks
from kubeio.errors import UnreachableError
from kubeio.request_options import request_options
from tests.support.commands import AGENT, COMMANDS
from tests.support.fleet import assert_one_line, changed, found, gpuwarden, kubectl_list

POOL = "karpenter.sh/nodepool"
DCGM = "nvidia.com/gpu.deploy.dcgm"
LONG_NODE = "gke-research-cluster-a100-highgpu-spot-pool-3f9c2a1b-x7kq"
LONG_POOL = "research-a100-highgpu-8g-spot-europe-west4-reserved"
SOUND = [serving_node("ok", {POOL: "a"}), *operand_pods("ok"), cluster_policy({})]


def broken(name, pool="a"):
    crashing = operand_pods(name, driver={"main": waiting("CrashLoopBackOff", 9)})
    return [serving_node(name, {POOL: pool}, {}), *crashing]


FLEET = kubectl_list(*SOUND, *broken("down"), serving_node("typo", {DCGM: "no"}), *operand_pods("typo"))


def run(*arguments, fleet=FLEET, **options):
    return gpuwarden(*arguments, "-f", "-", stdin=fleet, **options)


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_h_gives_the_help_and_each_flag_has_some(words, monkeypatch):
    # click keeps it from the first call, which another test may have made without the group.
    monkeypatch.setattr(COMMANDS[words], "_help_option", None)
    root = AGENT if words[0] == "gpuwarden-agent" else COMMANDS[("gpuwarden",)]
    short, long = (CliRunner().invoke(root, [*words[1:], flag]) for flag in ("-h", "--help"))
    assert (short.exit_code, short.stdout) == (0, long.stdout)
    assert not re.search(r"\w-\n", short.stdout)
    options = [each for each in COMMANDS[words].params if isinstance(each, click.Option)]
    assert [each.name for each in options if not each.help] == []
    flags = {flag for each in options for flag in each.opts}
    assert "--kubeconfig" not in flags or {"--as", "--as-group", "--request-timeout"} <= flags


def seconds(text):
    @click.command()
    @request_options
    def command(request_timeout, **_):
        return request_timeout

    return command.main([f"--request-timeout={text}"], standalone_mode=False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("5", 5), ("+5", 5), ("1m30s", 90), ("1.5h", 5400), (".5s", 0.5), ("250ms", 0.25), ("", None)]
    + [(zero, math.inf) for zero in ("0", "0s")],
)
def test_a_timeout_is_written_as_for_kubectl(text, expected):
    assert seconds(text) == expected


@pytest.mark.parametrize("text", ["1.5", "5 s", "1d", "-1", "s", "1m30", "nan", "9" * 400])
def test_any_other_timeout_is_refused(text):
    assert_one_line(run("status", f"--request-timeout={text}"), "is neither whole seconds nor a time")


def test_a_name_to_act_as_cannot_hold_a_second_header():
    assert_one_line(run("status", "--as", "ann\r\nImpersonate-Group: x"), "--as: a name cannot have")


def test_a_rule_is_reported_alone_and_decides_the_exit_code():
    both = run("audit", "-o", "json", "--rule=operand-broken", "--rule=deploy-near-miss")
    assert found(both) == {"deploy-near-miss": ("fault", ["typo"]), "operand-broken": ("fault", ["down"])}
    clean = run("audit", "-o", "json", "--rule=pause-abandoned")
    assert (both.exit_code, clean.exit_code, found(clean), json.loads(clean.stdout)["faults"]) == (
        1,
        0,
        {},
        0,
    )


def test_a_symptom_is_folded_only_into_a_cause_that_is_reported():
    assert "gpus-not-offered" not in found(run("audit", "-o", "json"))
    symptom = run("audit", "-o", "json", "--rule=gpus-not-offered")
    assert (symptom.exit_code, found(symptom)) == (1, {"gpus-not-offered": ("fault", ["down"])})
    for more in ([], ["--rule=gpus-not-offered"]):
        [rule] = json.loads(run("audit", "-o", "json", "--rule=operand-broken", *more).stdout)["findings"]
        assert (rule["rule"], rule["items"][0]["effect"]) == (
            "operand-broken",
            "it serves none of its 8 GPUs",
        )


def test_a_rule_that_could_find_nothing_is_no_clean_fleet(tmp_path):
    assert_one_line(
        run("audit", "--rule=operand-brokn"), 'no rule "operand-brokn"; did you mean operand-broken?'
    )
    assert_one_line(run("audit", "--rule=manager-opt-out"), "judges only writes")
    (config := tmp_path / "config.yaml").write_text('rules: {operand-broken: "off"}')
    assert_one_line(run("audit", "--rule=operand-broken", "--config", config), "turns operand-broken off")


@pytest.mark.parametrize("command", ["status", "audit"])
def test_a_selector_must_match_a_node_or_the_template_of_an_empty_pool(command):
    fleet = kubectl_list(*SOUND, node_pool("idle", {"team": "vision"}))
    assert run(command, "-l", "team=vision", fleet=fleet).exit_code == 0
    assert_one_line(run(command, "-l", "team=visoin", "-o", "json", fleet=fleet), "selector team=visoin")


def test_a_file_cannot_be_watched():
    assert_one_line(run("status", "--watch"), "cannot be combined with -f")


def test_a_finding_has_its_facts():
    report = json.loads(run("audit", "-o", "json", "--rule=operand-broken").stdout)
    assert report["findings"][0]["items"][0]["facts"] == {
        "operand": "driver",
        "pod": {"namespace": "gpu-operator", "name": "driver-down"},
        "symptom": "crash-loop",
        "reason": "CrashLoopBackOff",
        "container": "main",
        "restarts": 9,
        "waiting": [],
    }
    assert report["facts"] == {
        "nodes": {"down": {"state": "not-serving", "gpusPresent": 8, "gpusOnOffer": 0}},
        "notChecked": [{"what": "GPU health and missing agents", "why": "no gpuwarden agent was found"}],
    }


def test_explain_has_a_field_for_what_it_says():
    labels = {
        DCGM: "paused-for-mig-change",
        "nvidia.com/mig.config": "all-disabled",
        "gpuwarden.dev/failure": "a1",
    }
    lost = {
        "type": "GPUHealthy",
        "status": "False",
        "reason": "GPULost",
        "lastTransitionTime": "2026-06-01T08:00:07Z",
    }
    taint = {"key": "team", "value": "vision", "effect": "NoSchedule"}
    node = changed(serving_node("a", labels), spec={"taints": [taint]}, status={"conditions": [lost]})
    told = json.loads(run("explain", "a", "-o", "json", fleet=kubectl_list(node, *SOUND)).stdout)
    assert [told["failure"][key] for key in ("id", "reason", "since")] == [
        "a1",
        "GPULost",
        "2026-06-01T08:00:07Z",
    ]
    assert told["taints"] == ["team=vision:NoSchedule"]
    assert told["facts"] | {"notChecked": None} == {
        "serves": False,
        "taints": [taint],
        "pauses": [
            {"pause": "paused-for-mig-change", "keys": [DCGM], "ownerState": "gone", "abandoned": True}
        ],
        "config": [{"key": "nvidia.com/mig.config", "desired": "all-disabled", "state": None}],
        "upgradeState": None,
        "agent": [
            {
                "condition": "GPUHealthy",
                "status": "False",
                "reason": "GPULost",
                "since": "2026-06-01T08:00:07Z",
                "heartbeat": None,
            }
        ],
        "controller": {
            "closed": None,
            "reopenedAt": None,
            "repair": None,
            "rollout": None,
            "startupTaint": False,
            "startupTaintRemovedAt": None,
            "lifts": [],
            "handsOff": False,
        },
        "notChecked": None,
    }


def piped(*arguments, fleet=FLEET, **streams):
    env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "FORCE_COLOR")}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([own_command("gpuwarden"), *arguments], input=fleet, text=True, env=env, **streams)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("status -f -", 0),
        ("status -f - -o json", 0),
        ("audit -f -", 1),
        ("audit -f - -o json --rule=pause-abandoned", 0),
        ("-h", 0),
    ],
)
def test_a_reader_that_has_gone_changes_no_exit_code(arguments, code):
    reading, writing = os.pipe()
    os.close(reading)
    done = piped(*arguments.split(), stdout=writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (code, "")


def test_nor_does_one_of_stderr():
    reading, writing = os.pipe()
    os.close(reading)
    assert piped("explain", "absent", "-f", "-", stdout=writing, stderr=writing).returncode == 2
    os.close(writing)


@pytest.mark.parametrize("command", [["audit"], ["explain", "a"]])
def test_a_pipe_gets_each_sentence_on_one_line(command):
    message = " ".join(["the card is lost"] * 15)
    warning = {"type": "GPUHealthy", "status": "True", "reason": "Odd", "message": message}
    fleet = kubectl_list(
        changed(serving_node("a"), status={"conditions": [warning]}), *broken("down"), *SOUND
    )
    lines = piped(*command, "-f", "-", fleet=fleet).stdout.splitlines()
    assert any(f"the agent warns of Odd: {message}" in line for line in lines)
    assert [line for line in lines if line != line.rstrip()] == []


@pytest.mark.parametrize(
    ("command", "names"),
    [
        (["status"], {LONG_POOL, LONG_NODE, "not-serving", "580.95.05"}),
        (["audit"], {LONG_NODE, "operand-broken", f"driver-{LONG_NODE}"}),
        (["explain", LONG_NODE], {LONG_NODE, "operator-validator", f"driver-{LONG_NODE}"}),
    ],
)
def test_at_80_columns_every_word_stays_whole(command, names):
    fleet = kubectl_list(*SOUND, *broken(LONG_NODE, LONG_POOL))
    narrow, wide = (run(*command, fleet=fleet, columns=each).stdout for each in (80, 1000))
    assert max(len(line) for line in narrow.splitlines() if "kubectl" not in line) <= 80
    words = [set(re.findall(r"\w[\w./-]*\w", text)) for text in (narrow, wide)]
    assert names <= words[0] <= words[1]


@pytest.mark.parametrize("columns", range(70, 100, 3))
def test_a_table_that_barely_fits_loses_nothing(columns):
    layout = {"nvidia.com/mig.config": "all-disabled", POOL: "NVIDIA-H100-80GB-HBM3"}
    fleet = kubectl_list(*SOUND, serving_node("down", layout, {}))
    text = run("status", fleet=fleet, columns=columns).stdout.partition("\n\n")[2].partition("\n\n")[0]
    assert max(map(len, text.splitlines())) <= columns
    assert {*layout.values(), "not-serving", "580.95.05", "layouts"} <= set(re.findall(r"[\w.-]+", text))
    assert ("Pool: a" in text) == (columns < 75)


def test_a_watch_rests_longer_after_a_slow_look_and_after_each_failure():
    now, rests = [0.0], []
    script = iter([(0, 1), (4, 2), *[(0, None)] * 5, (60, None), (0, 3)])

    def look():
        cost, number = next(script)
        now[0] += cost
        if number is None:
            raise UnreachableError("no answer")
        return {"number": number}

    def rest(seconds):
        rests.append(seconds)
        return len(rests) == 9

    seen = [(each.document["number"], each.problem) for each in looks(look, 5, lambda: now[0], rest)]
    assert seen == [(1, ""), (2, ""), *[(2, "no answer")] * 6, (3, "")]
    assert rests == [5, 20, 10, 20, 40, 60, 60, 60, 5]
