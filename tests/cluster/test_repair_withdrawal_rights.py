"""A request for a reboot can still be withdrawn after an upgrade straight to a trial."""

from datetime import UTC, datetime

from dev.control_plane import NODES
from dev.controller import enforcing
from dev.machines import Machine, is_asked
from dev.processes import wait_until
from gpuwarden.objects.node import Node
from gpuwarden.repair.requests import asking_patch, new_record, withdrawing_patch
from kubeio.client import Client, PatchType
from kubeio.errors import ApiError
from tests.support.charts import helm_install, installed

REBOOT = {"example.com/reboot": "true"}
CLOSED = {"key": "status-taint.cluster-autoscaler.kubernetes.io/gpuwarden", "effect": "NoSchedule"}
NOW = datetime.now(UTC).replace(microsecond=0)
ASKING = enforcing(repair={"label": REBOOT})


def test_in_a_trial_the_controller_may_withdraw_a_request_and_may_not_ask(own_plane):
    def is_stored(patch_of):
        node = Node.of(machine.read())
        try:
            controller.patch(f"{NODES}/{name}/status", patch_of(node), PatchType.STRATEGIC)
        except ApiError:
            return False
        return True

    def ask(node):
        return asking_patch(new_record(node, 1800, NOW), node, REBOOT, "a GPU has failed", NOW)

    def withdraw(node):
        return withdrawing_patch(node, NOW)

    name = "gpu-1"
    (machine := Machine(own_plane, name)).join({})
    machine.report("reboot")
    own_plane.admin.patch(f"{NODES}/{name}", {"spec": {"taints": [CLOSED]}})
    with installed(own_plane, ASKING):
        token = own_plane.token("gpuwarden", "gpuwarden-controller")
        controller = Client(str(own_plane.write_kubeconfig({"token": token})))
        wait_until(lambda: is_stored(ask), "the right to ask")

        helm_install(own_plane, ASKING | {"trial": True})
        assert is_stored(withdraw)
        assert (is_asked(machine.read()), REBOOT.keys() & own_plane.labels(name).keys()) == (False, set())
        assert not is_stored(ask)
