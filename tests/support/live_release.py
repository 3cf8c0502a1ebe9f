"""The chart on a whole cluster, and a node with stand-ins for NVIDIA's driver and operands."""

import io
import json
import tarfile
from contextlib import ExitStack, contextmanager

from dev.chart import ADMISSION, CHART
from dev.control_plane import NODES
from dev.nvml import GPU_IS_LOST, StandIn, h100s
from tests.support.live_cluster import PATIENCE, eventually

TIMEOUT = f"--timeout={PATIENCE}s"
LOST = "GPU-5a7d0000-0000-4000-8000-000000000003"
# A privileged agent would otherwise read the log of the machine that runs the tests.
KERNEL_LOG = "/run/nvidia/kmsg"
DEVICE_PLUGINS = "/var/lib/kubelet/device-plugins"


def one_lost():
    gpus = h100s(8)
    gpus[3].handle = GPU_IS_LOST
    return gpus


class Release:
    name = "gpuwarden"
    namespace = "gpuwarden-e2e"
    operator_namespace = "gpuwarden-e2e-nvidia"

    def __init__(self, cluster, image):
        self._cluster = cluster
        repository, _, tag = image.rpartition(":")
        self._values = {
            "image": {"repository": repository, "tag": tag},
            "operatorNamespace": self.operator_namespace,
            # A busy machine must not let a write through unjudged.
            "nodeWebhooks": {"timeoutSeconds": 20},
            "podWebhooks": {"timeoutSeconds": 20},
            "agent": {"intervalSeconds": 2, "extraArgs": [f"--kmsg={KERNEL_LOG}"]},
        }

    def helm(self, command, *arguments, stdin=None):
        return self._cluster.helm(command, self.name, *arguments, "-n", self.namespace, TIMEOUT, stdin=stdin)

    def install(self):
        self._apply("install")

    def upgrade(self, *flags):
        """To the values of the install, plus what `flags` set."""
        self._apply("upgrade", *flags)

    def _apply(self, command, *flags):
        self.helm(
            command, str(CHART), "--values=-", "--wait", *flags, stdin=json.dumps(self._values).encode()
        )

    def uninstall(self):
        self.helm("uninstall", "--wait", "--ignore-not-found")
        # Helm 3 keeps these after a test that failed.
        kinds = "clusterrolebinding,clusterrole,validatingadmissionpolicybinding,validatingadmissionpolicy"
        self._cluster.kubectl("delete", kinds, f"{self.name}-test", "--ignore-not-found")

    def pod_names(self, component):
        """Those that are still stopping too."""
        selector = {"labelSelector": f"app.kubernetes.io/component={component}"}
        pods = self._cluster.admin.items(f"/api/v1/namespaces/{self.namespace}/pods", selector)
        return {pod["metadata"]["name"] for pod in pods}

    def agent(self):
        return self._cluster.ready_pod(self.namespace, "app.kubernetes.io/component=agent")

    def ca_bundle(self):
        configuration = self._cluster.admin.get(f"{ADMISSION}/mutatingwebhookconfigurations/{self.name}")
        return configuration["webhooks"][0]["clientConfig"]["caBundle"]

    def operator_deployment(self, image):
        labels = {"app": "gpu-operator", "app.kubernetes.io/component": "gpu-operator"}
        pod = {
            "serviceAccountName": "gpu-operator",
            "terminationGracePeriodSeconds": 1,
            "containers": [{"name": "gpu-operator", "image": image, "command": ["sleep", "infinity"]}],
        }
        spec = {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        }
        return self._cluster.created(
            f"/apis/apps/v1/namespaces/{self.operator_namespace}/deployments",
            {"metadata": {"name": "gpu-operator", "labels": labels}, "spec": spec},
        )


class GpuNode:
    """A context manager. Like the driver container, it mounts its root at /run/nvidia/driver of the host.

    A device plugin beside it offers the kubelet eight GPUs.
    """

    def __init__(self, cluster, namespace, name, image, folder):
        self.name = name
        self._cluster = cluster
        self._namespace = namespace
        self._image = image
        self._nvml = StandIn(folder)

    def __enter__(self):
        container = {
            "name": "driver",
            "image": self._image,
            "command": ["sleep", "infinity"],
            "securityContext": {"privileged": True},
            "volumeMounts": [
                {"name": "run", "mountPath": "/run/nvidia", "mountPropagation": "Bidirectional"},
                {"name": "root", "mountPath": "/driver"},
            ],
        }
        plugin = {
            "name": "plugin",
            "image": self._image,
            "command": ["offer-gpus", *(gpu.uuid for gpu in h100s(8))],
            "securityContext": {"privileged": True},
            "volumeMounts": [{"name": "plugins", "mountPath": DEVICE_PLUGINS}],
        }
        volumes = [
            {"name": "plugins", "hostPath": {"path": DEVICE_PLUGINS}},
            {"name": "run", "hostPath": {"path": "/run/nvidia", "type": "DirectoryOrCreate"}},
            {"name": "root", "emptyDir": {}},
        ]
        pod = {"metadata": {"labels": {"app": "nvidia-driver"}}, "spec": {"containers": [container, plugin]}}
        pod["spec"]["volumes"] = volumes
        with ExitStack() as cleanup:
            cleanup.enter_context(self.operand(pod))
            self._pod = self._cluster.ready_pod(self._namespace, "app=nvidia-driver")
            cleanup.callback(self.shell, f"rm -rf /run/nvidia/validations {KERNEL_LOG}")
            cleanup.callback(self.unload_driver)
            self.shell(f"touch {KERNEL_LOG}")
            self.wait_for_offer()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def wait_for_offer(self):
        def offered():
            return self._cluster.admin.get(f"{NODES}/{self.name}")["status"]["allocatable"].get(
                "nvidia.com/gpu"
            )

        eventually(lambda: offered() == "8", "the kubelet to offer the GPUs")

    def shell(self, script, stdin=b""):
        return self._cluster.shell(self._pod, script, stdin)

    def load_driver(self, gpus):
        self.set_gpus(gpus)
        root = "/run/nvidia/driver"
        self.shell(f"mkdir -p {root}; mountpoint -q {root} || mount --bind /driver {root}")

    def unload_driver(self):
        self.shell("! mountpoint -q /run/nvidia/driver || umount /run/nvidia/driver")

    def set_gpus(self, gpus):
        self._nvml.write(gpus)
        with io.BytesIO() as archive:
            with tarfile.open(fileobj=archive, mode="w") as tar:
                tar.add(self._nvml.library.parent, "new")
            # Renamed into place, so that no probe reads half a file.
            script = "cd /driver; tar x; mkdir -p usr/lib64; mv new/* usr/lib64"
            self.shell(script, archive.getvalue())

    def log_xid(self, gpu, number):
        text = f"NVRM: Xid (PCI:{gpu.pci.removesuffix('.0')}): {number}, pid=4242, name=python"
        microseconds = "$(cut -d. -f1 /proc/uptime)000000"
        self.shell(f'echo "4,$(wc -l <{KERNEL_LOG}),{microseconds},-;{text}" >>{KERNEL_LOG}')

    def wait_for_health(self, status):
        def reached():
            condition = self._cluster.condition(self.name, "GPUHealthy")
            return condition.get("status") == status and condition

        return eventually(reached, f"GPUHealthy to be {status}")

    @contextmanager
    def operand(self, pod):
        """Runs this pod from a DaemonSet, under the account of its `app`, as the operator does."""
        labels = pod["metadata"]["labels"]
        spec = pod["spec"] | {
            "serviceAccountName": labels["app"],
            "nodeSelector": {"feature.node.kubernetes.io/pci-10de.present": "true"},
            "terminationGracePeriodSeconds": 1,
        }
        template = {"metadata": {"labels": labels}, "spec": spec}
        daemon_set = {
            "metadata": {"name": labels["app"]},
            "spec": {"selector": {"matchLabels": labels}, "template": template},
        }
        with self._cluster.created(f"/apis/apps/v1/namespaces/{self._namespace}/daemonsets", daemon_set):
            yield
        selector = f"--selector=app={labels['app']}"
        self._cluster.kubectl("-n", self._namespace, "delete", "pod", selector, TIMEOUT)
