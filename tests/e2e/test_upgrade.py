"""From the latest release to this checkout and back, under running pods and steady writes."""

import json
from base64 import b64decode

import pytest

from dev.chart import CHART
from dev.control_plane import NODES
from dev.operand_pods import device_plugin_pod
from dev.released import COMMIT
from tests.support.live_cluster import eventually, steady_writes
from tests.support.live_release import KERNEL_LOG, TIMEOUT

PAUSE = "paused-for-mig-change"
LATER_FIELDS = {"serial", "partNumber", "vbios"}


@pytest.fixture
def old_install(cluster, release, gpu_node, released):
    chart, image = released
    repository, _, tag = image.rpartition(":")
    # A call that fails then fails its write, and the test sees it.
    closed = {"failurePolicy": "Fail", "timeoutSeconds": 20}
    values = {
        "image": {"repository": repository, "tag": tag},
        "operatorNamespace": release.operator_namespace,
        "nodeWebhooks": closed,
        "podWebhooks": closed,
        "agent": {"intervalSeconds": 2},
    }
    release.uninstall()
    cluster.gpuwarden("cleanup", f"--namespace={release.namespace}")
    cluster.kubectl("-n", release.namespace, "delete", "secret", "gpuwarden-ca", "--ignore-not-found")
    release.helm("install", str(chart), "--values=-", "--wait", stdin=json.dumps(values).encode())
    cluster.shell(release.agent(), "rm -f /var/lib/gpuwarden/*")
    cluster.kubectl("-n", release.namespace, "delete", "pod", *release.pod_names("agent"), TIMEOUT)

    def has_signer():
        secret = cluster.admin.get(f"/api/v1/namespaces/{release.namespace}/secrets/gpuwarden-ca")
        return json.loads(b64decode(secret["data"]["state.json"])).get("signer")

    eventually(has_signer, "the new CA's promotion, which rewrites its Secret")


def containers(pod):
    """Their ids change if one of them ends."""
    statuses = pod["status"]["initContainerStatuses"] + pod["status"]["containerStatuses"]
    return {each["name"]: (each["containerID"], each["restartCount"]) for each in statuses}


def as_released(inventory):
    """Without the fields that later releases add."""
    cards = [{key: each[key] for key in each.keys() - LATER_FIELDS} for each in inventory["gpus"]]
    return inventory | {"gpus": cards}


def test_an_upgrade_and_a_rollback_fail_no_call_end_no_pod_and_lose_nothing(
    cluster, release, old_install, gpu_node, jobs, images, label, stale_write, admins_write
):
    ours, stand_in = images
    operands = release.operator_namespace
    configs = {"metadata": {"name": "plugin-configs"}, "data": {"default": "default", "mps": "mps"}}
    gpu_node.shell("mkdir -p /run/nvidia/validations; touch /run/nvidia/validations/toolkit-ready")

    def running():
        return containers(jobs.running("job")), containers(
            cluster.ready_pod(operands, "app=nvidia-device-plugin")
        )

    def pause_began():
        text = cluster.shell(release.agent(), "cat /var/lib/gpuwarden/agent.json || echo {}")
        return json.loads(text).get("since", {}).get(PAUSE)

    def stored():
        secret = cluster.admin.get(f"/api/v1/namespaces/{release.namespace}/secrets/gpuwarden-ca")
        metadata = cluster.admin.get(f"{NODES}/{gpu_node.name}")["metadata"]
        return {
            "authority": (secret["data"], release.ca_bundle()),
            "inventory": as_released(json.loads(metadata["annotations"]["gpuwarden.dev/gpus"])),
            "labels": {key: value for key, value in metadata["labels"].items() if "gpuwarden.dev/" in key},
            "pause": pause_began(),
        }

    def pods_write():
        pod = jobs.create("dry", 1, {"dryRun": "All"})
        return pod["spec"]["initContainers"][0]["name"]

    def change(*arguments):
        old = release.pod_names("webhook") | release.pod_names("agent")
        with steady_writes(stale_write, admins_write, pods_write) as outcomes:
            release.helm(*arguments, "--wait")
            eventually(
                lambda: not old & (release.pod_names("webhook") | release.pod_names("agent")),
                "the pods of the last revision to be gone",
            )
            agent = release.agent()
        assert outcomes.keys() == {"webhook", "allowed", "gpuwarden-preflight"}, outcomes
        assert "Succeeded" in release.helm("test", "--logs")
        return agent["spec"]["containers"][0]["image"]

    with (
        cluster.created(f"/api/v1/namespaces/{operands}/configmaps", configs),
        gpu_node.operand(device_plugin_pod(stand_in)),
    ):
        jobs.create("job", 1)
        pods = running()
        label({"gpu.deploy.nvsm": PAUSE})
        eventually(pause_began, "the agent to note the pause")
        gpu_node.wait_for_health("Unknown")
        before = stored()
        before["pause"] = pytest.approx(before["pause"], abs=1, rel=0)
        assert len(before["inventory"]["gpus"]) == 8

        new_values = f"--set=image.tag={ours.rpartition(':')[2]},agent.extraArgs={{--kmsg={KERNEL_LOG}}}"
        assert change("upgrade", str(CHART), "--reuse-values", new_values) == ours
        assert release.pod_names("controller")
        assert stored() == before
        assert running() == pods

        assert change("rollback", "1").endswith(f":{COMMIT}")
        assert stored() == before
        assert running() == pods

        label({"device-plugin.config": "mps"})
        plugin = cluster.ready_pod(operands, "app=nvidia-device-plugin")
        eventually(lambda: "reloaded mps" in cluster.log(plugin, "nvidia-device-plugin"), "the signal")
