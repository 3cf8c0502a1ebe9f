"""`status` reads a large cluster's pods as a table. Over seeded fleets, that agrees with the full read."""

import random
import string
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from dev.control_plane import NODES
from dev.fleet_objects import LONG_AGO, OPERANDS, operand_pod, serving_node, waiting
from dev.operator_objects import installed_operator
from dev.processes import wait_until
from gpuconfig.settings.config import Config
from gpuwarden.audit.doubts import doubts_about
from gpuwarden.audit.run import audit_of
from gpuwarden.fleet.clock import Clock
from gpuwarden.fleet.fleet import Doubts
from gpuwarden.sources import pod_sketches
from gpuwarden.sources.cluster import ClusterSource
from gpuwarden.sources.reader import FleetReader
from gpuwarden.views.status import status_of
from kubeio.client import Client
from kubeio.errors import ApiError
from tests.support.fleet import gpuwarden

PODS = "/api/v1/namespaces/gpu-operator/pods"
NAMES = [f"gpu-{number}" for number in range(12)]
# The API server stamps what it creates with the present, so the fleet is judged a day later.
NOW = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
UPGRADE, PLUGIN = "nvidia.com/gpu-driver-upgrade-state", "nvidia.com/gpu.deploy.device-plugin"
CRASHED = {"exitCode": 1, "reason": "Error", "startedAt": LONG_AGO, "finishedAt": LONG_AGO}
POD_STATES = [
    {"main": waiting("CrashLoopBackOff", 9)},
    {"main": waiting("ImagePullBackOff")},
    {"main": {"state": {"running": {"startedAt": LONG_AGO}}}},
    {"main": {"ready": True, "restartCount": 7, "lastState": {"terminated": CRASHED}}},
    {"init": waiting("CrashLoopBackOff", 4)},
    {"init": {"state": {"running": {"startedAt": LONG_AGO}}}},
    None,
]
NODE_LABELS = [
    {UPGRADE: "upgrade-required"},
    {UPGRADE: "pod-restart-required"},
    {PLUGIN: "paused-for-mig-change"},
    {PLUGIN: "False"},
    {"nvidia.com/mig.config.state": "failed"},
    {"nvidia.com/gpu.present": None},
]


def ago(seconds):
    return f"{NOW - timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%SZ}"


def made_by_daemon_set(dice, operand, node, state, ready_for=7200, visible="all"):
    pod = operand_pod(operand, node, **state)
    pod["metadata"] = {
        "name": f"{operand}-{''.join(dice.choices(string.ascii_lowercase, k=5))}",
        "labels": {"controller-revision-hash": f"{operand}-{len(visible)}"},
    }
    pod["spec"]["containers"][0]["env"] = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": visible}]
    pod["status"]["conditions"][0]["lastTransitionTime"] = ago(ready_for)
    return pod


def cuda_test(node, phase="Succeeded"):
    spec = {"nodeName": node, "containers": [{"name": "nvidia-cuda-validator", "image": "validator"}]}
    metadata = {"name": f"nvidia-cuda-validator-{node[4:]:0>5}"}
    return {"metadata": metadata, "spec": spec, "status": {"phase": phase}}


def well(dice, name):
    return serving_node(name), [
        *(made_by_daemon_set(dice, each, name, {}) for each in OPERANDS),
        cuda_test(name),
    ]


def drawn(dice, name):
    labels = {UPGRADE: "upgrade-done"} | (dice.choice(NODE_LABELS) if dice.random() < 0.25 else {})
    node = serving_node(name, labels, {"nvidia.com/gpu": dice.choice([8, 8, 8, 4, 0])})
    node["spec"]["unschedulable"] = dice.random() < 0.1
    pods = [cuda_test(name, dice.choice(["Succeeded"] * 9 + ["Failed"]))]
    for operand in OPERANDS:
        if (state := dice.choice(POD_STATES) if dice.random() < 0.05 else {}) is not None:
            ready_for = 20 if dice.random() < 0.15 else dice.randrange(3600, 7200)
            visible = "0,1,2,3" if operand == "device-plugin" and dice.random() < 0.3 else "all"
            pods.append(made_by_daemon_set(dice, operand, name, state, ready_for, visible))
    return node, pods


@pytest.fixture(scope="module")
def site(own_plane):
    with installed_operator(own_plane, {}):
        for account in ("default", *(f"nvidia-{each}" for each in OPERANDS)):
            own_plane.ensure_account("gpu-operator", account)
        yield own_plane


@pytest.fixture(autouse=True)
def small_fleets_count_as_large(monkeypatch):
    monkeypatch.setattr(pod_sketches, "FEWEST_SKETCHED", 0)
    monkeypatch.setattr(pod_sketches, "MOST_NODES_READ_SINGLY", 1)
    monkeypatch.setattr(FleetReader, "_clock", lambda _: Clock(NOW))


def lay_out(site, members):
    def add(pod):
        site.admin.create(PODS, pod)
        site.admin.patch(f"{PODS}/{pod['metadata']['name']}/status", {"status": pod["status"]})

    site.admin.delete(PODS, {"gracePeriodSeconds": 0})
    site.admin.delete(NODES)
    for node, _ in members:
        site.admin.create(NODES, node)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, [pod for _, pods in members for pod in pods]))
    stored = site.admin.get(PODS)["items"]
    wait_until(lambda: site.admin.cached_list(PODS, {})["items"] == stored, "the API server's cache")


def read(site, doubts=None):
    fleet = FleetReader(ClusterSource(site.admin, may_lag=True), Config()).fleet(doubts=doubts)
    audit = audit_of(fleet)
    sketches = sum(pod.is_sketch for pods in fleet.cluster.pods.values() for pod in pods)
    return (status_of(audit), list(audit.findings)), sketches


@pytest.mark.parametrize("seed", range(16))
def test_the_quick_way_and_the_full_read_agree(site, seed):
    dice = random.Random(seed)
    lay_out(site, [drawn(dice, name) for name in NAMES])
    (quick, sketches), (full, none) = read(site, doubts_about), read(site)
    assert (quick, sketches > 0, none) == (full, True, 0)


def test_a_fleet_that_is_well_has_one_node_read_whole(site):
    dice = random.Random(0)
    lay_out(site, [well(dice, name) for name in NAMES])
    (status, _), sketches = read(site, doubts_about)
    assert (status["total"]["states"], sketches) == ({"serving": 12}, 88)


@pytest.mark.parametrize("share", [1, 0.01])
def test_a_plugin_that_has_just_become_ready_excuses_its_node(site, monkeypatch, share):
    """Its row looks like any other. With the small share, one list of every pod settles the doubt."""
    monkeypatch.setattr(pod_sketches, "MOST_NODES_READ_SINGLY", share)
    dice = random.Random(0)
    pods = [made_by_daemon_set(dice, each, "gpu-late", {}, 20) for each in OPERANDS]
    pods[0]["metadata"]["name"] = "driver-zzzzz"
    lay_out(site, [*(well(dice, name) for name in NAMES), (serving_node("gpu-late", offers={}), pods)])
    states = [
        read(site, doubts)[0][0]["total"]["states"] for doubts in (lambda _: Doubts((), ()), doubts_about)
    ]
    assert states == [{"serving": 12, "not-serving": 1}, {"serving": 12, "starting": 1}]


def test_a_server_without_tables_is_read_in_full(site, monkeypatch):
    def refusing(client, path, params, *, accept="", lean=None):
        if "Table" in accept:
            raise ApiError(406, "NotAcceptable", "no tables")
        return cached_list(client, path, params, lean=lean)

    dice, cached_list = random.Random(0), Client.cached_list
    lay_out(site, [well(dice, name) for name in NAMES[:3]])
    monkeypatch.setattr(Client, "cached_list", refusing)
    (status, _), sketches = read(site, doubts_about)
    assert (status["total"]["states"], sketches) == ({"serving": 3}, 0)


def test_only_status_takes_the_quick_way(site, monkeypatch):
    def noting(sketches):
        takers.append(command[0])
        return sketch(sketches)

    dice, takers, sketch = random.Random(0), [], pod_sketches._PodSketches.read
    lay_out(site, [well(dice, name) for name in NAMES[:3]])
    monkeypatch.setattr(pod_sketches._PodSketches, "read", noting)
    for command in (["status"], ["audit"], ["explain", "gpu-0"], ["unpause", "gpu-0", "--yes"]):
        assert gpuwarden(*command, kubeconfig=site.kubeconfig).exit_code == 0
    assert takers == ["status"]
