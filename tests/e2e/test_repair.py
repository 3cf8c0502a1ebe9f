"""A GPU fails under a job, the job ends, the node really reboots, and it comes back into service.

The test plays the engine and the driver's container, and nothing that a person would do.
"""

import json
from contextlib import contextmanager, suppress

import pytest

from dev import machines
from dev.control_plane import NODES
from dev.nvml import h100s
from dev.processes import Process, free_port, wait_until
from dev.tools import own_command
from tests.support.live_cluster import eventually
from tests.support.live_release import KERNEL_LOG, one_lost

CONTROLLER = "gpuwarden-controller"
REBOOT_FILE = "/run/gpuwarden/reboot-required"
# An emulated machine takes minutes to start its pods again.
AFTER_A_BOOT = 900
VALUES = {
    "webhook": {"enabled": False},
    "agent": {"rebootFile": REBOOT_FILE},
    "controller": {
        # The cluster may have no other node, so the controller runs beside the test.
        "enabled": True,
        "replicas": 0,
        "quarantine": {"mode": "enforce", "afterSeconds": 1, "releaseAfterSeconds": 10},
        "repair": {"mode": "enforce", "evict": ["cpu"], "label": {"example.com/reboot": "true"}},
    },
}


@pytest.fixture
def repairing(reboot, cluster, release, tmp_path):
    (values := tmp_path / "values.json").write_text(json.dumps(VALUES))
    release.uninstall()
    # The other tests have failed this card so often that its history would say to replace it.
    cluster.kubectl(
        "-n", release.namespace, "delete", "configmap", "-l", "app.kubernetes.io/component=history"
    )
    release.install()
    release.upgrade(f"--values={values}")
    with controller_beside(cluster, release, tmp_path) as process:
        yield process
    release.uninstall()
    cluster.gpuwarden("cleanup", "--force", "--yes", f"--namespace={release.namespace}")


@contextmanager
def controller_beside(cluster, release, folder):
    """With the chart's config, flags, account and policies."""
    path = f"/apis/apps/v1/namespaces/{release.namespace}/deployments/{CONTROLLER}"
    pod = cluster.admin.get(path)["spec"]["template"]
    (config := folder / "config.yaml").write_text(pod["metadata"]["annotations"]["gpuwarden.dev/config"])
    token = cluster.kubectl("-n", release.namespace, "create", "token", CONTROLLER, "--duration=2h")
    local = ["--host=127.0.0.1", f"--port={free_port()}", f"--config={config}"]
    command = [own_command("gpuwarden"), "controller", *pod["spec"]["containers"][0]["args"], *local]
    env = {"KUBECONFIG": str(cluster.kubeconfig_with(token.strip()))}
    with Process(command, log := folder / "controller.log", env) as process:
        try:
            yield process
        finally:
            print(log.read_text())


def test_a_node_is_rebooted_after_its_job_and_returns(repairing, cluster, release, gpu_node, jobs, reboot):
    def node():
        return cluster.admin.get(f"{NODES}/{gpu_node.name}")

    def repair():
        return next(iter(json.loads(cluster.gpuwarden("repair", "-o", "json"))["repairs"]), {})

    def has_reboot_file():
        return cluster.shell(release.agent(), f"test -f {REBOOT_FILE} && echo yes || echo no") == "yes\n"

    until_told = ["sh", "-c", "until test -e /tmp/done; do sleep 1; done"]
    jobs.create("job", 1, command=until_told, restartPolicy="Never")
    job, first_boot = jobs.running("job"), node()["status"]["nodeInfo"]["bootID"]

    gpu_node.set_gpus(one_lost())
    eventually(lambda: repair().get("waitsFor", "").endswith("to end"), "the repair to wait for the job")
    jobs.create("next", 8)
    assert "gpuwarden-e2e-jobs/job" in [each["name"] for each in repair()["pods"]]
    assert machines.is_closed(node()) and not machines.is_asked(node()) and not has_reboot_file()

    cluster.shell(job, "touch /tmp/done")
    eventually(lambda: machines.is_asked(node()), "the request")
    assert jobs.get("job")["status"]["phase"] == "Succeeded"
    assert cluster.labels(gpu_node.name)["example.com/reboot"] == "true"
    eventually(has_reboot_file, "kured's file")

    reboot()
    eventually(lambda: node()["status"]["nodeInfo"]["bootID"] != first_boot, "a new boot id")
    eventually(lambda: not machines.is_asked(node()), "the request to end")
    assert "example.com/reboot" not in cluster.labels(gpu_node.name)

    # No driver is loaded yet, so even the agent's first verdict of this boot proves nothing.
    def is_judged():
        probed = node()["metadata"]["annotations"].get("gpuwarden.dev/probed-boot", first_boot)
        return first_boot not in probed

    repairing.wait_until(is_judged, "the agent's first verdict", AFTER_A_BOOT)
    assert (machines.stage_of(node()), machines.is_closed(node())) == ("booted", True)
    assert "nodeName" not in jobs.get("next")["spec"]

    def load_driver():
        with suppress(RuntimeError):  # The pod reads Ready from the last boot, before its container runs.
            gpu_node.shell(f"touch {KERNEL_LOG}")
            gpu_node.load_driver(h100s(8))
            return True

    wait_until(load_driver, "the driver's container", AFTER_A_BOOT, interval=2)
    repairing.wait_until(lambda: not machines.is_closed(node()), "the node to reopen", AFTER_A_BOOT)

    jobs.running("next")
    record = json.loads(node()["metadata"]["annotations"]["gpuwarden.dev/repair"])
    assert [(each["boot"], each["result"]) for each in record["requests"]] == [(first_boot, "mended")]
    assert (record["stage"], has_reboot_file()) == ("ended", False)
