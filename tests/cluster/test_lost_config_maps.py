"""The Roles in the operator's namespace are gone, as after that namespace was deleted and made again."""

from dev.control_plane import RBAC
from dev.controller import LocalController, enforcing
from dev.fleet_objects import operand_pod
from dev.operator_objects import config_map, existing, installed_operator
from dev.processes import wait_until
from tests.support.charts import helm_install, installed
from tests.support.controller import CLOSED, HELD, Site
from tests.support.doctor import examine

BINDINGS = f"{RBAC}/namespaces/gpu-operator/rolebindings"
MAPS = "/api/v1/namespaces/gpu-operator/configmaps"


def test_doctor_names_who_lacks_the_right_and_an_upgrade_restores_it(own_plane):
    def result():
        return examine(own_plane.kubeconfig)[1]["config-maps"]

    with installed(own_plane):
        own_plane.run(
            "kubectl", "delete", "mutatingwebhookconfigurations,validatingwebhookconfigurations", "--all"
        )
        sound = (
            "ok: the webhook may read those of gpu-operator; the controller may read those of gpu-operator"
        )
        assert result() == sound

        own_plane.admin.delete(f"{BINDINGS}/gpuwarden-controller-configs")
        wait_until(lambda: result().startswith("failed: the controller may not read those of gpu-op"), "it")
        own_plane.admin.delete(f"{BINDINGS}/gpuwarden-configs")
        wait_until(lambda: result().startswith("failed: the webhook may not read those of gpu-op"), "both")

        helm_install(own_plane)
        wait_until(lambda: result() == sound, "the Roles to be back")


def test_a_failed_node_is_still_closed_and_a_new_one_waits_for_its_config(own_plane):
    site = Site(own_plane)
    site.add("failed", "False")
    site.add("new", taints=[HELD])
    site.add_pod(operand_pod("driver", "new"))
    values = enforcing(quarantine={"afterSeconds": 1}, startup={"deadlineSeconds": 1, "onDeadline": "hold"})
    controller = LocalController(own_plane, values)
    binding = own_plane.admin.get(f"{BINDINGS}/gpuwarden-controller-configs")
    own_plane.admin.delete(f"{BINDINGS}/gpuwarden-controller-configs")
    with (
        installed_operator(own_plane, {"devicePlugin": {"config": {"name": "configs", "default": "any"}}}),
        existing(own_plane, MAPS, config_map("configs", {"any": "version: v1"})),
        controller,
    ):
        site.wait_for_taints("failed", CLOSED)
        assert site.event("new", "StartupOverdue").endswith(
            """the device plugin's config "any" is unknown, as the operator's ConfigMaps could not be read"""
        )
        assert controller.metric("gpuwarden_build_info", component="controller", version="0.2.0") == 1

        own_plane.admin.create(BINDINGS, binding | {"metadata": {"name": "restored"}})
        site.wait_for_taints("new")
