import json
import subprocess

import pytest

from dev.control_plane import RBAC
from dev.pod_parts import READ_NODES, PodAccount
from dev.processes import wait_until
from kubeio.client import Client, PatchType
from kubeio.errors import ApiError
from tests.support.operands import AGENT, Launcher, needs_namespaces, unique

DEPLOY = "nvidia.com/gpu.deploy.device-plugin"
MODE = "nvidia.com/gpu-operator.resource-allocation.mode"
ACCOUNT = "nvidia-operator-validator"
OWNER = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "name": "cluster-policy", "uid": "1"}
TOLERATION = {"key": "dedicated", "operator": "Exists"}


def operator_namespace(plane, pod_verbs=("list", "watch", "create", "delete")):
    """With the least that the command needs, which is less than the operator grants."""
    namespace = unique("operator")
    kubeconfig = plane.service_account(namespace, ACCOUNT, [{**READ_NODES, "verbs": ["list", "watch"]}])
    rules = [
        {"apiGroups": [""], "resources": ["pods"], "verbs": list(pod_verbs)},
        {"apiGroups": ["apps"], "resources": ["daemonsets"], "verbs": ["get"]},
    ]
    named = {"metadata": {"name": ACCOUNT}}
    plane.admin.create(f"{RBAC}/namespaces/{namespace}/roles", {**named, "rules": rules})
    binding = {
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": ACCOUNT},
        "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": ACCOUNT}],
    }
    plane.admin.create(f"{RBAC}/namespaces/{namespace}/rolebindings", named | binding)

    def granted():
        try:
            return Client(str(kubeconfig)).get(f"/api/v1/namespaces/{namespace}/pods")
        except ApiError:
            return None

    wait_until(granted, "the role to take effect")
    return {"OPERATOR_NAMESPACE": namespace, "KUBECONFIG": str(kubeconfig)}


@pytest.fixture(scope="module")
def operator(plane):
    env = operator_namespace(plane)
    selector = {"app": ACCOUNT, "app.kubernetes.io/part-of": "gpu-operator"}
    template = {
        "metadata": {"labels": {**selector, "team": "ml"}, "annotations": {"example.com/mesh": "off"}},
        "spec": {"containers": [{"name": "main", "image": "validator"}], "tolerations": [TOLERATION]},
    }
    daemon_set = {
        "metadata": {"name": ACCOUNT, "ownerReferences": [OWNER]},
        "spec": {"selector": {"matchLabels": selector}, "template": template},
    }
    plane.admin.create(f"/apis/apps/v1/namespaces/{env['OPERATOR_NAMESPACE']}/daemonsets", daemon_set)
    plane.ensure("/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "nvidia"}, "handler": "nvidia"})
    return env


class GpuNode(Launcher):
    """The test plays the kubelet: it reports the node's resources and the pod's status."""

    def __init__(self, plane, folder, operator):
        super().__init__(folder)
        self.plane = plane
        self.name = plane.create_node({DEPLOY: "true"})
        self.ready = folder / "plugin-ready"
        self.ready.touch()
        self.env = {
            "COMPONENT": "plugin",
            "WITH_WAIT": "false",
            "WITH_WORKLOAD": "false",
            "MIG_STRATEGY": "single",
            "NODE_NAME": self.name,
            "OUTPUT_DIR": str(folder),
            "VALIDATOR_IMAGE": "registry.example.com/gpu-operator:v1",
            **operator,
        }

    @property
    def pods(self):
        return f"/api/v1/namespaces/{self.env['OPERATOR_NAMESPACE']}/pods"

    def validate(self, wrap=list, **env):
        return self.launch(wrap([AGENT, "validate"]), self.env | env)

    def offer(self, capacity, allocatable=None):
        status = {"capacity": capacity, "allocatable": allocatable or capacity}
        self.plane.admin.patch(f"/api/v1/nodes/{self.name}/status", {"status": status})

    def workloads(self):
        return list(self.plane.admin.items(self.pods, {"fieldSelector": f"spec.nodeName={self.name}"}))

    def start_workload(self, **env):
        self.offer({"nvidia.com/gpu": "8"})
        process = self.validate(WITH_WORKLOAD="true", **env)
        process.logged("waiting for the workload")
        return process

    def report(self, **status):
        [pod] = self.workloads()
        path = f"{self.pods}/{pod['metadata']['name']}/status"
        self.plane.admin.patch(path, {"status": status}, PatchType.STRATEGIC)


@pytest.fixture
def node(plane, operator, tmp_path):
    with GpuNode(plane, tmp_path, operator) as node:
        yield node


@pytest.mark.parametrize(("key", "value"), [(DEPLOY, "false"), (MODE, "dra")])
def test_a_plugin_that_is_off_passes_without_the_file(plane, node, key, value):
    plane.set_labels(node.name, {key: value})
    node.offer({"nvidia.com/gpu": "8"})
    process = node.validate(WITH_WORKLOAD="true")
    assert (process.exit_code(), node.ready.exists(), node.workloads()) == (0, False, [])
    assert f"{key}={value}" in process.output()


@pytest.mark.parametrize(
    "capacity", [{"nvidia.com/gpu": "1"}, {"nvidia.com/gpu.shared": "1000"}, {"nvidia.com/mig-1g.10gb": "7"}]
)
def test_a_capacity_writes_the_file(node, tmp_path, capacity):
    node.offer(capacity)
    assert node.validate(OUTPUT_DIR=str(tmp_path / "new"), WITH_WORKLOAD="").exit_code() == 0
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["plugin-ready"]
    assert node.workloads() == []


def test_the_api_server_stores_no_part_of_a_gpu(node):
    with pytest.raises(ApiError, match="must be an integer"):
        node.offer({"nvidia.com/gpu": "500m"})


def test_it_waits_through_a_pause_for_a_late_capacity(plane, node):
    node.offer({"nvidia.com/gpu": "0"})
    process = node.validate()
    process.logged("waiting for the device plugin: the node's capacity has no nvidia.com/gpu*")
    assert not node.ready.exists()
    plane.set_labels(node.name, {"unrelated": "x"})
    plane.set_labels(node.name, {DEPLOY: "paused-for-mig-change"})
    process.logged("paused by the MIG manager")
    plane.set_labels(node.name, {DEPLOY: "true"})
    process.logged("capacity has no", 2)
    node.offer({"nvidia.com/mig-3g.40gb": "2"})
    assert (process.exit_code(), node.ready.exists()) == (0, True)
    assert len(process.entries()) == 4


def test_a_capacity_that_outlives_a_paused_plugin_passes_nothing_and_starts_no_workload(plane, node):
    node.offer({"nvidia.com/gpu": "8"})
    plane.set_labels(node.name, {DEPLOY: "paused-for-mig-change"})
    plain, with_workload = node.validate(), node.validate(WITH_WORKLOAD="true")
    for process in (plain, with_workload):
        process.logged("paused by the MIG manager")
    assert (node.ready.exists(), node.workloads()) == (False, [])
    plane.set_labels(node.name, {DEPLOY: "true"})
    assert (plain.exit_code(), node.ready.exists()) == (0, True)
    with_workload.logged("waiting for the workload")


@pytest.mark.parametrize("operator_version", ["default", "v25.10.1-default"])
def test_the_operators_real_variables(captured, node, operator_version):
    review = captured / f"pod-reviews/{operator_version}--nvidia-operator-validator.json"
    containers = json.loads(review.read_text())["request"]["object"]["spec"]["initContainers"]
    [container] = [each for each in containers if each["name"] == "plugin-validation"]
    process = node.validate(**{each["name"]: each["value"] for each in container["env"] if "value" in each})
    process.logged("capacity has no")
    node.offer({"nvidia.com/gpu": "8"})
    assert (process.exit_code(), node.ready.exists()) == (0, True)


def test_it_waits_for_a_late_node_and_a_late_label(plane, node):
    name = unique("node")
    process = node.validate(NODE_NAME=name, WITH_WAIT="true")
    process.logged(f"the node {name} does not exist")
    plane.create_node(name=name)
    process.logged("capacity has no")
    plane.set_labels(name, {DEPLOY: "false"})
    assert (process.exit_code(), node.ready.exists()) == (0, False)


def test_it_gives_up_and_says_for_what_it_waited(plane, node):
    plane.set_labels(node.name, {DEPLOY: "false_paused-for-driver-upgrade"})

    def last_line(seconds):
        process = node.validate(WAIT_SECONDS=seconds)
        assert (process.exit_code(), node.ready.exists()) == (1, False)
        return process.output().splitlines()[-1]

    # On a busy machine it may give up before it has read the node.
    assert any("paused by the driver manager" in last_line(each) for each in ("1", "4", "16", "64"))


def test_the_documented_defaults():
    text = "".join(subprocess.check_output([AGENT, "validate", "--help"], text=True).split())
    assert ":WAIT_SECONDS;default:150;" in text
    assert "WORKLOAD_WAIT_SECONDS;default:300;" in text
    assert "OUTPUT_DIR;default:/run/nvidia/validations]" in text


def test_sigterm_is_no_pass(node):
    process = node.validate()
    process.logged("waiting")
    process.popen.terminate()
    assert (process.exit_code(), node.ready.exists()) == (143, False)


@pytest.mark.parametrize(
    ("env", "code", "message", "file_stays"),
    [
        ({"COMPONENT": "driver"}, 2, "COMPONENT", True),
        ({"WITH_WORKLOAD": "true", "VALIDATOR_IMAGE": ""}, 2, "VALIDATOR_IMAGE", False),
        ({"WAIT_SECONDS": "nan"}, 2, "is not a number of seconds", True),
        ({"KUBECONFIG": "/no/kubeconfig"}, 1, "no kubeconfig at /no/kubeconfig", False),
        ({"OUTPUT_DIR": "/dev/null"}, 1, "cannot remove /dev/null/plugin-ready", True),
    ],
)
def test_bad_settings_are_named(node, env, code, message, file_stays):
    process = node.validate(**env)
    assert (process.exit_code(), node.ready.exists()) == (code, file_stays)
    assert message in process.output().splitlines()[-1]


@needs_namespaces
def test_in_a_pod_it_uses_the_pods_account(plane, node, tmp_path):
    account = PodAccount(plane, tmp_path / "account", plane.token(node.env["OPERATOR_NAMESPACE"], ACCOUNT))
    process = node.start_workload(wrap=account.wrap, **account.env)
    node.report(phase="Succeeded")
    assert (process.exit_code(), node.ready.exists()) == (0, True)


class TestWorkload:
    def test_the_file_follows_the_success_of_a_pod_with_one_gpu(self, plane, node):
        def old_pod(on):
            spec = {
                "nodeName": on,
                "serviceAccountName": ACCOUNT,
                "containers": [{"name": "a", "image": "a"}],
            }
            metadata = {"generateName": "old-", "labels": {"app": "nvidia-device-plugin-validator"}}
            return plane.admin.create(node.pods, {"metadata": metadata, "spec": spec})["metadata"]["name"]

        old_pod(node.name), old_pod(node.name)
        elsewhere = old_pod("another-node")
        resources = {"nvidia.com/gpu": "1", "nvidia.com/mig-1g.10gb": "7", "nvidia.com/mig-2g.20gb": "1"}
        node.offer(resources, allocatable=dict.fromkeys(resources, "0"))
        process = node.validate(
            WITH_WORKLOAD="true",
            VALIDATOR_IMAGE_PULL_POLICY="Always",
            VALIDATOR_IMAGE_PULL_SECRETS="one,two",
            VALIDATOR_RUNTIME_CLASS="nvidia",
        )
        process.logged("allocatable has no")
        node.offer(resources, allocatable=resources | {"nvidia.com/mig-1g.10gb": "0"})
        process.logged("is Pending")

        [pod] = node.workloads()
        assert plane.admin.find(f"{node.pods}/{elsewhere}")
        metadata, spec = pod["metadata"], pod["spec"]
        assert metadata["labels"] == {"app": "nvidia-device-plugin-validator", "team": "ml"}
        assert metadata["annotations"] == {"example.com/mesh": "off"}
        assert metadata["ownerReferences"] == [OWNER]
        assert TOLERATION in spec["tolerations"]
        assert spec["imagePullSecrets"] == [{"name": "one"}, {"name": "two"}]
        assert (spec["runtimeClassName"], spec["restartPolicy"]) == ("nvidia", "OnFailure")
        [compute], [finish] = spec["initContainers"], spec["containers"]
        assert compute["command"] + compute["args"] == ["sh", "-c", "vectorAdd"]
        assert compute["resources"]["limits"] == {"nvidia.com/mig-2g.20gb": "1"}
        for container in (compute, finish):
            assert container["image"] == "registry.example.com/gpu-operator:v1"
            assert container["imagePullPolicy"] == "Always"

        node.report(phase="Running")
        process.logged("is Running")
        assert not node.ready.exists()
        node.report(phase="Succeeded")
        assert (process.exit_code(), node.ready.exists()) == (0, True)

    def test_a_pod_that_the_kubelet_refuses_fails_it(self, node):
        process = node.start_workload()
        node.report(phase="Failed", reason="UnexpectedAdmissionError", message="no free device")
        assert (process.exit_code(), node.ready.exists()) == (1, False)
        assert "is Failed (UnexpectedAdmissionError; no free device)" in process.output().splitlines()[-1]

    def test_it_says_why_the_pod_is_stuck_and_fails_if_it_is_deleted(self, plane, node):
        process = node.start_workload()
        crashing = {
            "name": "plugin-validation",
            "state": {"waiting": {"reason": "CrashLoopBackOff"}},
            "lastState": {"terminated": {"exitCode": 3}},
        }
        node.report(initContainerStatuses=[crashing])
        process.logged("is Pending (CrashLoopBackOff; vectorAdd exited with 3)")
        plane.admin.delete(
            f"{node.pods}/{node.workloads()[0]['metadata']['name']}", {"gracePeriodSeconds": 0}
        )
        assert (process.exit_code(), node.ready.exists()) == (1, False)
        assert "does not exist" in process.output().splitlines()[-1]

    def test_turning_the_plugin_off_ends_the_wait_and_removes_the_pod(self, plane, node):
        process = node.start_workload()
        plane.set_labels(node.name, {DEPLOY: "false"})
        assert (process.exit_code(), node.ready.exists(), node.workloads()) == (0, False, [])

    def test_without_the_daemon_set_it_still_runs_and_gives_up_in_time(self, plane, node):
        node.env |= operator_namespace(plane)
        node.offer({"nvidia.com/gpu": "8"})
        process = node.validate(WITH_WORKLOAD="true", WORKLOAD_WAIT_SECONDS="0.5")
        assert (process.exit_code(), node.ready.exists()) == (1, False)
        assert "gave up on the workload after 0.5 s" in process.output()
        [pod] = node.workloads()
        assert {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"} in pod["spec"][
            "tolerations"
        ]

    def test_a_missing_permission_is_named(self, plane, node):
        node.env |= operator_namespace(plane, pod_verbs=["list"])
        node.offer({"nvidia.com/gpu": "8"})
        process = node.validate(WITH_WORKLOAD="true")
        assert (process.exit_code(), node.ready.exists()) == (1, False)
        assert 'cannot create resource "pods"' in process.output().splitlines()[-1]
