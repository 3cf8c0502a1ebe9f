import random

import pytest

from dev.control_plane import NODES
from dev.races import scenarios
from dev.races.stores import Accounts
from dev.races.world import play_one_order
from dev.webhook import guarded
from dev.writes import account_client, write_labels
from kubeio.client import PatchType

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
DCGM = "nvidia.com/gpu.deploy.dcgm"


@pytest.fixture(scope="module")
def accounts(plane):
    return Accounts(plane)


def harms_in_a_sample(plane, accounts):
    chance = random.Random(2)
    harms = []
    for world in scenarios.sample(80, (2, 3, 4), chance):
        node = plane.create_node(dict(world.labels))
        harms += play_one_order(world, accounts.store_on(node), chance).final_harms()
        plane.admin.delete(f"{NODES}/{node}")
    return harms


def test_sampled_races_do_harm_on_a_bare_api_server(plane, accounts):
    assert len(harms_in_a_sample(plane, accounts)) >= 15


class TestGuarded:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def webhook(cls, plane):
        with guarded(plane, kinds=["MutatingWebhookConfiguration"]) as running:
            yield running

    @pytest.fixture
    def operator(self, accounts):
        return accounts.clients["gpu-operator"]

    def test_the_same_races_do_none(self, plane, accounts):
        assert harms_in_a_sample(plane, accounts) == []

    def test_a_stale_write_is_a_conflict(self, plane, operator):
        node = plane.create_node({PLUGIN: "false"})
        answer = write_labels(operator, node, {PLUGIN: "true", DCGM: "true"})
        assert (answer.status, answer.reason) == (409, "Conflict")
        assert f'{PLUGIN} is "false", so "true"' in answer.message
        assert plane.labels(node) == {PLUGIN: "false"}

    @pytest.mark.parametrize("locked", [False, True])
    def test_a_client_that_reads_again_keeps_the_newer_value(self, plane, operator, locked):
        node = plane.create_node()

        def fill_in(seen):
            patch = {key: "true" for key in (PLUGIN, DCGM) if key not in seen.get("labels", {})}
            return write_labels(operator, node, patch, version=seen["resourceVersion"] if locked else None)

        old = operator.get(f"{NODES}/{node}")["metadata"]
        plane.set_labels(node, {PLUGIN: "false"})
        assert fill_in(old).status == 409
        assert fill_in(operator.get(f"{NODES}/{node}")["metadata"]).status == 200
        assert plane.labels(node) == {PLUGIN: "false", DCGM: "true"}

    @pytest.mark.parametrize("others", [{}, {"zone": "a"}])
    def test_a_deleted_opt_out_stays_and_other_deletions_pass(self, plane, operator, others):
        node = plane.create_node({PLUGIN: "false", DCGM: "true", **others})
        assert write_labels(operator, node, {PLUGIN: None, DCGM: None}).status == 200
        assert plane.labels(node) == {PLUGIN: "false", **others}

    @pytest.mark.parametrize(
        ("value", "kept"),
        [
            ("canary", {PLUGIN: "canary"}),
            ("paused-for-my-tool", {PLUGIN: "paused-for-my-tool"}),
            ("canary_paused-for-driver-upgrade", {PLUGIN: "canary_paused-for-driver-upgrade"}),
            ("paused-for-mig-change_paused-for-driver-upgrade", {}),
            ("pre-installed", {}),
            ("", {}),
        ],
    )
    def test_a_deleted_word_stays_whole_and_a_managers_pause_goes(self, plane, operator, value, kept):
        node = plane.create_node({PLUGIN: value, "zone": "a"})
        assert write_labels(operator, node, {PLUGIN: None}).status == 200
        assert plane.labels(node) == {"zone": "a", **kept}

    def test_a_repair_warns_and_lets_the_other_keys_land(self, plane, accounts):
        node = plane.create_node({PLUGIN: "false", DCGM: "paused-for-mig-change"})
        patch = {PLUGIN: "true", DCGM: "true", "nvidia.com/mig.config.state": "success"}
        answer = write_labels(accounts.clients["nvidia-mig-manager"], node, patch)
        assert plane.labels(node) == {PLUGIN: "false", DCGM: "true", "nvidia.com/mig.config.state": "success"}
        assert answer.warnings == (
            f'gpuwarden: [manager-opt-out] {PLUGIN}: "false" in place of "true", '
            "as the operand is switched off on this node",
        )

    def test_a_put_and_a_strategic_patch_are_repaired_too(self, plane, accounts):
        node = plane.create_node({PLUGIN: "false"})
        manager = accounts.clients["nvidia-vgpu-device-manager"]
        whole = manager.get(f"{NODES}/{node}")
        whole["metadata"]["labels"] = {PLUGIN: "true", "a": "1"}
        manager.replace(f"{NODES}/{node}", whole)
        manager.patch(
            f"{NODES}/{node}", {"metadata": {"labels": {PLUGIN: "", "b": "2"}}}, PatchType.STRATEGIC
        )
        assert plane.labels(node) == {PLUGIN: "false", "a": "1", "b": "2"}

    def test_a_pause_too_long_for_a_label_does_not_fail_the_write(self, plane, accounts):
        node = plane.create_node({PLUGIN: "x" * 40, DCGM: "true"})
        patch = {PLUGIN: "x" * 40 + "_paused-for-driver-upgrade", DCGM: "paused-for-driver-upgrade"}
        assert write_labels(accounts.clients["nvidia-vfio-manager"], node, patch).status == 200
        assert plane.labels(node) == {PLUGIN: "x" * 40, DCGM: "paused-for-driver-upgrade"}

    def test_an_nvidiadriver_account_is_a_manager_and_a_namesake_is_a_stranger(self, plane):
        node = plane.create_node({PLUGIN: "false"})
        write_labels(account_client(plane, "nvidia-gpu-driver-default-ubuntu24.04"), node, {PLUGIN: "true"})
        assert plane.labels(node) == {PLUGIN: "false"}
        write_labels(account_client(plane, "gpu-operator", "elsewhere"), node, {PLUGIN: "true"})
        assert plane.labels(node) == {PLUGIN: "true"}
