"""With no webhook and no repair policy, the real controller watches NVIDIA's programs change a `false`."""

import pytest

from dev.chart import render
from dev.control_plane import NODES
from dev.controller import LocalController
from tests.support.charts import EVERYTHING
from tests.support.controller import PLUGIN, Site
from tests.support.prometheus import Prometheus

DCGM, ALL = "nvidia.com/gpu.deploy.dcgm", "nvidia.com/gpu.deploy.operands"
PRESENT, CC_PAUSE = "nvidia.com/gpu.present", "paused-for-cc-mode-change"
OPERATOR, PERSON = "gpu-operator", "kubectl-label"
LOST = {
    "by-mig": [("nvidia-mig-manager", {PLUGIN: "true"})],
    "by-cc": [("OpenAPI-Generator", {PLUGIN: CC_PAUSE})],
    "in-a-gap": [(OPERATOR, {PRESENT: "false", PLUGIN: None}), (OPERATOR, {PRESENT: "true", PLUGIN: "true"})],
    "swept": [(OPERATOR, {DCGM: "x"}), (PERSON, {ALL: "false"}), (OPERATOR, {DCGM: None, PLUGIN: None})],
}
MEANT = {
    "switched-on": [(PERSON, {PLUGIN: "true"}), ("driver-manager", {PLUGIN: "paused-for-driver-upgrade"})],
    "removed": [(PERSON, {PLUGIN: None}), (OPERATOR, {PLUGIN: "true"})],
    "by-a-script": [("OpenAPI-Generator", {PLUGIN: "true"})],
}


@pytest.fixture(scope="module")
def site(own_plane):
    site = Site(own_plane)
    for name in (*MEANT, *LOST):
        site.add(name, "True", {PLUGIN: "false"})
    return site


def write(site, name, manager, labels):
    site.admin.patch(f"{NODES}/{name}", {"metadata": {"labels": labels}}, params={"fieldManager": manager})


def test_only_what_a_program_has_undone_is_told_until_it_is_restored(site, tmp_path):
    values = {"controller": {"enabled": True}}
    objects = render(EVERYTHING | values | {"webhook": {"enabled": False}, "agent": {"enabled": False}})
    with (
        LocalController(site.plane, values) as controller,
        Prometheus(tmp_path, objects, {"gpuwarden-controller": controller.port}) as prometheus,
    ):
        prometheus.wait_until(lambda: "gpuwarden_controller_synced 1" in controller.get("/metrics"), "a list")

        def alerted():
            alerts = prometheus.get("alerts")["alerts"]
            return {each["labels"].get("gpu_node"): each["annotations"]["description"] for each in alerts}

        for name, writes in (MEANT | LOST).items():
            for manager, labels in writes:
                write(site, name, manager, labels)
        command = f"kubectl label node by-mig --overwrite {PLUGIN}=false"
        assert site.event("by-mig", "OptOutLost") == (
            f'An opt-out is lost: {PLUGIN} was "false", and the MIG manager has made it "true". '
            f"To switch the operand off again, run: {command}"
        )
        assert "the GPU Operator has removed it" in site.event("in-a-gap", "OptOutLost")
        prometheus.wait_until(lambda: alerted().keys() - {None} == LOST.keys(), "an alert for each")
        assert alerted()["by-mig"].endswith(command)

        site.plane.run(*command.split())
        write(site, "by-cc", PERSON, {PLUGIN: "true"})
        prometheus.wait_until(lambda: alerted().keys() - {None} == {"in-a-gap", "swept"}, "two to end")
