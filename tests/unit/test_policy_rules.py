import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dev.operator_objects import CONTAINER_NODE, cluster_policy, config_map, mig_config_map
from dev.reviews import node_review
from gpuconfig.catalog import Catalog
from gpuconfig.cluster_policy import ClusterPolicy
from gpuconfig.configmaps import offer_of
from gpuconfig.settings.config import Config
from webhook.app import create_app
from webhook.hooks import build_hooks
from webhook.policy.judge import brought_in, flaws_of
from webhook.review import LabelWrite

D = "nvidia.com/gpu.deploy."
MIG = "nvidia.com/mig.config"
WORKLOAD = "nvidia.com/gpu.workload.config"
STRANDED_PLUGIN = {D + "sandbox-validator": "false", D + "sandbox-device-plugin": "true"}
NOTHING = Catalog.unknown("there is no cluster")


def catalog(spec, *maps):
    offers = {each["metadata"]["name"]: offer_of(each) for each in maps}
    return Catalog(None if spec is None else ClusterPolicy.active([cluster_policy(spec)]), offers.get)


def judge(patch, live=None, known=NOTHING):
    live = live or {}
    sent = {key: value for key, value in (live | patch).items() if value is not None}
    return brought_in(LabelWrite(live, sent), "gpu-1", known)


def outcomes(*arguments, **options):
    return [(flaw.rule, flaw.severity) for flaw in judge(*arguments, **options)]


@pytest.mark.parametrize(
    ("value", "fixed"),
    [
        ("FALSE", "false"),
        ("flase", "false"),
        ("fals", "false"),
        ("Off", "false"),
        ("ture", "true"),
        ("1", "true"),
        ("Enabled", "true"),
        ("True_paused-for-driver-upgrade", "paused-for-driver-upgrade"),
        ("no_paused-for-driver-upgrade", "false"),
    ],
)
def test_a_near_miss_names_the_value_meant(value, fixed):
    [flaw] = judge({D + "dcgm": value})
    assert (flaw.rule, flaw.severity, flaw.fix) == ("deploy-near-miss", "fault", {D + "dcgm": fixed})


@pytest.mark.parametrize("value", ["blue", "paused", "paused-for-lunch", "later_paused-for-mig-change"])
def test_a_custom_word_is_a_warning(value):
    assert outcomes({D + "dcgm": value}) == [("deploy-custom-value", "warning")]


def test_a_custom_word_on_the_switch_for_all_operands_stops_none():
    assert "stops no operand" in judge({D + "operands": "maintenance"})[0].message


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("gpu.deploy.deviceplugin", "gpu.deploy.device-plugin"),
        ("gpu.deploy.Device-Plugin", "gpu.deploy.device-plugin"),
        ("gpu.deploy.device-plguin", "gpu.deploy.device-plugin"),
        ("gpu.deploy.gfd", "gpu.deploy.gpu-feature-discovery"),
        ("gpu.deploy.operand", "gpu.deploy.operands"),
        ("deploy.driver", "gpu.deploy.driver"),
        ("mig-config", "mig.config"),
        ("gpu.mig.config", "mig.config"),
        ("workload.config", "gpu.workload.config"),
    ],
)
def test_a_mistyped_key_names_the_key_meant(key, meant):
    [flaw] = judge({f"nvidia.com/{key}": "container"})
    assert (flaw.rule, flaw.severity) == ("key-near-miss", "warning")
    assert flaw.fix == {f"nvidia.com/{key}": None, f"nvidia.com/{meant}": "container"}


@pytest.mark.parametrize(
    ("labels", "moved"),
    [
        ({D + "device_plugin": "False"}, {D + "device-plugin": "false"}),
        ({D + "device_plugin": "true", D + "device-plugin": "paused-for-mig-change"}, {}),
        ({"nvidia.com/workload.config": "x", WORKLOAD: "vm-vgpu"}, {}),
    ],
)
def test_the_cure_of_a_mistyped_key_makes_no_new_fault_and_lifts_no_pause(labels, moved):
    flaw = flaws_of(labels, "gpu-1", NOTHING)[0]
    assert flaw.fix == {next(iter(labels)): None} | moved


@pytest.mark.parametrize(
    "key",
    [
        "gpu.deploy.our-agent",
        "gpu.mode",
        "gpu.count",
        "vgpu.present",
        "mps.capable",
        "cc.capable",
        "cc.ready.state",
        "gds.capable",
        "mig-1g.5gb.count",
        "gpu.sharing-strategy",
        "gpu-driver-upgrade-drain.skip",
        "gpu-operator.driver.owner",
    ],
)
def test_other_keys_pass_in_silence(key):
    assert judge({f"nvidia.com/{key}": "False", "example.com/mig.config": "x"}) == []


def test_the_labels_of_the_real_gfd_are_clean(captured):
    sets = [yaml.safe_load(path.read_text()) for path in (captured / "gpus").glob("*.gfd.json")]
    assert sets
    assert [flaw for labels in sets for flaw in flaws_of(labels, "gpu-1", NOTHING)] == []


def test_a_nodes_generated_list_is_its_whole_list():
    own = mig_config_map("gpu-1-mig-config", {"all-1g.18gb": {"1g.18gb": 7}})
    known = catalog({}, own, mig_config_map("default-mig-parted-config"))
    assert outcomes({MIG: "all-1g.18gb"}, known=known) == []
    assert outcomes({MIG: "all-1g.10gb"}, known=known) == [("unknown-config", "fault")]


@pytest.mark.parametrize(
    "spec", [None, {}, {"migManager": {"config": {"name": "default-mig-parted-config"}}}]
)
def test_the_default_mig_list_alone_may_be_incomplete(spec):
    known = catalog(spec, mig_config_map("default-mig-parted-config"))
    [flaw] = judge({MIG: "all-1g.18gb"}, known=known)
    assert flaw.severity == "warning"
    assert "the nearest names are all-1g.10gb" in flaw.message
    assert judge({MIG: "all-1g.10gb"}, known=known) == []


def test_a_named_config_map_replaces_the_others():
    ours = mig_config_map("ours", {"halves": {"3g.40gb": 2}})
    known = catalog({"migManager": {"config": {"name": "ours"}}}, ours, mig_config_map("gpu-1-mig-config"))
    assert outcomes({MIG: "halves"}, known=known) == []
    assert outcomes({MIG: "all-1g.10gb"}, known=known) == [("unknown-config", "fault")]


@pytest.mark.parametrize("text", [None, "", "a: [", "- 1", "mig-configs: 3", "[" * 5000, "a: !!bool maybe"])
def test_a_missing_or_unreadable_list_refuses_nothing(text):
    maps = [] if text is None else [config_map("ours", {"config.yaml": text})]
    known = catalog({"migManager": {"config": {"name": "ours"}}}, *maps)
    assert outcomes({MIG: "halves"}, known=known) == [("unknown-config", "unchecked")]


def entry(profiles, model=None):
    return {"devices": "all", "mig-enabled": True, "mig-devices": profiles} | (
        {"device-filter": model} if model else {}
    )


@pytest.mark.parametrize(
    ("entries", "refused"),
    [
        ([entry({"1g.5gb": 2, "2g.10gb": 1})], True),
        ([entry({"1g.5gb": 7}), entry({"3g.20gb": 2})], True),
        ([entry({"1g.5gb": 7}, ["0x20B010DE"]), entry({"1g.10gb": 7}, ["0x233010DE"])], False),
        ([entry({"1g.5gb": 7, "2g.10gb": 0})], False),
    ],
)
def test_several_profiles_means_on_one_model(entries, refused):
    ours = config_map("ours", {"config.yaml": yaml.safe_dump({"mig-configs": {"layout": entries}})})
    known = catalog({"mig": {"strategy": "single"}, "migManager": {"config": {"name": "ours"}}}, ours)
    assert outcomes({MIG: "layout"}, known=known) == [("mig-strategy", "fault")] * refused


def test_a_config_that_turns_mig_off_is_no_layout():
    known = catalog({}, mig_config_map("gpu-1-mig-config", {"plain": {}}))
    assert judge({MIG: "plain"}, {"nvidia.com/mig.capable": "false"}, known) == []


def test_equal_config_maps_share_their_memory():
    assert offer_of(mig_config_map("a-mig-config")) is offer_of(mig_config_map("b-mig-config"))


def test_an_ignored_cluster_policy_does_not_count():
    ignored = cluster_policy({"mig": {"strategy": "single"}}) | {"status": {"state": "ignored"}}
    followed = cluster_policy({"mig": {"strategy": "mixed"}})
    assert ClusterPolicy.active([ignored, followed]).mig_strategy == "mixed"


@pytest.mark.parametrize(
    ("patch", "live", "expected"),
    [
        ({D + "dcgm": "true"}, {D + "operator-validator": "false"}, "fault"),
        ({D + "operator-validator": "false"}, {D + "dcgm": "paused-for-mig-change"}, "fault"),
        ({D + "sandbox-validator": "false"}, {D + "kata-sandbox-device-plugin": "true"}, "fault"),
        ({D + "sandbox-validator": "false"}, {D + "vgpu-device-manager": "true"}, "warning"),
        ({D + "vgpu-device-manager": "true"}, STRANDED_PLUGIN, None),
        ({D + "operator-validator": "false", D + "dcgm": "false"}, {D + "dcgm": "true"}, None),
        ({D + "operator-validator": "false"}, {D + "driver": "true"}, None),
        ({D + "operator-validator": "false", D + "operands": "false"}, CONTAINER_NODE, None),
        ({D + "operator-validator": "false"}, {D + "operator-validator": "False", D + "dcgm": "true"}, None),
    ],
)
def test_validators(patch, live, expected):
    assert outcomes(patch, live) == ([("validator-needed", expected)] if expected else [])


def test_an_operand_that_may_validate_for_itself_is_not_said_to_wait():
    [flaw] = judge({D + "sandbox-validator": "false"}, {D + "vgpu-device-manager": "true"})
    assert "unless its pod validates for itself" in flaw.message


def test_the_workload_is_judged_only_when_it_is_known():
    assert judge({D + "vfio-manager": "true"}) == []
    assert outcomes({D + "dcgm": "true"}, {WORKLOAD: "vm-vgpu"}) == [("workload-mismatch", "warning")]
    sandbox = catalog({"sandboxWorkloads": {"enabled": True, "defaultWorkload": "vm-passthrough"}})
    assert judge({D + "vfio-manager": "true"}, known=sandbox) == []
    [flaw] = judge({WORKLOAD: "vm-vgpu"}, CONTAINER_NODE, catalog({}))
    assert "turn on sandboxWorkloads" in flaw.message


def test_lifting_one_of_two_pauses_names_its_owner_and_revives_no_old_fault():
    live = {D + "dcgm": "yes_paused-for-cc-mode-change_paused-for-driver-upgrade"}
    [flaw] = judge({D + "dcgm": "yes_paused-for-driver-upgrade"}, live)
    assert (flaw.rule, flaw.severity) == ("pause-lifted", "warning")
    assert "CC manager" in flaw.message


OPERANDS = ["operator-validator", "dcgm", "device-plugin", "dra-driver", "vgpu-manager", "device_plugin"]
label_sets = st.fixed_dictionaries(
    {},
    optional={
        **{
            D + name: st.sampled_from(["true", "false", "True", "no", "paused-for-mig-change"])
            for name in OPERANDS
        },
        MIG: st.sampled_from(["all-balanced", "all-1g.10gb", "typo", ""]),
        WORKLOAD: st.sampled_from(["container", "vm-vgpu", "vgpu"]),
        "nvidia.com/mig.capable": st.sampled_from(["true", "false"]),
    },
)
STRICT = catalog({"mig": {"strategy": "single"}}, mig_config_map("gpu-1-mig-config"))


@given(label_sets)
def test_an_old_fault_blocks_neither_another_change_nor_its_cure(live):
    assert judge({D + "node-status-exporter": "false"}, live, STRICT) == []
    for flaw in flaws_of(live, "gpu-1", STRICT):
        if flaw.severity == "fault":
            assert [each for each in judge(dict(flaw.fix), live, STRICT) if each.severity == "fault"] == []


@given(label_sets, label_sets)
def test_a_write_brings_in_each_wrong_value_that_the_node_did_not_have(live, patch):
    def wrong_values(flaws):
        rules = ("deploy-near-miss", "unknown-value", "key-near-miss", "unknown-config")
        return {flaw.message + str(flaw.causes) for flaw in flaws if flaw.rule in rules}

    before, after = (wrong_values(flaws_of(each, "gpu-1", STRICT)) for each in (live, live | patch))
    assert wrong_values(judge(patch, live, STRICT)) == after - before


@pytest.mark.parametrize(
    ("config", "allowed", "warned"),
    [
        ({}, False, False),
        ({"trial": True}, True, True),
        ({"rules": {"deploy-near-miss": "warn"}}, True, True),
        ({"rules": {"deploy-near-miss": "off"}}, True, False),
        ({"programs": {"users": ["a*"]}}, True, True),
        ({"programs": {"users": ["a*"], "holdToRules": ["admin"]}}, False, False),
    ],
)
def test_actions_and_programs(config, allowed, warned):
    client = create_app(build_hooks(Config.model_validate(config))).test_client()
    answer = client.post("/validate/nodes", json=node_review("admin", {}, {D + "dcgm": "no"})).json[
        "response"
    ]
    assert (answer["allowed"], "warnings" in answer) == (allowed, warned)
