"""`helm install` on a real API server. No pod runs, so the webhook is dead unless a test starts it."""

import shlex

import pytest
import yaml

from dev.chart import ADMISSION, POLICIES, WEBHOOKS, render, settle
from dev.processes import wait_until
from dev.webhook import Webhook
from dev.writes import account_client, write_labels
from kubeio.errors import ApiError
from tests.support.charts import helm_install, helm_uninstall, installed, one, pod_spec

DCGM = "nvidia.com/gpu.deploy.dcgm"
FAIL_CLOSED = {"nodeWebhooks": {"failurePolicy": "Fail"}}


def may(plane, account, verb, resource, namespace="", name=""):
    resource, _, subresource = resource.partition("/")
    resource, _, group = resource.partition(".")
    access = {"group": group, "resource": resource, "subresource": subresource, "verb": verb}
    spec = {
        "user": f"system:serviceaccount:gpuwarden:{account}",
        "resourceAttributes": access | {"namespace": namespace, "name": name},
    }
    return plane.admin.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})["status"][
        "allowed"
    ]


@pytest.fixture(scope="class")
def default_release(own_plane):
    with installed(own_plane, {}, "--no-hooks"):
        yield


@pytest.mark.usefixtures("default_release")
class TestDefaults:
    def test_a_dead_webhook_blocks_nothing(self, own_plane):
        node = own_plane.create_node()
        assert write_labels(own_plane.admin, node, {DCGM: "False"}).status == 200

    @pytest.mark.parametrize(
        ("account", "access"),
        [
            ("gpuwarden", ("get", "secrets", "gpuwarden", "another")),
            ("gpuwarden", ("list", "secrets", "gpuwarden")),
            ("gpuwarden", ("create", "secrets", "kube-system")),
            (
                "gpuwarden",
                ("patch", "mutatingwebhookconfigurations.admissionregistration.k8s.io", "", "other"),
            ),
            ("gpuwarden", ("patch", "nodes")),
            ("gpuwarden-agent", ("patch", "nodes")),
            ("gpuwarden-agent", ("list", "pods")),
            ("gpuwarden-agent", ("create", "events", "kube-system")),
        ],
    )
    def test_an_account_has_no_more_than_it_needs(self, own_plane, account, access):
        assert may(own_plane, "gpuwarden-agent", "patch", "nodes/status")
        assert not may(own_plane, account, *access)

    @pytest.mark.parametrize(
        ("resource", "verbs"),
        [
            ("clusterpolicies.nvidia.com", "list watch"),
            ("limitranges", "list watch"),
            ("jobs.batch", "get"),
            ("pods", "list"),
            ("resourceclaims.resource.k8s.io", "get"),
            ("resourceclaimtemplates.resource.k8s.io", "get"),
            ("deviceclasses.resource.k8s.io", "get"),
        ],
    )
    def test_the_webhook_may_read_what_it_follows(self, own_plane, resource, verbs):
        """Without these rights it is ready all the same, and only judges less well."""
        assert all(may(own_plane, "gpuwarden", verb, resource) for verb in verbs.split())

    def test_the_webhook_passes_restricted(self, own_plane):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        own_plane.admin.create("/api/v1/namespaces", {"metadata": {"name": "strict", "labels": labels}})

        def admit(component):
            spec = pod_spec(render(), component)
            own_plane.ensure_account("strict", spec["serviceAccountName"])
            pod = {"metadata": {"name": component}, "spec": spec}
            own_plane.admin.create("/api/v1/namespaces/strict/pods", pod, {"dryRun": "All"})

        admit("webhook")
        with pytest.raises(ApiError, match="violates PodSecurity"):
            admit("agent")

    def test_the_server_works_on_its_flags_and_rights_and_an_upgrade_keeps_its_bundle(
        self, own_plane, tmp_path
    ):
        def bundles():
            configurations = (
                own_plane.admin.get(f"{ADMISSION}/{kind.lower()}s/gpuwarden") for kind in WEBHOOKS
            )
            return [
                hook["clientConfig"].get("caBundle") for each in configurations for hook in each["webhooks"]
            ]

        objects = render()
        flags = pod_spec(objects, "webhook")["containers"][0]["args"][3:]
        config = yaml.safe_load(one(objects, "ConfigMap")["data"]["config.yaml"])
        kubeconfig = own_plane.write_kubeconfig({"token": own_plane.token("gpuwarden", "gpuwarden")})
        server = Webhook(tmp_path, own_plane.pki, config, kubeconfig=kubeconfig, tls_flags=flags)
        server.is_ready = lambda: all(bundles())
        with server:
            filled = bundles()
        assert "forbidden" not in server.process.output()

        helm_install(own_plane, {"trial": True, "nodeWebhooks": {"timeoutSeconds": 2}})
        assert bundles() == filled


@pytest.mark.parametrize("account", ["gpuwarden", "gpuwarden-controller"])
def test_only_the_operators_config_maps_can_be_read_unless_the_values_ask_for_all(own_plane, account):
    def readable():
        namespaces = ("nvidia", "default", "kube-system", "")
        return [
            [each for each in namespaces if may(own_plane, account, verb, "configmaps", each)]
            for verb in ("get", "list", "watch")
        ]

    with installed(own_plane, {"operatorNamespace": "nvidia"}) as notes:
        assert readable() == [["nvidia"]] * 3 and "WARNING" not in notes
        notes = helm_install(own_plane, {"operatorNamespace": "nvidia", "rbac": {"configMaps": "cluster"}})
        assert "WARNING: gpuwarden may read the ConfigMaps of every namespace" in notes
        wait_until(lambda: readable() == [["nvidia", "default", "kube-system", ""]] * 3, "the wider role")


def test_an_install_before_the_operators_namespace_names_it_and_can_be_run_again(own_plane):
    try:
        with pytest.raises(RuntimeError, match='namespaces "later" not found'):
            helm_install(own_plane, {}, "--set=operatorNamespace=later")
        assert "STATUS: deployed" in helm_install(own_plane, {"operatorNamespace": "later"})
    finally:
        helm_uninstall(own_plane)


def statuses_of_two_writes(plane):
    node = plane.create_node({DCGM: "false"})
    stale = write_labels(account_client(plane, "operator-sa", "nvidia"), node, {DCGM: "true"})
    return stale.status, write_labels(plane.admin, node, {DCGM: None}).status


BLOCKING = FAIL_CLOSED | {"operatorNamespace": "nvidia", "writers": {"operator": ["operator-sa"]}}


def test_an_uninstall_leaves_nothing_that_can_block_a_write(own_plane):
    with installed(own_plane, BLOCKING):
        assert statuses_of_two_writes(own_plane) == (500, 500)
        helm_uninstall(own_plane)

        assert statuses_of_two_writes(own_plane) == (200, 200)
        kinds = ",".join((*WEBHOOKS, *POLICIES, "clusterroles", "clusterrolebindings", "roles", "all"))
        assert "gpuwarden" not in own_plane.run("kubectl", "get", kinds, "--all-namespaces", "-o", "name")


def test_the_emergency_switch_in_the_notes_works_and_an_upgrade_undoes_it(own_plane):
    with installed(own_plane, BLOCKING) as notes:
        assert "WARNING: with failurePolicy Fail" in notes
        command = shlex.split(notes[notes.index("kubectl delete") :].replace("\\\n", ""))
        own_plane.run(*command)
        settle(own_plane, WEBHOOKS + POLICIES)

        assert statuses_of_two_writes(own_plane) == (200, 200)
        assert own_plane.admin.find(f"{ADMISSION}/validatingadmissionpolicybindings/gpuwarden-agent")

        helm_install(own_plane, BLOCKING)
        assert statuses_of_two_writes(own_plane) == (500, 500)
