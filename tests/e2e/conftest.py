"""The chart on a real kubelet. The tests share one release, until `test_release.py` uninstalls it."""

import itertools
import os
import shlex
import subprocess
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from dev.control_plane import NODES
from dev.nvml import h100s
from dev.released import COMMIT, unpack_release
from dev.tools import ROOT
from dev.writes import write_labels
from tests.support.live_cluster import LiveCluster, eventually, is_ready
from tests.support.live_jobs import Jobs
from tests.support.live_release import GpuNode, Release

# Read now: the session hides it from every test.
KUBECONFIG = os.environ.get("KUBECONFIG")
REGISTRY = os.environ.get("E2E_REGISTRY") or "localhost"
BUILD = os.environ.get("E2E_BUILD") or "docker build"
LOAD = os.environ.get("E2E_LOAD") or "kind load docker-image"
RESTART_KUBELET = (
    os.environ.get("E2E_RESTART_KUBELET") or """sh -c 'docker exec "$0" systemctl restart kubelet'"""
)
REBOOT = os.environ.get("E2E_REBOOT")

ACCOUNTS = (
    "gpu-operator",
    "nvidia-device-plugin",
    "nvidia-driver",
    "nvidia-operator-validator",
    "nvidia-vgpu-device-manager",
)
PRIVILEGED = {"pod-security.kubernetes.io/enforce": "privileged"}


def run(setting, *arguments):
    command = [*shlex.split(setting), *map(str, arguments)]
    try:
        subprocess.run(command, check=True, env={**os.environ, "KUBECONFIG": KUBECONFIG})
    except FileNotFoundError:
        pytest.exit(f"{command[0]} is not installed; see the E2E_ variables in docs/development.md", 2)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    if not KUBECONFIG:
        pytest.exit("set KUBECONFIG to a cluster that these tests may change, such as a new one from kind", 2)
    cluster = LiveCluster(KUBECONFIG, tmp_path_factory.mktemp("cluster"))
    for node in cluster.admin.items(NODES):
        if any("nvidia.com/" in key or "10de" in key for key in node["metadata"].get("labels", {})):
            pytest.exit(f"{node['metadata']['name']} has GPU labels; these tests need a cluster with none", 2)
    return cluster


@pytest.fixture(scope="session")
def images(cluster):
    tag = f"e2e-{uuid.uuid4().hex[:8]}"
    ours, stand_in = f"{REGISTRY}/gpuwarden:{tag}", f"{REGISTRY}/gpuwarden-stand-in:{tag}"
    run(BUILD, "--tag", ours, ROOT)
    run(LOAD, ours)
    run(
        BUILD, "--tag", stand_in, f"--build-arg=GPUWARDEN_IMAGE={ours}", Path(__file__).with_name("stand_ins")
    )
    run(LOAD, stand_in)
    return ours, stand_in


@pytest.fixture(scope="session")
def stand_in_image(images):
    return images[1]


@pytest.fixture(scope="session")
def node(cluster):
    """The name of a real node, labelled as NFD labels one with a GPU."""
    usable = (
        each for each in cluster.admin.items(NODES) if is_ready(each) and not each["spec"].get("taints")
    )
    name = next(usable)["metadata"]["name"]
    before = cluster.labels(name)
    cluster.set_labels(name, {"feature.node.kubernetes.io/pci-10de.present": "true"})
    yield name
    node = cluster.admin.get(f"{NODES}/{name}")
    added = dict.fromkeys(node["metadata"]["labels"].keys() - before.keys())
    ours = dict.fromkeys(key for key in node["metadata"].get("annotations", {}) if "gpuwarden.dev/" in key)
    cluster.admin.patch(f"{NODES}/{name}", {"metadata": {"labels": added, "annotations": ours}})


@pytest.fixture(scope="session")
def release(cluster, images, node):
    """Installed before the operator, whose namespace is not the default one."""
    release = Release(cluster, images[0])
    with ExitStack() as cleanup:
        cleanup.enter_context(cluster.namespace(release.namespace, PRIVILEGED))
        cleanup.enter_context(cluster.namespace(release.operator_namespace, PRIVILEGED))
        cleanup.callback(release.uninstall)
        release.install()
        cleanup.enter_context(cluster.accounts_that_write_nodes(release.operator_namespace, ACCOUNTS))
        cleanup.enter_context(release.operator_deployment(images[1]))
        yield release


@pytest.fixture(scope="session")
def gpu_node(cluster, release, node, stand_in_image, tmp_path_factory):
    with GpuNode(
        cluster, release.operator_namespace, node, stand_in_image, tmp_path_factory.mktemp("nvml")
    ) as it:
        yield it


@pytest.fixture
def restart_kubelet(node):
    return lambda: run(RESTART_KUBELET, node)


@pytest.fixture
def reboot(node):
    if not REBOOT:
        pytest.skip("set E2E_REBOOT to a command that reboots the node")
    return lambda: run(REBOOT, node)


@pytest.fixture
def label(cluster, node):
    """Sets `nvidia.com/` labels on the node for one test, as the admin."""
    keys = set()

    def set_labels(labels):
        full = {f"nvidia.com/{key}": value for key, value in labels.items()}
        keys.update(full)
        cluster.set_labels(node, full)

    yield set_labels
    cluster.set_labels(node, dict.fromkeys(keys))


@pytest.fixture
def jobs(cluster, gpu_node, stand_in_image):
    gpu_node.load_driver(h100s(8))
    gpu_node.wait_for_health("True")
    labels = {"gpuwarden.dev/preflight": "enabled", "pod-security.kubernetes.io/enforce": "restricted"}
    with cluster.namespace("gpuwarden-e2e-jobs", labels) as namespace:
        account = f"/api/v1/namespaces/{namespace}/serviceaccounts/default"
        eventually(lambda: cluster.admin.find(account), "the default account")
        yield Jobs(cluster, namespace, stand_in_image)


@pytest.fixture
def stale_write(cluster, release, node, label):
    """Makes the operator's stale write, and names who refused it."""
    operator = cluster.account_client(release.operator_namespace, "gpu-operator")

    def write():
        label({"gpu.deploy.dcgm": "false"})
        answer = write_labels(operator, node, {"nvidia.com/gpu.deploy.dcgm": "true"})
        if answer.status == 409 and "guard.gpuwarden.dev" in answer.message:
            return "webhook"
        if answer.status == 422 and "ValidatingAdmissionPolicy 'gpuwarden-stale-writes'" in answer.message:
            return "policy"
        return "nobody" if answer.status == 200 else answer.message

    return write


@pytest.fixture
def admins_write(cluster, node, label):
    """Makes a person's valid write, and gives the refusal if there is one."""
    label({"gpu.deploy.dcgm-exporter": "true"})
    values = itertools.cycle(["false", "true"])

    def write():
        answer = write_labels(cluster.admin, node, {"nvidia.com/gpu.deploy.dcgm-exporter": next(values)})
        return answer.message or "allowed"

    return write


@pytest.fixture
def released(tmp_path):
    """The chart and the image of the latest release, built from this repository's history."""
    if not unpack_release(tmp_path):
        pytest.skip(f"this checkout's history lacks {COMMIT}")
    image = f"{REGISTRY}/gpuwarden:{COMMIT}"
    run(BUILD, "--tag", image, tmp_path)
    run(LOAD, image)
    return tmp_path / "charts/gpuwarden", image


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """The pods are gone by the time anyone reads a failure, so it takes their state along."""
    report = yield
    if report.failed and (cluster := item.funcargs.get("cluster")):
        for command in (
            "get pods --all-namespaces --output=wide",
            "get events --all-namespaces --field-selector=type=Warning",
            f"logs -n {Release.namespace} -l app.kubernetes.io/name=gpuwarden --prefix --tail=40",
        ):
            with suppress(RuntimeError):
                report.sections.append((f"kubectl {command}", cluster.kubectl(*command.split())))
    return report
