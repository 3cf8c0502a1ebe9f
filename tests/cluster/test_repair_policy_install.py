"""When the chart installs the repair policy, how `doctor` proves it, and how it is taken out."""

import re
import shlex

import pytest

from dev.chart import (
    REPAIR_POLICY,
    WEBHOOKS,
    WITH_REPAIR_POLICY,
    admission_objects,
    registered,
    render,
    settle,
)
from dev.control_plane import NODES
from dev.tools import ROOT
from dev.webhook import Webhook
from dev.writes import account_client, write_labels
from tests.support.charts import helm_install, installed, one
from tests.support.doctor import VALUES, examine, furnish, operator

DCGM = "nvidia.com/gpu.deploy.dcgm"
GROUP = "admissionregistration.k8s.io"
STABLE, BETA = ([f"{GROUP}/{version}/MutatingAdmissionPolicy"] for version in ("v1", "v1beta1"))
REPAIR_RULES = (
    "operator-opt-out",
    "manager-opt-out",
    "manager-unset-label",
    "manager-own-pause",
    "closed-node-uncordon",
)
PATIENT_GUARD = VALUES | {"nodeWebhooks": {"timeoutSeconds": 30}, "podWebhooks": {"timeoutSeconds": 30}}


@pytest.mark.parametrize(
    ("values", "served", "version"),
    [
        ({}, [], None),
        ({}, BETA, None),
        ({}, STABLE, "v1"),
        ({"repairPolicy": None}, STABLE, "v1"),
        ({"nodeWebhooks": {"guard": False}}, STABLE, None),
        ({"webhook": {"enabled": False}}, STABLE, None),
        ({"repairPolicy": {"enabled": False}}, STABLE, None),
        (WITH_REPAIR_POLICY, BETA, "v1beta1"),
        (WITH_REPAIR_POLICY, STABLE + BETA, "v1"),
        (WITH_REPAIR_POLICY | {"webhook": {"enabled": False}}, STABLE, "v1"),
        (WITH_REPAIR_POLICY | {"trial": True}, STABLE, None),
        (WITH_REPAIR_POLICY | {"rules": dict.fromkeys(REPAIR_RULES, "warn")}, STABLE, None),
    ],
)
def test_what_is_rendered(values, served, version):
    objects = render(values, api_versions=served)
    found = [each["apiVersion"] for each in objects if each["kind"] in REPAIR_POLICY]
    assert found == ([f"{GROUP}/{version}"] * 2 if version else [])
    for pod in (each for each in objects if each["kind"] == "Pod"):
        assert ("--expect=repair-policy" in pod["spec"]["containers"][0]["args"]) is bool(version)


@pytest.fixture(scope="module")
def plane(gated_plane):
    furnish(gated_plane)
    return gated_plane


class TestDoctor:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def webhook(cls, plane):
        with (
            Webhook(plane.folder, plane.pki, VALUES) as server,
            registered(plane, admission_objects(plane, server.url, PATIENT_GUARD, WEBHOOKS)),
            operator(plane),
        ):
            yield

    @staticmethod
    def objects(plane, **values):
        return admission_objects(plane, "", VALUES | WITH_REPAIR_POLICY | values, REPAIR_POLICY)

    @staticmethod
    def verdict(kubeconfig, *arguments):
        code, checks = examine(kubeconfig, *arguments)
        return code, checks["repair-policy"]

    def test_it_is_proven_with_the_rights_of_helm_test_and_nothing_is_stored(self, plane):
        rights = one(render(WITH_REPAIR_POLICY), "ClusterRole", "gpuwarden-test")["rules"]
        account, before = plane.service_account("jobs", "test", rights), plane.admin.get(NODES)["items"]
        with registered(plane, self.objects(plane, rules={"manager-unset-label": "off"})):
            verdict = self.verdict(account, "--webhook-configuration=gpuwarden", "--expect=repair-policy")
        assert verdict == (0, "ok: repaired a dry run on the node cpu")
        assert plane.admin.get(NODES)["items"] == before

    def test_it_is_tried_inside_the_canary(self, plane):
        with registered(plane, self.objects(plane, enforceOn={"pool": "a100"})):
            assert self.verdict(plane.kubeconfig) == (0, "ok: repaired a dry run on the node gpu")
        with registered(plane, self.objects(plane, enforceOn={"pool": "none"})):
            assert self.verdict(plane.kubeconfig)[1].endswith(
                "no node has pool=none, so no real write reaches it"
            )

    def test_a_policy_that_fails_in_silence_is_found_out(self, plane):
        policy, binding = self.objects(plane)
        policy["spec"]["variables"][0]["expression"] = "string(object.metadata.labels['no-such-key'])"
        with registered(plane, [policy, binding]):
            code, verdict = self.verdict(plane.kubeconfig)
        assert code == 1 and verdict.startswith("failed: a dry run on the node cpu was not repaired")

    def test_a_missing_binding_fails(self, plane):
        with registered(plane, self.objects(plane)[:1]):
            code, verdict = self.verdict(plane.kubeconfig)
        assert code == 1 and "MutatingAdmissionPolicyBinding gpuwarden-repairs is missing" in verdict

    def test_its_absence_fails_only_if_it_is_expected(self, plane):
        assert self.verdict(plane.kubeconfig) == (0, "skipped: turned off")
        assert self.verdict(plane.kubeconfig, "--expect=repair-policy")[0] == 1


def commands_in(text):
    joined = text.replace("\\\n", "")
    return [shlex.split(line) for line in re.findall(r"kubectl delete mutating.*", joined)]


def test_the_emergency_switch_takes_it_out_and_an_upgrade_puts_it_back(plane):
    def keeps_an_opt_out():
        settle(plane, REPAIR_POLICY)
        node = plane.create_node({DCGM: "false"})
        write_labels(manager, node, {DCGM: "true"})
        return plane.labels(node) == {DCGM: "false"}

    manager = account_client(plane, "nvidia-driver")
    with installed(plane, WITH_REPAIR_POLICY) as notes:
        first, second = commands_in(notes)
        assert commands_in((ROOT / "docs/guides/emergency.md").read_text()) == [first, second]
        plane.run(*first)
        assert keeps_an_opt_out()
        plane.run(*second)
        assert not keeps_an_opt_out()
        helm_install(plane, WITH_REPAIR_POLICY)
        assert keeps_an_opt_out()
    assert not keeps_an_opt_out()
