import base64
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dev.races.stores import through_rules
from dev.reviews import account_user, node_review
from gpuconfig.settings.config import Config
from webhook.guard.hook import guard_node
from webhook.hooks import Hook
from webhook.response import encode_response
from webhook.review import parse_review

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
VALIDATOR = "nvidia.com/gpu.deploy.sandbox-validator"
VGPU_MANAGER = "nvidia.com/gpu.deploy.vgpu-device-manager"
DRIVER = "nvidia.com/gpu.deploy.driver"
STATE = "nvidia.com/gpu-driver-upgrade-state"
D, M = "paused-for-driver-upgrade", "paused-for-mig-change"
V, C = "paused-for-vgpu-change", "paused-for-cc-mode-change"
MANAGERS = ["nvidia-driver", "nvidia-mig-manager", "nvidia-vgpu-device-manager", "nvidia-cc-manager"]

store = through_rules(Config())


def labels(key, value):
    return {} if value is None else {key: value}


def answer(user, live, patch, **config):
    request = parse_review(json.dumps(node_review(user, live, patch)).encode())
    return json.loads(encode_response("u", guard_node(request, Config.model_validate(config))))["response"]


@pytest.mark.parametrize(
    ("key", "live", "sent", "allowed"),
    [
        (PLUGIN, "false", "true", False),
        (PLUGIN, D, "true", False),
        (PLUGIN, "canary", "true", False),
        (PLUGIN, None, "true", True),
        (PLUGIN, "", "true", True),
        (PLUGIN, D, None, True),
        ("nvidia.com/mig.config", "all-1g.10gb", "all-disabled", False),
        ("nvidia.com/mig.config", "", "all-disabled", True),
        ("nvidia.com/gpu.present", "true", "false", True),
        ("nvidia.com/gpu-operator.driver.owner", "a", "b", True),
        (STATE, "cordon-required", "upgrade-required", False),
        (STATE, "upgrade-failed", "upgrade-required", False),
        (STATE, None, "upgrade-required", True),
        (STATE, "", "upgrade-required", True),
        (STATE, "upgrade-done", "upgrade-required", True),
        (STATE, "node-maintenance-required", "upgrade-required", True),
        (STATE, "upgrade-done", "drain-required", True),
        (STATE, "cordon-required", None, True),
    ],
)
def test_the_operator_is_denied_only_what_no_fresh_read_produces(key, live, sent, allowed):
    assert store(labels(key, live), "gpu-operator", {key: sent}) == (labels(key, sent) if allowed else None)


@pytest.mark.parametrize(
    ("account", "live", "sent", "stored"),
    [
        ("nvidia-driver", "true", D, D),
        ("nvidia-driver", D, "true", "true"),
        ("nvidia-driver", "false", D, "false"),
        ("nvidia-driver", "false", None, "false"),
        ("nvidia-driver", "true", "false", "true"),
        ("nvidia-driver", "true", "", "true"),
        ("nvidia-driver", "true", None, "true"),
        ("nvidia-driver", M, "", M),
        ("nvidia-driver", M, D, f"{M}_{D}"),
        ("nvidia-driver", D, M, "true"),
        ("nvidia-driver", "true", f"{M}_{D}", D),
        ("nvidia-driver", f"canary_{D}", "true", "canary"),
        ("nvidia-driver", None, D, None),
        ("nvidia-driver", None, "true", None),
        ("nvidia-driver", None, "", ""),
        ("nvidia-driver", "", "true", ""),
        ("nvidia-driver", "true", "pre-installed", "true"),
        ("nvidia-driver", "x" * 37, D, "x" * 37 + f"_{D}"),
        ("nvidia-driver", "x" * 38, "x" * 38 + f"_{D}", "x" * 38),
        ("nvidia-mig-manager", D, M, f"{M}_{D}"),
        ("nvidia-mig-manager", D, "true", D),
        ("nvidia-mig-manager", f"{M}_{D}", "true", D),
        ("nvidia-mig-manager", "canary", M, f"canary_{M}"),
        ("nvidia-mig-manager", None, M, M),
        ("nvidia-mig-manager", "", "true", "true"),
        ("nvidia-mig-manager", None, "false", None),
        ("nvidia-cc-manager", D, f"{D}_{C}", f"{C}_{D}"),
        ("nvidia-vgpu-device-manager", f"{C}_{D}", V, f"{C}_{D}"),
        ("nvidia-vgpu-device-manager", C, "true", C),
    ],
)
def test_a_manager_changes_only_its_own_pause(account, live, sent, stored):
    assert store(labels(PLUGIN, live), account, {PLUGIN: sent}) == labels(PLUGIN, stored)


@pytest.mark.parametrize(
    ("account", "live", "stored"),
    [
        ("nvidia-driver", "true", "pre-installed"),
        ("nvidia-driver", None, "pre-installed"),
        ("nvidia-driver", "false", "false"),
        ("nvidia-cc-manager", "true", "true"),
    ],
)
def test_a_pre_installed_driver(account, live, stored):
    assert store(labels(DRIVER, live), account, {DRIVER: "pre-installed"}) == {DRIVER: stored}


@pytest.mark.parametrize(
    ("account", "manager", "validator", "patch", "stored"),
    [
        ("nvidia-vgpu-manager", "true", V, {VGPU_MANAGER: D, VALIDATOR: f"{V}_{D}"}, D),
        ("nvidia-cc-manager", "true", V, {VGPU_MANAGER: C, VALIDATOR: C}, C),
        ("nvidia-cc-manager", "true", V, {VGPU_MANAGER: C, VALIDATOR: "false"}, C),
        ("nvidia-cc-manager", "true", V, {VGPU_MANAGER: C}, V),
        ("nvidia-cc-manager", "false", V, {VGPU_MANAGER: C, VALIDATOR: C}, f"{V}_{C}"),
        ("nvidia-vgpu-device-manager", D, D, {VALIDATOR: V}, D),
    ],
)
def test_the_pause_of_a_stopped_vgpu_manager_goes(account, manager, validator, patch, stored):
    assert store({VGPU_MANAGER: manager, VALIDATOR: validator}, account, patch)[VALIDATOR] == stored


@pytest.mark.parametrize(
    ("user", "writer"),
    [
        ("system:serviceaccount:gpu-operator:gpu-operator", "operator"),
        ("system:serviceaccount:gpu-operator:nvidia-vfio-manager", "driver-manager"),
        ("system:serviceaccount:gpu-operator:nvidia-gpu-driver-default-ubuntu24.04", "driver-manager"),
        ("system:serviceaccount:gpu-operator:nvidia-vgpu-driver-a-rhel9", "driver-manager"),
        ("system:serviceaccount:gpu-operator:nvidia-vgpu-manager-a-rhel9", "driver-manager"),
        ("system:serviceaccount:gpu-operator:nvidia-dra-driver-kubeletplugin", None),
        ("system:serviceaccount:gpu-operator:gpu-operator-2", None),
        ("system:serviceaccount:default:gpu-operator", None),
        ("gpu-operator", None),
    ],
)
def test_who_is_a_known_writer(user, writer):
    assert Config().writer_table.of_user(user) == writer


def test_config_moves_and_extends_the_table_and_a_manager_wins_an_overlap():
    table = Config.model_validate(
        {"operatorNamespace": "gpu", "writers": {"operator": ["nvidia-*"]}}
    ).writer_table
    assert table.of_user("system:serviceaccount:gpu:nvidia-fork") == "operator"
    assert table.of_user("system:serviceaccount:gpu:nvidia-driver") == "driver-manager"
    assert table.of_user("system:serviceaccount:gpu-operator:gpu-operator") is None


def test_a_denial_names_the_key_and_both_values_and_carries_no_repair():
    live = {PLUGIN: "false", DRIVER: "false"}
    assert answer(account_user("gpu-operator"), live, {PLUGIN: "true", DRIVER: None}) == {
        "uid": "u",
        "allowed": False,
        "status": {
            "code": 409,
            "reason": "Conflict",
            "message": f'[operator-stale-overwrite] {PLUGIN} is "false", so "true" comes from a stale read; '
            "read the node again",
        },
        "auditAnnotations": {"denied": "operator-stale-overwrite"},
    }


@pytest.mark.parametrize(
    ("account", "rule"), [("gpu-operator", "operator-stale-overwrite"), ("nvidia-driver", "manager-opt-out")]
)
def test_warn_and_off_change_nothing(account, rule):
    write = (account_user(account), {PLUGIN: "false"}, {PLUGIN: "true"})
    for config in ({"rules": {rule: "warn"}}, {"trial": True}):
        warned = answer(*write, **config)
        assert warned["allowed"] and "patch" not in warned
        assert "not enforced" in warned["warnings"][0]
    assert answer(*write, rules={rule: "off"}, trial=True) == {"uid": "u", "allowed": True}


@pytest.mark.parametrize("operation", ["CREATE", "DELETE"])
def test_only_an_update_is_judged(operation):
    review = node_review(account_user("gpu-operator"), {PLUGIN: "false"}, {PLUGIN: "true"})
    review["request"]["operation"] = operation
    assert guard_node(parse_review(json.dumps(review).encode()), Config()).rulings == ()


def test_every_label_is_repaired_but_the_warnings_are_bounded():
    live = {f"{PLUGIN}-{number}": "false" for number in range(150)}
    response = answer(account_user("nvidia-driver"), live, dict.fromkeys(live, "true"))
    assert (len(json.loads(base64.b64decode(response["patch"]))), len(response["warnings"])) == (150, 100)


def test_an_internal_error_lets_the_write_through():
    request = parse_review(json.dumps(node_review("a", {}, {})).encode())
    response = json.loads(encode_response("u", Hook("Node", lambda _: 1 / 0).judge(request)))["response"]
    assert response["allowed"] is True
    assert response["auditAnnotations"] == {"warned": "internal-error"}


VALID = re.compile(r"(?=.{0,63}\Z)([A-Za-z0-9]([\w.-]*[A-Za-z0-9])?)?", re.ASCII)
WORDS = st.sampled_from(["true", "false", "", D, M, V, C, "a-", "x" * 30]) | st.text("ab-._", max_size=5)
VALUES = st.lists(WORDS, min_size=1, max_size=4).map("_".join)
KEYS = st.sampled_from([VALIDATOR, VGPU_MANAGER, DRIVER])


@settings(max_examples=1000)
@given(
    st.sampled_from(MANAGERS),
    st.dictionaries(KEYS, VALUES.filter(VALID.fullmatch)),
    st.dictionaries(KEYS, st.none() | VALUES | st.just("pre-installed"), min_size=1),
)
def test_a_repair_is_valid_and_idempotent(account, live, patch):
    stored = store(live, account, patch)
    assert all(VALID.fullmatch(value) for value in stored.values())
    assert store(live, account, {key: stored.get(key) for key in patch}) == stored


def test_of_the_real_operators_writes_only_the_stale_one_is_refused_and_none_is_altered(captured):
    verdicts = {
        file.name: guard_node(parse_review(file.read_bytes()), Config())
        for file in (captured / "node-reviews").glob("*.json")
    }
    assert {verdict.writer for verdict in verdicts.values()} == {"operator"}
    assert {name: verdict.outcome for name, verdict in verdicts.items() if verdict.rulings} == {
        "STALE--operator-overwrites-admin.json": "denied"
    }


DCGM, DRA_DRIVER = "nvidia.com/gpu.deploy.dcgm", "nvidia.com/gpu.deploy.dra-driver"


@pytest.mark.parametrize("old", ["false", ""])
@pytest.mark.parametrize(("account", "pause"), list(zip(MANAGERS, (D, M, V, C), strict=True)))
def test_an_old_off_in_a_pause_pauses_and_the_admins_true_outlives_the_resume(account, pause, old):
    paused = store({PLUGIN: "true", VALIDATOR: "true"}, account, {PLUGIN: old, VALIDATOR: pause})
    assert paused == {PLUGIN: pause, VALIDATOR: pause}
    assert store(paused, account, {PLUGIN: old, VALIDATOR: "true"}) == {PLUGIN: "true", VALIDATOR: "true"}


@pytest.mark.parametrize(
    ("account", "live", "patch", "stored"),
    [
        ("nvidia-driver", {DCGM: D, DRA_DRIVER: "true"}, {DRA_DRIVER: "false"}, D),
        ("nvidia-mig-manager", {DCGM: M, PLUGIN: "true"}, {PLUGIN: "false", DCGM: M}, M),
        ("nvidia-mig-manager", {DCGM: M, PLUGIN: "true"}, {PLUGIN: "false", DCGM: "true"}, "true"),
        ("nvidia-mig-manager", {DCGM: D, PLUGIN: "true"}, {PLUGIN: "false"}, "true"),
        ("nvidia-driver", {DCGM: "true", PLUGIN: M}, {PLUGIN: "", DCGM: D}, f"{M}_{D}"),
    ],
)
def test_a_pause_that_is_laid_already_tells_a_second_pause_from_a_resume(account, live, patch, stored):
    assert store(live, account, patch)[next(iter(patch))] == stored


def test_of_the_real_managers_writes_only_the_stale_one_is_altered(captured):
    patches = {
        file.name: guard_node(parse_review(file.read_bytes()), Config()).patch
        for file in (captured / "manager-reviews").glob("*.json")
    }
    path = "/metadata/labels/nvidia.com~1gpu.deploy.device-plugin"
    assert len(patches) > 20
    assert {name: patch for name, patch in patches.items() if patch} == {
        "mig-manager-STALE--01-pause-with-old-false.json": [{"op": "add", "path": path, "value": M}]
    }
