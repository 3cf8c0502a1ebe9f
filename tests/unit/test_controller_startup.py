"""When the controller removes the start-up taint."""

import pytest

from dev.fleet_objects import operand_pod, waiting
from dev.operator_objects import cluster_policy, config_map, mig_config_map
from tests.support.controller import CLOSED, FOREIGN, HELD, PLUGIN, daemon_set
from tests.support.fleet import changed
from tests.support.plans import controlled, node, report, taints, waits

DRIVER = operand_pod("driver", "gpu-1")
AGENT = changed(daemon_set("device-plugin", [{"operator": "Exists"}]), metadata={"namespace": "gpuwarden"})
MIG = {
    "nvidia.com/gpu.deploy.mig-manager": "true",
    "nvidia.com/mig.config": "all-1g.10gb",
    "nvidia.com/mig.config.state": "success",
}
MIXED = [cluster_policy({"mig": {"strategy": "mixed"}}), mig_config_map("gpu-1-mig-config"), DRIVER]
HALF_SPLIT = MIG | {"nvidia.com/mig.config": "half", "nvidia.com/mig-1g.10gb.count": "28"}
SLICED = {"nvidia.com/device-plugin.config": "sliced"}
FOUR_SLICES = "{version: v1, sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 4}]}}}"
SHARING = [
    cluster_policy({"devicePlugin": {"config": {"name": "plugin"}}}),
    config_map(
        "plugin",
        {"sliced": FOUR_SLICES},
    ),
    DRIVER,
]


def new(status="True", labels=None, offers=None):
    return node("gpu-1", status, labels, offers=offers, taints=[FOREIGN, HELD])


def passthrough():
    built = new(None, offers={})
    built["metadata"]["labels"] = {
        "nvidia.com/gpu.present": "true",
        "nvidia.com/gpu.workload.config": "vm-passthrough",
        "nvidia.com/gpu.deploy.vfio-manager": "true",
    }
    agent = changed(AGENT, spec={"template": {"spec": {"tolerations": [{"operator": "Exists"}]}}})
    return [
        built,
        cluster_policy({"sandboxWorkloads": {"enabled": True}, "vfioManager": {"enabled": True}}),
        agent,
    ]


@pytest.mark.parametrize(
    "objects",
    [
        [new(), DRIVER, AGENT],
        [new(None), DRIVER],
        [new(), cluster_policy({"driver": {"enabled": False}})],
        [new("True", {PLUGIN: "false"}, {}), DRIVER],
        [new("True", MIG, {"nvidia.com/mig-1g.10gb": 56}), *MIXED],
        [new("True", SLICED, {"nvidia.com/gpu": 32}), *SHARING],
        [*passthrough(), operand_pod("vfio-manager", "gpu-1")],
    ],
    ids=["usual", "no agent", "the host's driver", "no plugin", "MIG", "time slicing", "passthrough"],
)
def test_a_ready_node_is_opened_at_once(objects):
    fleet = controlled(*objects)
    assert (fleet.run(), taints(fleet)) == (["open gpu-1"], [FOREIGN])


@pytest.mark.parametrize(
    ("objects", "missing"),
    [
        ([changed(new(), status={"conditions": []}), DRIVER], "the node is not Ready"),
        ([{**new(None, offers={}), "metadata": new()["metadata"] | {"labels": {}}}], "no GPU has been found"),
        ([new()], "driver has no pod"),
        ([new(), operand_pod("driver", "gpu-1", main=waiting("ErrImagePull"))], "cannot pull its image"),
        ([new("True", {PLUGIN: "paused-for-driver-upgrade"})], "its operands are paused-for-driver-upgrade"),
        ([new(offers={}), DRIVER], "it offers no GPU"),
        ([new(offers={"nvidia.com/gpu": 7}), DRIVER], "only 7 of 8 nvidia.com/gpu"),
        (
            [new("True", MIG | {"nvidia.com/mig.config.state": None}), *MIXED],
            "is not applied: its state is unset",
        ),
        ([new("True", MIG), *MIXED], "is not in effect: the node offers whole GPUs"),
        ([new("True", SLICED), *SHARING], "gives 32 nvidia.com/gpu, and the node offers 8"),
        ([new("True", {"nvidia.com/device-plugin.config": "other"}), *SHARING], '"other" does not exist'),
        ([new(None), DRIVER, AGENT], "its agent has not reported"),
        ([new("Unknown"), DRIVER], "GPUHealthy is Unknown"),
        (passthrough(), "vfio-manager has no pod"),
    ],
)
def test_any_other_waits_until_its_deadline_which_says_what_is_missing(objects, missing):
    fleet = controlled(*objects)
    assert fleet.run(1799) == []
    fleet.restart()
    (act,) = fleet.plan(1).writes
    assert missing in act.why
    assert (fleet.run(), taints(fleet)) == (["open-late gpu-1"], [FOREIGN])


@pytest.mark.parametrize(
    ("labels", "has_operator", "missing"),
    [
        ({"deploy.driver": "false"}, True, "the operator has not labelled it"),
        ({"deploy.operands": "false"}, True, "the operator has not labelled it"),
        ({"deploy.dcgm": "false", "present": "true"}, True, "the operator has not labelled it"),
        ({"deploy.driver": "false", "present": "true"}, True, "it offers no GPU"),
        ({"deploy.driver": "false"}, False, "it offers no GPU"),
    ],
)
def test_a_deploy_label_from_the_pool_s_template_skips_no_test(labels, has_operator, missing):
    joined = new(None, offers={})
    joined["metadata"]["labels"] = {f"nvidia.com/gpu.{key}": value for key, value in labels.items()}
    fleet = controlled(joined, *[cluster_policy({})] * has_operator)
    assert fleet.run(1799) == []
    assert [act.why for act in fleet.plan(1).writes] == [
        f"the node is past its deadline of 1800 s, and {missing}"
    ]


@pytest.mark.parametrize(
    ("config", "labels", "offers"),
    [
        ("{version: v1}", HALF_SPLIT, {"nvidia.com/gpu": 4, "nvidia.com/mig-1g.10gb": 28}),
        (FOUR_SLICES, HALF_SPLIT, {"nvidia.com/gpu": 16, "nvidia.com/mig-1g.10gb": 28}),
        ("{version: v1}", {"nvidia.com/gpu.count": "5"}, {"nvidia.com/gpu": 8}),
    ],
    ids=["whole GPUs beside instances", "shared ones beside instances", "two models"],
)
def test_a_plugin_config_is_in_effect_where_gpu_count_is_not_the_whole_gpus(config, labels, offers):
    policy = cluster_policy({"mig": {"strategy": "mixed"}, "devicePlugin": {"config": {"name": "plugin"}}})
    plugin = config_map("plugin", {"sliced": config})
    assert controlled(new("True", SLICED | labels, offers), policy, plugin, DRIVER).run() == ["open gpu-1"]


@pytest.mark.parametrize(
    ("pool", "offers", "acts"), [("other", None, ["open gpu-1"]), ("other", {}, []), ("ours", None, [])]
)
def test_a_node_that_no_nvidia_driver_selects_needs_no_driver_pod(pool, offers, acts):
    drivers = daemon_set("driver", [])
    drivers["spec"]["template"]["spec"]["nodeSelector"]["pool"] = pool
    policy = cluster_policy({"driver": {"useNvidiaDriverCRD": True}})
    assert controlled(new("True", {"pool": "ours"}, offers), policy, drivers).run() == acts


def test_a_config_that_breaks_the_tests_stops_nothing_else(monkeypatch):
    monkeypatch.setattr("gpuconfig.catalog.read_plugin_config", int)
    plugin = config_map("plugin", {"sliced": FOUR_SLICES})
    fleet = controlled(new("True", SLICED), *SHARING, plugin, node("gpu-2", "False"))
    assert fleet.run(10) == ["close gpu-2"]
    (act,) = fleet.plan(1790).writes
    assert "its configs could not be judged: ValueError" in act.why


def test_hold_keeps_the_taint_until_the_node_is_ready_and_it_is_never_put_back():
    fleet = controlled(new(), startup={"onDeadline": "hold"})
    assert "driver has no pod" in waits(fleet, 86400)["startup-overdue gpu-1"]
    assert fleet.run() == []
    fleet.put(DRIVER)
    assert fleet.run() == ["open gpu-1"]

    fleet.put(operand_pod("driver", "gpu-1", main=waiting("CrashLoopBackOff")))
    assert (fleet.run(86400), taints(fleet)) == ([], [FOREIGN])


def test_a_node_that_fails_at_its_deadline_is_never_open():
    fleet = controlled(new())
    fleet.run(1795)
    report(fleet, "False")
    assert (fleet.run(5), fleet.run(5), fleet.run()) == ([], ["close gpu-1"], ["open-late gpu-1"])
    assert taints(fleet) == [FOREIGN, CLOSED]
