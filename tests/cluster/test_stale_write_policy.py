import itertools

import pytest

from dev.chart import POLICIES, WEBHOOKS, admission_objects, registered
from dev.reviews import account_user
from dev.webhook import guarded
from dev.writes import account_client, write_labels
from gpuconfig.settings.config import Config
from webhook.guard.hook import guard_write
from webhook.review import LabelWrite

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
STATE = "nvidia.com/gpu-driver-upgrade-state"
STATES = [None, "", "upgrade-done", "upgrade-required", "node-maintenance-required", "drain-required"]
CASES = [
    *itertools.product([PLUGIN, "nvidia.com/mig.config"], *[[None, "", "true", "false"]] * 2),
    *itertools.product([STATE], STATES, [None, "upgrade-required", "upgrade-done"]),
    ("nvidia.com/gpu.present", "true", "false"),
    ("nvidia.com/mig.config.state", "pending", "success"),
]
STALE = [(PLUGIN, "false", "true"), (STATE, "drain-required", "upgrade-required")]


def by_policy(plane, client, key, live, sent):
    answer = write_labels(client, plane.create_node({} if live is None else {key: live}), {key: sent})
    return "denied" if answer.status != 200 else "warned" if answer.warnings else "allowed"


def by_python(settings, user, key, live, sent):
    write = LabelWrite(*({} if value is None else {key: value} for value in (live, sent)))
    rulings = guard_write(user, write, Config.model_validate(settings)).rulings
    return next((str(ruling.outcome) for ruling in rulings if ruling.finding.enforced == "denied"), "allowed")


def policy(plane, settings):
    return registered(plane, admission_objects(plane, "", settings, POLICIES))


@pytest.mark.parametrize(
    ("settings", "stale_outcomes"),
    [
        ({}, ["denied", "denied"]),
        ({"rules": {"operator-stale-overwrite": "warn"}}, ["warned", "denied"]),
        ({"rules": {"operator-stale-upgrade": False}, "trial": True}, ["warned", "allowed"]),
    ],
)
def test_the_policy_and_the_python_rules_agree(own_plane, settings, stale_outcomes):
    operator = account_client(own_plane, "gpu-operator")
    with policy(own_plane, settings):
        outcomes = {case: by_policy(own_plane, operator, *case) for case in CASES}
    assert outcomes == {case: by_python(settings, account_user("gpu-operator"), *case) for case in CASES}
    assert [outcomes[case] for case in STALE] == stale_outcomes


def test_it_follows_the_same_accounts(own_plane):
    settings = {"operatorNamespace": "gpu", "writers": {"operator": ["nvidia-*", "a.b"]}}
    expected = {
        ("gpu-operator", "gpu"): "denied",
        ("nvidia-fork", "gpu"): "denied",
        ("a.b", "gpu"): "denied",
        ("axb", "gpu"): "allowed",
        ("nvidia-mig-manager", "gpu"): "allowed",
        ("gpu-operator", "gpu-operator"): "allowed",
    }
    with policy(own_plane, settings):
        for account, outcome in expected.items():
            assert by_policy(own_plane, account_client(own_plane, *account), *STALE[0]) == outcome
            assert by_python(settings, account_user(*account), *STALE[0]) == outcome
        assert by_policy(own_plane, own_plane.admin, *STALE[0]) == "allowed"


def test_the_webhooks_conflict_comes_first_and_the_policy_takes_over_when_it_is_down(own_plane):
    operator, node = account_client(own_plane, "gpu-operator"), own_plane.create_node({PLUGIN: "false"})
    values = {"nodeWebhooks": {"timeoutSeconds": 30}}
    with guarded(own_plane, values=values, kinds=WEBHOOKS + POLICIES) as webhook:
        assert write_labels(operator, node, {PLUGIN: "true"}).status == 409
        webhook.stop()
        answer = write_labels(operator, node, {PLUGIN: "true"})
    assert answer.status == 422
    assert f'[operator-stale-overwrite] {PLUGIN} is "false", so "true"' in answer.message
