"""The policy judges by what is in force, and refuses only what is certainly wrong."""

import pytest
import yaml

from dev.operator_objects import CONTAINER_NODE, cluster_policy, config_map, mig_config_map
from dev.reviews import node_review
from gpuconfig.catalog import Catalog
from gpuconfig.cluster_policy import ClusterPolicy
from gpuconfig.configmaps import offer_of
from gpuconfig.plugin_config import read_plugin_config
from gpuconfig.settings.config import Config
from webhook.app import create_app
from webhook.hooks import build_hooks
from webhook.policy.judge import brought_in
from webhook.review import LabelWrite

D = "nvidia.com/gpu.deploy."
MIG, PLUGIN = "nvidia.com/mig.config", "nvidia.com/device-plugin.config"
VALIDATOR_OFF = {D + "operator-validator": "false"}
SINGLE = {"mig": {"strategy": "single"}}
OWN_MIG = mig_config_map("gpu-1-mig-config")
WITH_MAP = {"devicePlugin": {"config": {"name": "dp"}}}
SLICED = "sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 4}]}}"


def rules(patch, live, spec, *maps):
    offers = {each["metadata"]["name"]: offer_of(each) for each in maps}
    sent = {key: value for key, value in (live | patch).items() if value is not None}
    catalog = Catalog(ClusterPolicy.active([cluster_policy(spec)]), offers.get)
    return [flaw.rule for flaw in brought_in(LabelWrite(live, sent), "gpu-1", catalog)]


def answer(review, **config):
    client = create_app(build_hooks(Config.model_validate(config))).test_client()
    response = client.post("/validate/nodes", json=review).json["response"]
    return response["allowed"], " ".join(response.get("warnings", ()))


@pytest.mark.parametrize(
    ("user", "config", "allowed", "warning"),
    [
        ("alice", {}, True, "[validator-needed] nvidia.com"),
        ("alice", {"rules": {"validator-needed": "deny"}}, False, ""),
        ("alice", {"rules": {"validator-needed": "deny"}, "trial": True}, True, "would be denied"),
        ("system:node:a", {"rules": {"validator-needed": "deny"}}, True, "[validator-needed] nvidia.com"),
    ],
)
def test_deny_makes_a_rule_that_warns_refuse_a_person(user, config, allowed, warning):
    is_allowed, warnings = answer(node_review(user, CONTAINER_NODE, VALIDATOR_OFF), **config)
    assert is_allowed is allowed and warning in warnings


def test_deny_refuses_nothing_that_is_in_doubt():
    assert answer(node_review("alice", {}, {MIG: "unlisted"}), rules={"unknown-config": "deny"})[0]


@pytest.mark.parametrize(
    ("after", "allowed"),
    [([], True), (["uninitialized"], False), (["other"], True), (["uninitialized", "other"], False)],
)
def test_a_write_that_removes_a_taint_is_only_warned(after, allowed):
    review = node_review("alice", {}, {"nvidia.com/gpu.workload.config": "vm_vgpu"})
    for side, keys in (("oldObject", ["uninitialized"]), ("object", after)):
        review["request"][side]["spec"] = {"taints": [{"key": key, "effect": "NoSchedule"} for key in keys]}
    assert answer(review)[0] is allowed


@pytest.mark.parametrize(
    ("operand", "spec", "waits"),
    [
        ("dcgm", {}, True),
        ("dcgm", {"dcgm": {"enabled": False}}, False),
        ("sandbox-device-plugin", {"sandboxWorkloads": {"enabled": True}}, False),
        ("sandbox-device-plugin", {"sandboxDevicePlugin": {"enabled": True}}, False),
        (
            "sandbox-device-plugin",
            {"sandboxWorkloads": {"enabled": True}, "sandboxDevicePlugin": {"enabled": True}},
            True,
        ),
    ],
)
def test_an_operand_that_cluster_policy_disables_is_not_on(operand, spec, waits):
    patch = VALIDATOR_OFF | {D + "sandbox-validator": "false"}
    assert rules(patch, {D + operand: "true"}, spec) == ["validator-needed"] * waits


def strategy_variable(value):
    return {"devicePlugin": {"env": [{"name": "MIG_STRATEGY", "value": value}]}}


@pytest.mark.parametrize(
    ("live", "spec", "expected"),
    [
        ({}, SINGLE, ["mig-strategy"]),
        ({"nvidia.com/mig.strategy": "single"}, SINGLE | strategy_variable("mixed"), []),
        ({}, {"mig": {"strategy": "mixed"}} | strategy_variable("single"), ["mig-strategy"]),
        ({}, SINGLE | {"devicePlugin": {"enabled": False}}, []),
        ({D + "device-plugin": "false"}, SINGLE, []),
        ({}, {"mig": {"strategy": "none"}}, ["mig-under-none"]),
        ({D + "mig-manager": "false"}, {}, ["config-unread"]),
        ({"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB"}, {}, ["mig-other-model"]),
        ({"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-80GB"}, {}, []),
        ({"nvidia.com/gpu.product": "NVIDIA-Unheard-Of"}, {}, []),
    ],
)
def test_a_layout_of_several_profiles(live, spec, expected):
    assert rules({MIG: "all-balanced"}, live, spec, OWN_MIG) == expected


@pytest.mark.parametrize(
    ("product", "fits", "misfits"),
    [
        ("NVIDIA-A30", "1g.6gb 2g.12gb 4g.24gb 1g.6gb+me", "1g.5gb 1g.10gb 3g.20gb"),
        ("NVIDIA-A100-PCIE-40GB", "1g.5gb 1g.10gb 2g.10gb 3g.20gb 4g.20gb 7g.40gb", "2g.20gb 3g.40gb 1g.6gb"),
        ("NVIDIA-H100-80GB-HBM3-MIG-1g.10gb", "1g.10gb 1g.20gb 3g.40gb 7g.80gb", "1g.5gb 1g.12gb 3g.47gb"),
        ("NVIDIA-H100-NVL", "1g.12gb 1g.24gb 2g.24gb 3g.47gb 7g.94gb", "1g.10gb 3g.40gb"),
        ("NVIDIA-H200", "1g.18gb 1g.35gb 2g.35gb 3g.71gb 7g.141gb", "1g.10gb 1g.23gb"),
        ("NVIDIA-B200", "1g.23gb 1g.45gb 3g.90gb 7g.180gb", "1g.18gb"),
    ],
)
def test_the_profiles_of_each_model(product, fits, misfits):
    for profile in f"{fits} {misfits}".split():
        layouts = mig_config_map("gpu-1-mig-config", {"layout": {profile: 1}})
        expected = ["mig-other-model"] * (profile in misfits.split())
        assert rules({MIG: "layout"}, {"nvidia.com/gpu.product": product}, {}, layouts) == expected, profile


ON = {"mig-enabled": True, "mig-devices": {"1g.10gb": 7}}


@pytest.mark.parametrize(
    ("entries", "gpus", "expected"),
    [
        ([ON | {"devices": [0]}, {"devices": [1], "mig-enabled": False}], "", ["mig-on-some-gpus"]),
        ([ON | {"devices": [0]}, {"devices": [1], "mig-enabled": False}], "1", []),
        ([ON | {"devices": [0, 1]}], "4", ["mig-on-some-gpus"]),
        ([ON | {"devices": [0, 1]}], "2", []),
        ([ON | {"devices": "all", "device-filter": "a"}, {"devices": "all", "device-filter": "b"}], "2", []),
        ([{"devices": "all", "mig-enabled": True}], "2", ["mig-no-instances"]),
    ],
)
def test_what_the_plugin_cannot_offer_under_single(entries, gpus, expected):
    layouts = config_map(
        "gpu-1-mig-config", {"config.yaml": yaml.safe_dump({"mig-configs": {"layout": entries}})}
    )
    assert rules({MIG: "layout"}, {"nvidia.com/gpu.count": gpus}, SINGLE, layouts) == expected


@pytest.mark.parametrize(
    ("patch", "live", "spec", "data", "expected"),
    [
        ({PLUGIN: "theirs"}, {D + "device-plugin": "false"}, WITH_MAP, {"a": ""}, []),
        ({PLUGIN: "a"}, {}, {}, {"a": ""}, ["config-unread"]),
        ({PLUGIN: "a"}, {}, WITH_MAP, None, ["config-map-unusable"]),
        ({PLUGIN: "a"}, {}, WITH_MAP, {}, ["config-map-unusable"]),
        ({PLUGIN: "a"}, {}, WITH_MAP, {"a": "version: v2"}, ["plugin-config-rejected"]),
        ({PLUGIN: "a"}, {}, WITH_MAP, {"a": "replicas: 4"}, ["plugin-config-ignored"]),
        ({PLUGIN: "a"}, {}, WITH_MAP, {"a": SLICED, "b": "version: v2"}, []),
        (
            {PLUGIN: None},
            {PLUGIN: "a"},
            {"devicePlugin": {"config": {"name": "dp", "default": "b"}}},
            {"a": ""},
            ["config-default-unknown"],
        ),
        ({PLUGIN: None}, {PLUGIN: "a"}, WITH_MAP, {"a": ""}, []),
    ],
)
def test_the_plugins_config(patch, live, spec, data, expected):
    maps = [] if data is None else [config_map("dp", data)]
    assert rules(patch, CONTAINER_NODE | live, spec, *maps) == expected


@pytest.mark.parametrize(
    ("text", "rejected", "ignored"),
    [
        ("", "", ""),
        (
            f"\ufeff# ours\r\nversion: v1\r\n{SLICED}\r\nflags: {{migStrategy: none, ofANewRelease: 1}}",
            "",
            "",
        ),
        ("version: v1\nversion: v1", "", ""),
        ("a: [", "neither JSON nor YAML", ""),
        ("- a", "no mapping", ""),
        (SLICED.replace("4", "1"), "at least 2", ""),
        (SLICED.replace("4", '"4"'), "without quotes", ""),
        (SLICED.replace("name", "nome"), "has no name", ""),
        ("sharing: {mps: {replicas: 4}}", "sharing.mps lists no resources", ""),
        (SLICED.replace("timeSlicing", "time-slicing"), "", "may be meant as timeSlicing"),
        (SLICED.replace("timeSlicing", "timeslicing"), "", ""),
        (f"{SLICED}\nflags: {{renameByDefault: true}}", "", "belongs under sharing.timeSlicing"),
        (SLICED.replace("replicas", "rename: ours, replicas"), "", "rename is not supported"),
        ("timeSlicing: {}", "", "belongs under sharing"),
    ],
)
def test_what_the_plugin_makes_of_a_config(text, rejected, ignored):
    config = read_plugin_config(text)
    assert (bool(config.rejected), bool(config.ignored)) == (bool(rejected), bool(ignored))
    assert rejected in config.rejected and ignored in config.ignored


MIG_PAUSED = {
    D + "dcgm": "paused-for-mig-change",
    D + "device-plugin": "false",
    D + "container-toolkit": "false",
}


@pytest.mark.parametrize(
    ("patch", "live", "expected"),
    [
        ({D + "dcgm": "false"}, MIG_PAUSED, []),
        ({D + "dcgm": None}, MIG_PAUSED, ["pause-lifted"]),
        ({D + "device-plugin": "true"}, MIG_PAUSED, ["operand-on-in-change"]),
        ({D + "container-toolkit": "true"}, MIG_PAUSED, []),
        (
            {D + "container-toolkit": "true"},
            MIG_PAUSED | {D + "dcgm": "paused-for-driver-upgrade"},
            ["operand-on-in-change"],
        ),
        ({D + "device-plugin": "true"}, MIG_PAUSED | {"nvidia.com/mig.config.state": "failed"}, []),
        ({D + "operands": None}, {D + "operands": "false"} | VALIDATOR_OFF, ["validator-needed"]),
        (
            {D + "operands": "true"},
            {D + "operands": "false", D + "dcgm": "true"} | VALIDATOR_OFF,
            ["validator-needed"],
        ),
        ({D + "operands": None}, {D + "operands": "false", D + "sandbox-validator": "false"}, []),
        ({D + "device-plugin": None}, MIG_PAUSED, ["operand-on-in-change"]),
        ({D + "device-plugin": ""}, MIG_PAUSED, ["operand-on-in-change"]),
        ({D + "device-plugin": None}, MIG_PAUSED | {D + "dra-driver": "true"}, []),
        ({D + "container-toolkit": None}, MIG_PAUSED, []),
        (
            {D + "operands": None},
            {D + "operands": "false", MIG + ".state": "pending"},
            ["operand-on-in-change"],
        ),
        ({D + "dcgm": None}, {D + "dcgm": "false"} | VALIDATOR_OFF, ["validator-needed"]),
        ({D + "dcgm": None}, {D + "dcgm": "true"} | VALIDATOR_OFF, []),
        ({D + "dcgm": None, D + "operator-validator": None}, {D + "dcgm": "false"} | VALIDATOR_OFF, []),
    ],
)
def test_what_a_write_does_in_mid_change(patch, live, expected):
    assert rules(patch, live, {}) == expected


@pytest.mark.parametrize(
    ("live", "spec", "severity"),
    [
        ({}, {}, "fault"),
        ({D + "mig-manager": "paused-for-driver-upgrade"}, {}, "fault"),
        ({D + "mig-manager": "false"}, {}, "warning"),
        ({D + "operands": "false"}, {}, "warning"),
        ({}, {"migManager": {"enabled": False}}, "warning"),
    ],
)
def test_a_name_is_certainly_wrong_only_where_the_operators_manager_reads_it(live, spec, severity):
    catalog = Catalog(
        ClusterPolicy.active([cluster_policy(spec)]), {"gpu-1-mig-config": offer_of(OWN_MIG)}.get
    )
    flaws = brought_in(LabelWrite(live, live | {MIG: "our-own"}), "gpu-1", catalog)
    assert [flaw.severity for flaw in flaws if flaw.rule == "unknown-config"] == [severity]


@pytest.mark.parametrize(("count", "kept", "severity"), [(5000, 5000, "fault"), (5001, 0, "unchecked")])
def test_a_config_map_of_too_many_keys_is_neither_kept_nor_accused(count, kept, severity):
    offer = offer_of(config_map("dp", {f"key-{number}": "" for number in range(count)}))
    catalog = Catalog(ClusterPolicy.active([cluster_policy(WITH_MAP)]), {"dp": offer}.get)
    [flaw] = brought_in(LabelWrite(CONTAINER_NODE, CONTAINER_NODE | {PLUGIN: "other"}), "gpu-1", catalog)
    assert (len(offer.keys), len(offer.texts), flaw.rule, flaw.severity) == (
        kept,
        kept,
        "unknown-config",
        severity,
    )
