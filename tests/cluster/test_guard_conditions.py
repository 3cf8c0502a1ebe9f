"""Whatever the chart's conditions keep from the guard, its rules would have let pass unchanged."""

from collections import Counter

from dev.chart import POLICIES, WEBHOOKS, admission_objects, registered
from dev.processes import free_port
from dev.writes import account_client
from gpuconfig.settings.config import Config
from tests.support.random_writes import OWN_PAUSE, random_cases, send


def statuses(plane, objects, cases):
    clients = {account: account_client(plane, account) for account in OWN_PAUSE}
    with registered(plane, objects):
        return [send(clients[case.account], plane.create_node(case.live), case)[0] for case in cases]


def nvidia_labels(labels):
    return {key: value for key, value in labels.items() if key.startswith("nvidia.com/")}


def test_the_guard_is_called_whenever_a_rule_would_fire(own_plane):
    """The server is dead and the hook fails closed, so a call is a 500."""
    values = {"nodeWebhooks": {"failurePolicy": "Fail"}}
    guard = admission_objects(own_plane, f"https://127.0.0.1:{free_port()}", values, WEBHOOKS[:1])
    cases, seen = list(random_cases(600, seed=1)), Counter()
    for case, status in zip(cases, statuses(own_plane, guard, cases), strict=True):
        changes = nvidia_labels(case.live) != nvidia_labels(case.sent)
        if case.by_python(Config()).rulings or (changes and case.account == "nvidia-vgpu-device-manager"):
            assert status == 500, case
        elif not changes or (case.account == "gpu-operator" and case.live.items() <= case.sent.items()):
            assert status == 200, case
        seen[status, changes] += 1
    assert seen[200, True] > 150 and seen[500, True] > 150


def test_the_stale_write_policy_refuses_exactly_what_the_rules_deny(own_plane):
    cases = [case for case in random_cases(1000, seed=2) if case.account == "gpu-operator"]
    expected = [422 if case.by_python(Config()).outcome == "denied" else 200 for case in cases]
    assert statuses(own_plane, admission_objects(own_plane, "", {}, POLICIES), cases) == expected
    assert 20 < expected.count(422) < 150
