"""The pod hooks as the chart renders them."""

import pytest

from dev.chart import PATIENT, admission_objects, registered, render
from dev.operand_pods import device_plugin_pod, gpu_pod, operator_validator_pod
from dev.processes import free_port
from dev.webhook import guarded
from tests.support.pod_admission import admit, changed, namespace, opted_in, reviews

MUTATING = ["MutatingWebhookConfiguration"]
OPERANDS_OFF = {"inject-vgpu-validator": "off", "inject-plugin-validator": False, "inject-config-sync": "off"}


def hooks(values):
    found = [each for each in render(values) if each["kind"] in MUTATING]
    return {hook["name"].partition(".")[0]: hook for each in found for hook in each["webhooks"]}


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ({"rules": {"inject-preflight": False, "inject-config-sync": "off"}}, ["guard", "operands"]),
        ({"rules": OPERANDS_OFF | {"inject-preflight": "warn"}}, ["guard", "preflight"]),
        ({"nodeWebhooks": {"guard": False}}, ["operands", "preflight"]),
        ({"nodeWebhooks": {"guard": False}, "rules": OPERANDS_OFF | {"inject-preflight": "off"}}, []),
    ],
)
def test_a_hook_with_nothing_to_do_is_left_out(values, names):
    assert list(hooks(values)) == names


def test_pods_start_while_the_webhook_is_down(plane):
    values = {"operatorNamespace": namespace(plane)}
    objects = admission_objects(plane, f"https://127.0.0.1:{free_port()}", values, MUTATING)
    for hook in objects[0]["webhooks"][1:]:
        assert (hook["failurePolicy"], hook["timeoutSeconds"], hook["reinvocationPolicy"]) == (
            "Ignore",
            2,
            "Never",
        )
    with registered(plane, objects):
        assert changed(plane, values["operatorNamespace"], device_plugin_pod()) == set()
        assert changed(plane, opted_in(plane), gpu_pod()) == set()


def test_the_chart_and_the_server_agree_on_more_resource_names(plane):
    settings = {"injection": {"gpuResources": ["volcano.sh/vgpu-number", "nvidia.com/gpu-*", "*pu"]}}
    gpus = ("volcano.sh/vgpu-number", "nvidia.com/gpu-10gb", "a.example/tpu", "nvidia.com/gpu")
    others = ("volcano-sh/vgpu-number", "volcano.sh/vgpu-numbers", "x.volcano.sh/vgpu-number", "cpu")
    where = opted_in(plane)
    with guarded(plane, settings, values=PATIENT | settings, kinds=MUTATING) as webhook:
        pods = {name: gpu_pod({"limits": {name: "1"}}) for name in gpus + others}
        assert tuple(name for name, pod in pods.items() if admit(plane, where, pod).injections) == gpus
        assert reviews(webhook) == 4


def test_a_trial_only_warns_and_what_is_off_is_never_sent(plane):
    operator = namespace(plane)
    settings = {"operatorNamespace": operator, "trial": True, "rules": {"inject-plugin-validator": "off"}}
    with guarded(plane, settings, values=PATIENT | settings, kinds=MUTATING) as webhook:
        admit(plane, operator, operator_validator_pod())
        admit(plane, operator, gpu_pod())
        assert reviews(webhook) == 0
        for where, pod in ((operator, device_plugin_pod()), (opted_in(plane), gpu_pod())):
            assert changed(plane, where, pod) == set()
            (warning,) = admit(plane, where, pod).warnings
            assert "(not enforced; would be injected)" in warning


def test_a_trial_counts_a_pod_once_that_both_hooks_would_match(plane):
    operator = opted_in(plane)
    settings = {"operatorNamespace": operator, "trial": True}
    pod = device_plugin_pod()
    pod["spec"]["containers"][0]["resources"] = {"limits": {"nvidia.com/gpu": "1"}}
    with guarded(plane, settings, values=PATIENT | settings) as webhook:
        admit(plane, operator, pod, store=True)
        assert webhook.metric("gpuwarden_rule_held_back_total", rule="inject-config-sync") == 1


def test_a_users_pod_among_operands_gets_preflight_only_if_the_namespace_asks(plane):
    asks, silent = opted_in(plane), namespace(plane)
    settings = {"operatorNamespace": asks, "injection": {"extraNamespaces": [silent]}}
    marks = [
        {"args": ["--like=config-manager"]},
        {"command": ["cat", "vgpu-manager-ready"]},
        {"env": [{"name": "COMPONENT", "value": "plugin"}]},
    ]
    with guarded(plane, settings, values=PATIENT | settings, kinds=MUTATING) as webhook:
        assert admit(plane, asks, gpu_pod()).injections == ["inject-preflight"]
        assert admit(plane, asks, device_plugin_pod()).injections == ["inject-config-sync"]
        for fields in [{}, *marks]:
            pod = gpu_pod(initContainers=[{"name": "first", "image": "tool", **fields}])
            assert changed(plane, silent, pod) == set()
        assert reviews(webhook) == 5


def test_a_webhook_that_cannot_list_limit_ranges_lowers_only_what_would_be_pinned(plane):
    where = opted_in(plane)
    with guarded(plane, {}, kinds=MUTATING, kubeconfig=plane.service_account(where, "blind", [])):
        for memory, cpu in (({}, "2"), ({"memory": "1Gi"}, "1999m")):
            pod = gpu_pod({"limits": {"nvidia.com/gpu": "1", "cpu": "2", **memory}})
            assert admit(plane, where, pod).spec["initContainers"][0]["resources"]["limits"]["cpu"] == cpu
