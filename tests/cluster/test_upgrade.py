"""`helm upgrade` from the latest release, whose own programs run meanwhile under the chart's accounts.

No kubelet runs, so the test starts each Deployment's command itself. The charts are copies in which only
the webhook's address is changed.
"""

import json
import shutil
import sys
from base64 import b64decode, b64encode
from contextlib import ExitStack

import pytest
import yaml

from dev import released
from dev.agent import LocalAgent
from dev.balancer import Balancer
from dev.chart import CHART, POLICIES, WEBHOOKS, collection, settle
from dev.control_plane import ControlPlane
from dev.nvml import h100s
from dev.operand_pods import device_plugin_pod
from dev.processes import Process, free_port, wait_until
from dev.tools import own_command
from dev.webhook import Webhook, unverified_pool
from dev.writes import account_client, write_labels
from kubeio.client import PatchType
from tests.support.charts import agent_kubeconfig, helm_uninstall, installed
from tests.support.controller import CLOSED, PODS, Site
from tests.support.doctor import examine, operator
from tests.support.gpu_agent import FAST
from tests.support.live_cluster import steady_writes
from tests.support.recording import events

DCGM = "nvidia.com/gpu.deploy.dcgm"
# A call that fails then fails its write, and the test sees it.
FAIL_CLOSED = {"failurePolicy": "Fail", "timeoutSeconds": 30}
VALUES = {
    "image": {"repository": "registry.example/gpuwarden"},
    "nodeWebhooks": FAIL_CLOSED,
    "podWebhooks": FAIL_CLOSED,
    "controller": {"quarantine": {"mode": "enforce", "afterSeconds": 1, "maxNodes": 5}},
}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    if not released.unpack_release(folder):
        pytest.skip(f"this checkout's history lacks {released.COMMIT}")
    assert yaml.safe_load((folder / "charts/gpuwarden/Chart.yaml").read_text())["version"] == released.VERSION
    # A script's own folder comes first on Python's path, so this runs the release's code.
    (folder / "run").write_text(f"#!{sys.executable}\nfrom gpuwarden.cli import main\nmain()\n")
    (folder / "run").chmod(0o755)
    return folder


def on_loopback(chart, copy, port):
    shutil.copytree(chart, copy)
    for name, before, after in [
        ("_helpers.tpl", "port: 443", f"port: {port}"),
        (
            "webhook-deployment.yaml",
            "spec:\n  selector:",
            "spec:\n  type: ExternalName\n  externalName: localhost\n  selector:",
        ),
    ]:
        text = (copy / "templates" / name).read_text()
        assert text.count(before) == 1
        (copy / "templates" / name).write_text(text.replace(before, after))
    return str(copy)


class Rollout:
    """Starts what the release's Deployments ask for now."""

    def __init__(self, plane, stack):
        self.plane, self.stack, self.service = plane, stack, stack.enter_context(Balancer())

    def helm(self, command, chart, *flags, values=None):
        flags = ("gpuwarden", chart, "-n", "gpuwarden", "--values=-", *flags)
        output = self.plane.run("helm", command, *flags, stdin=json.dumps(values or {}))
        settle(self.plane, WEBHOOKS + POLICIES)
        return output

    def _pod(self, name):
        pod = self.plane.admin.get(f"/apis/apps/v1/namespaces/gpuwarden/deployments/{name}")["spec"][
            "template"
        ]
        arguments = pod["spec"]["containers"][0]["args"]
        flags = [each for each in arguments if not each.startswith(("--host", "--port", "--config"))]
        kubeconfig = self.plane.write_kubeconfig({"token": self.plane.token("gpuwarden", name)})
        return flags, pod["metadata"]["annotations"]["gpuwarden.dev/config"], kubeconfig

    def webhook(self, program):
        flags, config, kubeconfig = self._pod("gpuwarden")
        options = {"kubeconfig": kubeconfig, "tls_flags": flags, "command": program}
        replica = Webhook(self.plane.folder, self.plane.pki, yaml.safe_load(config), **options)
        replica.http = unverified_pool()
        self.service.endpoints.append(self.stack.enter_context(replica).port)
        return replica

    def controller(self, program):
        flags, config, kubeconfig = self._pod("gpuwarden-controller")
        (file := kubeconfig.with_suffix(".yaml")).write_text(config)
        command = [
            program,
            "controller",
            *flags,
            "--host=127.0.0.1",
            f"--port={free_port()}",
            f"--config={file}",
        ]
        process = Process(command, file.with_suffix(".log"), {"KUBECONFIG": str(kubeconfig)})
        return self.stack.enter_context(process)


@pytest.mark.parametrize("flags", [[], ["--reuse-values"]], ids=["its values file", "--reuse-values"])
def test_no_call_fails_and_the_old_programs_work_under_the_new_rights(old, tmp_path, flags):
    def stale_write():
        answer = write_labels(operators, "stale", {DCGM: "true"})
        return "refused by the guard" if answer.status == 409 else answer.message

    def admins_write():
        value = "true" if plane.labels("edited")[DCGM] == "false" else "false"
        return write_labels(plane.admin, "edited", {DCGM: value}).message or "allowed"

    def pods_write():
        spec = plane.admin.create(PODS, plugin, {"dryRun": "All"})["spec"]
        return next(each["image"] for each in spec["containers"] if "/gpuwarden:" in each["image"])

    def fail_a_node(name):
        site.add(name, "False")
        site.wait_for_taints(name, CLOSED)
        site.event(name, "NodeClosed")

    def have_the_bundle_written_again():
        def bundle():
            return plane.admin.get(path)["webhooks"][0]["clientConfig"]["caBundle"]

        path = f"{collection(WEBHOOKS[0])}/gpuwarden"
        twice = b64encode(2 * b64decode(before := bundle())).decode()
        change = {"op": "replace", "path": "/webhooks/0/clientConfig/caBundle", "value": twice}
        plane.admin.patch(path, [change], PatchType.JSON)
        wait_until(lambda: bundle() == before, "the webhook to write caBundle")

    with ControlPlane() as plane, ExitStack() as stack:
        site, rollout, operators = Site(plane), Rollout(plane, stack), account_client(plane, "gpu-operator")
        stack.enter_context(operator(plane, "gpu-operator"))
        plugin = device_plugin_pod()
        plugin["metadata"]["name"] = "plugin"
        for name in ("stale", "edited", "late"):
            plane.create_node({DCGM: "false"}, name)
        port = rollout.service.port
        old_chart = on_loopback(old / "charts/gpuwarden", tmp_path / "old", port)
        rollout.helm("install", old_chart, "--create-namespace", values=VALUES)
        old_replica, old_controller = rollout.webhook(old / "run"), rollout.controller(old / "run")
        settle(plane)
        fail_a_node("before")

        with steady_writes(stale_write, admins_write, pods_write) as outcomes:
            new_chart = on_loopback(CHART, tmp_path / "new", port)
            notes = rollout.helm("upgrade", new_chart, *flags, values={} if flags else VALUES)
            assert ("may read the ConfigMaps of every namespace" in notes) == bool(flags)

            fail_a_node("meanwhile")
            write_labels(operators, "late", {DCGM: "true"})
            wait_until(lambda: events(plane, "late"), "an Event of the old webhook")
            have_the_bundle_written_again()
            assert examine(plane.kubeconfig)[1]["versions"].startswith(
                "warning: the chart is 0.2.0; the webhook answers as 0.1.0. That is a mix"
            )

            new_replica = rollout.webhook(own_command("gpuwarden"))
            new_controller = rollout.controller(own_command("gpuwarden"))
            rollout.service.endpoints.remove(old_replica.port)
            old_replica.shut_down()
            old_controller.popen.terminate()
            old_controller.popen.wait(60)
            fail_a_node("after")
            wait_until(
                lambda: new_replica.metric("gpuwarden_review_duration_seconds_count", hook="/mutate/pods"),
                "a pod",
            )

        images = {f"registry.example/gpuwarden:{each}" for each in ("0.1.0", "0.2.0")}
        assert outcomes.keys() == {"refused by the guard", "allowed", *images}, outcomes
        assert site.closed() == ["after", "before", "meanwhile"]
        for process in (old_replica.process, new_replica.process, old_controller, new_controller):
            assert "denied request" not in process.output()
        checks = examine(plane.kubeconfig)[1]
        assert checks["versions"] == "ok: the chart is 0.2.0; the webhook answers as 0.2.0"
        assert checks["config-maps"].startswith("ok")


def test_the_old_agent_writes_and_sends_events_under_the_new_policies(own_plane, old, tmp_path):
    with (
        installed(own_plane, {"webhook": {"enabled": False}}),
        LocalAgent(own_plane, None, tmp_path) as agent,
    ):
        agent.kubeconfig = agent_kubeconfig(own_plane, agent.node_name)
        agent.nvml.write(h100s(2))
        agent.start(*FAST, PYTHONPATH=str(old))
        agent.wait_for("True")
        agent.process.wait_until(agent.events, "an Event")
        assert "gpuwarden_build_info" not in agent.get("/metrics"), "this should be the old agent"
        assert "forbidden" not in agent.process.output()


def test_the_old_default_image_counts_as_named_only_where_the_values_are_reused(own_plane, old):
    """Whoever runs it has loaded an image of that name onto their nodes."""
    release = ("gpuwarden", "-n", "gpuwarden")
    own_plane.ensure_account("gpu-operator")
    own_plane.run("helm", "install", *release, str(old / "charts/gpuwarden"), "--create-namespace")
    try:
        with pytest.raises(RuntimeError, match=r"image\.repository is required"):
            own_plane.run("helm", "upgrade", *release, str(CHART))
        own_plane.run("helm", "upgrade", *release, str(CHART), "--reuse-values")
        assert 'image: "gpuwarden:0.2.0"' in own_plane.run("helm", "get", "manifest", *release)
    finally:
        helm_uninstall(own_plane)
