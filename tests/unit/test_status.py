"""`status`, and `explain` as JSON."""

import json
import re

import pytest

from dev.fleet_objects import LONG_AGO, operand_pods, serving_node, waiting
from dev.operator_objects import cluster_policy
from tests.support.fleet import changed, first_line, gpuwarden, kubectl_list

POOL = "karpenter.sh/nodepool"
FAILURE = {"type": "GPUHealthy", "status": "False", "reason": "GPULost"}
NODES = [
    serving_node("a1", {POOL: "a", "zone": "x"}),
    serving_node("a2", {POOL: "a", "nvidia.com/cuda.driver-version.full": "570.1"}, {}),
    changed(serving_node("a3", {POOL: "a"}), spec={"unschedulable": True}),
    changed(
        serving_node("b1", {"nvidia.com/mig.config": "all-disabled"}, {"nvidia.com/gpu": 7}),
        status={"conditions": [FAILURE]},
    ),
]
PODS = [pod for name in ("a1", "a3", "b1") for pod in operand_pods(name)]
FLEET = kubectl_list(
    *NODES, *PODS, *operand_pods("a2", driver={"main": waiting("CrashLoopBackOff", 9)}), cluster_policy({})
)


def status(*flags, fleet=FLEET, **options):
    result = gpuwarden("status", "-f", "-", *flags, stdin=fleet, **options)
    assert result.exit_code == 0
    return json.loads(result.stdout) if "json" in flags else re.sub(" +", " ", result.stdout)


def test_the_screen_reads_without_colour():
    text = status()
    for words in (
        "1 of 4 GPU nodes serving, 15 of 32 GPUs on offer.",
        "a 1 of 3 8 of 24 1 not-serving, 1 cordoned 580.95.05 (2), 570.1 (1)",
        "NVIDIA-H100-80GB-HBM3 0 of 1 7 of 8 1 failed 580.95.05 all-disabled",
        "\na #Xc",
        "# serving 1 c cordoned 1 X not-serving 1 F failed 1",
        "1 node: driver is crash-looping (a2)",
        "2 faults, 1 warning.",
    ):
        assert words in text


def test_json_by_a_label_and_for_a_selection():
    pools = status("-o", "json", "--by", "zone", "-l", f"{POOL}=a")["pools"]
    assert [(pool["name"], pool["nodes"], pool["serving"], pool["gpusOnOffer"]) for pool in pools] == [
        ("(none)", 2, 0, 0),
        ("x", 1, 1, 8),
    ]
    assert pools[0]["members"][0] == {
        "name": "a2",
        "state": "not-serving",
        "serves": False,
        "cause": "driver is crash-looping",
        "rules": ["operand-broken"],
        "gpusPresent": 8,
        "gpusOnOffer": 0,
    }


def test_past_500_nodes_a_bar_still_shows_the_one_that_is_broken():
    nodes = [serving_node(f"n{number}", {POOL: "a"}) for number in range(500)]
    assert f"\na {'#' * 39}X" in status(fleet=kubectl_list(*nodes, NODES[1]))


def test_many_pools_fit_on_a_screen_with_the_worst_among_them_and_text_stays_text():
    nodes = [serving_node(f"n{number}", {POOL: f"pool-{number}"}) for number in range(40)]
    text = status(fleet=kubectl_list(*nodes, serving_node("z", {POOL: "z[red]\x1b"}, {})), columns=100)
    assert "z[red]\\x1b 0 of 1" in text and "and 29 more pools" in text and len(text.splitlines()) < 50


def test_explain_calls_no_crash_looping_pod_running():
    told = json.loads(gpuwarden("explain", "a2", "-f", "-", "-o", "json", stdin=FLEET).stdout)
    assert told["summary"] == "a2 does not serve its 8 physical GPUs, because driver is crash-looping."
    assert (told["ready"], told["cordoned"], told["taints"], told["allocatable"]) == ("True", False, [], {})
    assert told["operands"][0] == {
        "operand": "driver",
        "state": "not ready",
        "why": 'its label is "true"; pod driver-a2: the container main is crash-looping '
        "(CrashLoopBackOff, 9 restarts)",
    }


def test_explain_knows_a_node_that_no_operator_manages():
    node = {
        "kind": "Node",
        "metadata": {"name": "a"},
        "status": {"allocatable": {"nvidia.com/gpu": "2"}, "capacity": {"nvidia.com/gpu": "2"}},
    }
    text = gpuwarden("explain", "a", "-f", "-", stdin=json.dumps(node)).stdout
    assert (
        text.startswith("a serves 2 of its 2 physical GPUs") and "no GPU Operator manages this node" in text
    )
    assert "device-plugin" not in text


@pytest.mark.parametrize(
    ("operand", "cell", "line"),
    [
        ("driver", "!", "still offers 8 of its 8 physical GPUs, as 8 nvidia.com/gpu, but driver is crash-"),
        ("device_plugin", "!", "but device-plugin is crash-looping."),
        ("operator_validator", "#", "serves 8 of its 8 physical GPUs, as 8 nvidia.com/gpu."),
    ],
)
def test_gpus_on_offer_over_a_broken_driver_or_plugin_are_not_called_served(operand, cell, line):
    pods = operand_pods("a", **{operand: {"main": waiting("CrashLoopBackOff", 9)}})
    objects = serving_node("a", {POOL: "p"}), *pods
    text = status(fleet=kubectl_list(*objects))
    assert f"\np {cell}" in text and text.startswith(
        "1 of 1 GPU node serving, 8 of 8" if cell == "#" else "0 of 1 GPU node serving, 0 of 8"
    )
    assert line in first_line(*objects)


def test_a_new_node_whose_pause_is_abandoned_is_not_called_starting():
    node = serving_node("new", {"nvidia.com/gpu.deploy.device-plugin": "paused-for-driver-upgrade"}, {})
    del node["metadata"]["creationTimestamp"]
    node["status"]["conditions"][0] |= dict.fromkeys(("lastHeartbeatTime", "lastTransitionTime"), LONG_AGO)
    fleet = kubectl_list(node, *operand_pods("new", device_plugin=None), cluster_policy({}))
    [member] = status("-o", "json", fleet=fleet)["pools"][0]["members"]
    assert (member["state"], member["cause"]) == ("not-serving", "the driver manager has abandoned its pause")
