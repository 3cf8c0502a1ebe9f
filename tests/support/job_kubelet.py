"""A stand-in for the kubelets under a Job: it hands out GPUs, and runs each pod's real preflight check."""

import os
import subprocess

from dev.tools import own_command
from tests.support.pod_resources import listed_pod, plugin_devices


class JobKubelet:
    def __init__(self, plane, namespace, agent_urls, gpus):
        self._admin, self._namespace, self._agent_urls = plane.admin, namespace, agent_urls
        self._pods = f"/api/v1/namespaces/{namespace}/pods"
        self._free = {node: [gpu.uuid for gpu in gpus] for node in agent_urls}
        self._held, self.checks, self.landed_on = {}, {}, []
        self.lets_pods_end = True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for check in self.checks.values():
            check.kill()
            check.wait()

    def listed(self, _context):
        held = list(self._held.items())
        return b"".join(
            listed_pod(self._namespace, name, plugin_devices("nvidia.com/gpu", gpu))
            for name, (_, gpu) in held
        )

    def step(self):
        for pod in self._admin.items(self._pods):
            name, node = pod["metadata"]["name"], pod["spec"].get("nodeName")
            if node and name not in self.checks:
                self._start(pod, name, node)
            elif name in self._held and (code := self.checks[name].poll()) is not None and self.lets_pods_end:
                self._free[node].append(self._held.pop(name)[1])
                self._admin.patch(
                    f"{self._pods}/{name}/status", {"status": {"phase": "Failed" if code else "Succeeded"}}
                )

    def _start(self, pod, name, node):
        self.landed_on.append(node)
        self._held[name] = (node, self._free[node].pop())
        (check,) = pod["spec"]["initContainers"]
        env = {each["name"]: each.get("value") for each in check["env"]}
        env |= {"NODE_NAME": node, "POD_NAME": name, "POD_NAMESPACE": self._namespace}
        env |= {"GPUWARDEN_AGENT_URL": self._agent_urls[node], "GPUWARDEN_TERMINATION_LOG": os.devnull}
        command = [own_command(check["command"][0]), *check["command"][1:]]
        self.checks[name] = subprocess.Popen(command, env=os.environ | env, stderr=subprocess.DEVNULL)
