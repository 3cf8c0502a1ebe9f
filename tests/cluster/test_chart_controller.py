"""The controller's part of the chart: what it renders, and what its token can do."""

import shlex
import shutil
import subprocess

import pytest
import yaml

from dev.chart import ADMISSION, CHART, POLICIES, WEBHOOKS, render, settle
from dev.control_plane import NODES
from dev.controller import enforcing
from dev.processes import wait_until
from dev.tools import ROOT, tool
from gpuconfig.settings.config import Config
from gpuwarden.objects.node import Node
from kubeio.client import Client
from kubeio.errors import ApiError
from tests.support.charts import helm_install, installed, one
from tests.support.controller import CLOSED, FOREIGN, HELD, PLUGIN, QUARANTINE, RECORD, STARTUP, Site
from tests.support.fleet import gpuwarden

NAME = "gpuwarden-controller"
ALONE = {"webhook": {"enabled": False}, "agent": {"enabled": False}}
DCGM, GFD = (f"nvidia.com/gpu.deploy.{each}" for each in ("dcgm", "gpu-feature-discovery"))
MIG, DRIVER = "paused-for-mig-change", "paused-for-driver-upgrade"


def kinds(objects):
    return {each["kind"] for each in objects if each["metadata"]["name"] == NAME}


def pod_of(objects):
    return one(objects, "Deployment", NAME)["spec"]["template"]


def config_of(objects):
    return Config.model_validate(
        yaml.safe_load(pod_of(objects)["metadata"]["annotations"]["gpuwarden.dev/config"])
    )


def writes_of(objects):
    """Besides the Events for pods."""
    rules = [
        each for each in one(objects, "ClusterRole", NAME)["rules"] if each["apiGroups"] != ["events.k8s.io"]
    ]
    return [
        (*rule["resources"], verb) for rule in rules for verb in set(rule["verbs"]) - {"get", "list", "watch"}
    ]


@pytest.mark.parametrize(
    ("webhook", "enabled", "is_there"),
    [(True, None, True), (False, None, False), (False, True, True), (True, False, False)],
)
def test_it_follows_the_webhook_unless_it_is_set(webhook, enabled, is_there):
    assert (
        bool(kinds(render({"webhook": {"enabled": webhook}, "controller": {"enabled": enabled}}))) == is_there
    )


@pytest.mark.parametrize(
    ("values", "writes"),
    [
        ({}, []),
        (enforcing() | {"trial": True}, []),
        ({"controller": {"quarantine": {"mode": False}}}, []),
        ({"controller": {"pauses": {"mode": "enforce"}}}, [("nodes", "patch")]),
    ],
)
def test_it_may_write_a_node_only_while_it_enforces_and_then_under_its_policy(values, writes):
    objects = render(values)
    assert (writes_of(objects), set(POLICIES) <= kinds(objects)) == (writes, bool(writes))


def test_its_settings_reach_it_and_its_pod_tolerates_our_taints():
    values = {"quarantine": {"maxNodes": 3, "releaseAfterSeconds": 604800}, "startup": {"mode": False}}
    objects = render({"controller": values | {"tolerations": [{"key": "mine"}]}})
    settings = config_of(objects).controller

    assert (settings.quarantine.max_nodes, settings.quarantine.release_after_seconds) == (3, 604800)
    assert settings.startup.mode == "off"
    assert [each["key"] for each in pod_of(objects)["spec"]["tolerations"]] == ["mine", QUARANTINE, STARTUP]
    assert config_of(render()).controller == Config().controller


@pytest.mark.parametrize(
    "quarantine",
    [{"maxNodes": 0}, {"maxNodes": "0%"}, {"maxNodes": "101%"}, {"mode": "on"}, {"afterSeconds": -1}],
)
def test_what_the_controller_would_refuse_stops_the_render(quarantine):
    with pytest.raises(RuntimeError, match=next(iter(quarantine))):
        render({"controller": {"quarantine": quarantine}})


def test_with_the_values_of_the_last_release_it_has_todays_defaults(tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(ROOT / "tests/released/values.yaml", chart / "values.yaml")

    def rendered(*flags):
        text = subprocess.check_output(
            [tool("helm"), "template", "gpuwarden", chart, "-n", "gpuwarden", *flags]
        )
        return list(filter(None, yaml.safe_load_all(text)))

    assert pod_of(rendered())["spec"] == pod_of(render())["spec"]
    assert (config_of(rendered()).controller, writes_of(rendered())) == (Config().controller, [])
    assert writes_of(rendered("--set=controller.quarantine.mode=enforce")) == [
        ("nodes", "patch"),
        ("nodes/status", "patch"),
    ]


def labels(changes):
    return {"metadata": {"labels": changes}}


def taints(*each):
    return {"spec": {"taints": list(each)}}


CLOSE, OPEN, CORDON = taints(FOREIGN, HELD, CLOSED), taints(FOREIGN), {"spec": {"unschedulable": True}}
LIFT = labels({PLUGIN: "true", DCGM: f"canary_{DRIVER}", GFD: DRIVER})
NEVER = [
    taints(HELD),
    taints(FOREIGN, HELD, CLOSED | {"effect": "NoExecute"}),
    taints(FOREIGN, HELD, {"key": "other", "effect": "NoSchedule"}),
    taints(FOREIGN, HELD | {"effect": "NoExecute"}),
    labels({PLUGIN: "false"}),
    labels({PLUGIN: None}),
    labels({PLUGIN: DRIVER}),
    labels({DCGM: "true"}),
    labels({"nvidia.com/gpu.deploy.driver": MIG}),
    labels({"pool": "other"}),
    {"metadata": {"annotations": {"other": "1"}}},
    {"metadata": {"finalizers": ["example.com/keep"]}},
    {"spec": {"podCIDR": "10.0.0.0/24"}},
]


@pytest.fixture(scope="module")
def site(own_plane):
    site = Site(own_plane)
    paused = {PLUGIN: MIG, DCGM: f"canary_{MIG}_{DRIVER}", GFD: f"{MIG}_{DRIVER}"}
    site.add("gpu-1", "False", paused, taints=[FOREIGN, HELD])
    site.add("cordoned", unschedulable=True)
    site.add("hands-off", annotations={"gpuwarden.dev/hands-off": ""})
    return site


def as_controller(plane):
    return Client(str(plane.write_kubeconfig({"token": plane.token("gpuwarden", NAME)})))


def may(client, patch, node="gpu-1"):
    try:
        client.patch(f"{NODES}/{node}", patch, params={"dryRun": "All"})
    except ApiError as error:
        if error.status != 403:
            raise
        return False
    return True


@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        ({"quarantine": {"mode": "enforce", "method": "taint"}}, [CLOSE]),
        ({"quarantine": {"mode": "enforce"}}, [CLOSE, CORDON]),
        ({"pauses": {"mode": "enforce"}}, [LIFT]),
        ({"startup": {"mode": "enforce"}}, [OPEN]),
    ],
)
def test_the_policy_holds_its_token_to_the_fields_of_what_is_enforced(site, settings, allowed):
    record = {"metadata": {"annotations": {RECORD: "{}"}}}
    with installed(site.plane, ALONE | {"controller": settings | {"enabled": True}}):
        client = as_controller(site.plane)
        wait_until(lambda: may(client, record), "its rights")

        assert [each for each in (CLOSE, CORDON, LIFT, OPEN, *NEVER) if may(client, each)] == allowed
        assert not may(client, record, "hands-off")
        assert not may(client, taints(HELD), "cordoned")
        assert not may(client, {"spec": {"unschedulable": None}}, "cordoned")
        assert all(may(site.admin, each) for each in NEVER)


NFD = "feature.node.kubernetes.io/pci-{}.present"
SIGNS = {
    "nfd": ({NFD.format("10de"): "true"}, {}, True),
    "nfd-with-device": ({NFD.format("0302_10de_2330"): "true"}, {}, True),
    "operator": ({"nvidia.com/gpu.present": "true"}, {}, True),
    "plugin": ({}, {"capacity": {"nvidia.com/gpu": "8"}}, True),
    "sandbox-plugin": ({}, {"capacity": {"nvidia.com/GH100_H100": "8"}}, True),
    "agent": ({}, {"conditions": [{"type": "GPUHealthy", "status": "False"}]}, True),
    "bare": ({}, {}, False),
    "cpu": (
        {NFD.format("0300_1a03"): "true", "node-role.kubernetes.io/control-plane": ""},
        {"capacity": {"nvidia.com/hostdev": "1"}, "conditions": [{"type": "Ready", "status": "True"}]},
        False,
    ),
}


def test_it_may_close_only_a_node_with_a_sign_of_a_gpu_and_undo_its_marks_on_any(site):
    def add(name, labels, status, **parts):
        node = {"metadata": {"name": name, "labels": labels}, "status": status}
        site.admin.create(NODES, node)
        site.patch(name, **(taints() | parts))
        return Node.of(site.node(name))

    with installed(site.plane, ALONE | {"controller": enforcing()["controller"] | {"enabled": True}}):
        client = as_controller(site.plane)
        wait_until(lambda: may(client, CLOSE), "its rights")
        for name, (labels, status, has_gpu) in SIGNS.items():
            assert add(name, labels, status).is_gpu_node == has_gpu
            assert [may(client, each, name) for each in (taints(CLOSED), CORDON)] == [has_gpu] * 2, name

        add("marked", {}, {}, **taints(CLOSED, HELD), metadata={"annotations": {RECORD: "{}"}})
        assert may(client, taints() | {"metadata": {"annotations": {RECORD: None}}}, "marked")


def test_the_emergency_steps_stop_it_spare_its_policy_and_reopen_its_nodes(site):
    deployment = f"/apis/apps/v1/namespaces/gpuwarden/deployments/{NAME}"
    page = (
        (ROOT / "docs/guides/emergency.md")
        .read_text()
        .partition("## Switch everything off")[2]
        .split("```")[1]
    )
    commands = [shlex.split(line) for line in page.replace("\\\n", "").splitlines()[1:]]
    with installed(site.plane, enforcing()) as notes:
        assert f"delete deployment {NAME}\n  gpuwarden cleanup --controller-only --namespace" in notes
        site.add("closed", "False", taints=[FOREIGN, HELD, CLOSED])
        refused = gpuwarden(*commands[-1][1:], kubeconfig=site.plane.kubeconfig)
        assert refused.exit_code == 1 and "delete its Deployment first" in refused.stderr

        for command in commands[:2]:
            site.plane.run(*command)
        settle(site.plane, WEBHOOKS + POLICIES)
        cleaned = gpuwarden(*commands[-1][1:], kubeconfig=site.plane.kubeconfig)

        assert cleaned.exit_code == 0 and "closed has a failed GPU, and will take new pods" in cleaned.stderr
        assert (site.taints("closed"), site.admin.find(deployment)) == ([FOREIGN], None)
        assert "GPUHealthy" in str(site.node("closed")["status"])
        assert site.admin.find(f"{ADMISSION}/validatingadmissionpolicybindings/{NAME}")
        helm_install(site.plane, enforcing())
        assert site.admin.find(deployment)
