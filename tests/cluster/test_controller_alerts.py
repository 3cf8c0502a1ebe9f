"""A real Prometheus evaluates the controller's alerts over a real controller. Only `for` is left out."""

import json
import re

from dev.chart import render
from dev.controller import LocalController, enforcing
from dev.fleet_objects import operand_pod, waiting
from dev.processes import wait_until
from tests.support.charts import EVERYTHING
from tests.support.children import children_run_first
from tests.support.controller import CLOSED, DAEMON_SETS, TOLERANT, Site, closure, daemon_set
from tests.support.metrics_page import documented_metrics
from tests.support.prometheus import EAGER_AUDITS, Prometheus

ROLE = "/apis/rbac.authorization.k8s.io/v1/clusterroles/gpuwarden-controller"
REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
MAY_PATCH = {
    "spec": {
        "user": "system:serviceaccount:gpuwarden:gpuwarden-controller",
        "resourceAttributes": {"verb": "patch", "resource": "nodes"},
    }
}


def test_each_alert_fires_for_its_cause_and_none_without(own_plane, tmp_path):
    site, values = (
        Site(own_plane),
        enforcing(quarantine={"afterSeconds": 0, "maxNodes": 2, "method": "taint"}),
    )
    values["controller"]["enabled"] = True
    site.add("serving")
    objects = render(EVERYTHING | values | {"webhook": {"enabled": False}, "agent": {"enabled": False}})
    with (
        children_run_first(EAGER_AUDITS),
        LocalController(own_plane, values) as controller,
        Prometheus(tmp_path, objects, {"gpuwarden-controller": controller.port}) as prometheus,
    ):
        prometheus.wait_until(
            lambda: prometheus.get("query?query=gpuwarden_fleet_nodes").get("result"), "an audit"
        )
        prometheus.wait_for()
        names = set(
            re.findall(r"^(gpuwarden_\w+)(?<!_created)[{ ]", controller.get("/metrics"), re.MULTILINE)
        )
        assert len(names) > 10 and names <= documented_metrics("controller")

        site.add("repaired", taints=[CLOSED], annotations=closure(isRepeat=True))
        site.admin.create(DAEMON_SETS, daemon_set("driver", TOLERANT[:1]))
        for name in ("failed-1", "failed-2"):
            site.add(name, "False")
        site.add("empty", offers={})
        upgrading = {"nvidia.com/gpu-driver-upgrade-state": "pod-restart-required"}
        site.add("stalled", "True", upgrading, offers={}, unschedulable=True)
        site.add_pod(operand_pod("driver", "stalled", waiting("CrashLoopBackOff", 41)))
        at, uid = "2026-01-01T00:00:00Z", site.node("failed-1")["metadata"]["uid"]
        repair = {"version": 1, "stage": "given-up", "node_uid": uid, "began": at, "since": at, "boot": "one"}
        record = {"gpuwarden.dev/repair": json.dumps(repair | {"deadline_seconds": 1800})}
        site.patch("failed-1", metadata={"annotations": record})
        firing = (
            "NodeAwaitsPerson",
            "QuarantineCapReached",
            "QuarantineIsSoft",
            "RepairGivenUp",
            "UpgradeStalled",
        )
        prometheus.wait_for(*firing)

        rules = site.admin.get(ROLE)["rules"]
        site.admin.patch(ROLE, {"rules": [each | {"verbs": ["list", "watch"]} for each in rules]})
        wait_until(lambda: not site.admin.create(REVIEWS, MAY_PATCH)["status"]["allowed"], "the right to go")
        site.admin.patch(f"{DAEMON_SETS}/nvidia-driver", daemon_set("driver", TOLERANT))
        prometheus.wait_for(*firing, "ControllerCannotWrite")
        controller.stop()
        prometheus.wait_for("ControllerHasNoLeader", "ControllerCannotWrite")
