"""The agent's one-container commands as real processes."""

import json
import signal
import sys
import threading
import uuid
from contextlib import ExitStack, contextmanager

import pytest

from dev.pod_parts import READ_NODES, deliver, has_namespaces
from dev.processes import Process
from dev.tools import own_command
from tests.support.children import constant

AGENT = own_command("gpuwarden-agent")
LABEL = "nvidia.com/device-plugin.config"
# The check passes a pod if the agent takes over 2 s, as it may on a busy machine.
PATIENT_PREFLIGHT = constant("nodeagent.preflight.check._ANSWER_SECONDS", 600)

needs_namespaces = pytest.mark.skipif(not has_namespaces(), reason="user namespaces are not allowed here")

# It takes signals in the order of their numbers, so SIGWINCH comes after all those that tests send.
LISTENER = """
import signal
wanted = {signal.SIGHUP, signal.SIGUSR1, signal.SIGWINCH}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("listening", flush=True)
while True:
    print(signal.Signals(signal.sigwait(wanted)).name, flush=True)
"""


def unique(prefix):
    return f"{prefix}-{uuid.uuid4().hex[:10]}"


def reader_token(plane, rules=(READ_NODES,)):
    name = unique("reader")
    plane.service_account("operands", name, rules)
    return plane.token("operands", name)


@contextmanager
def parked_afterwards(client):
    """A following thread never ends, and must not go on to call a port that a later test has taken."""
    try:
        yield client
    finally:
        client.request = lambda *_, **__: threading.Event().wait()


class Operand(Process):
    def logged(self, text, times=1):
        self.wait_until(lambda: self.output().count(text) >= times, f"{times} of {text!r} in the log")

    def exit_code(self):
        code = self.popen.wait(120)
        assert "Traceback" not in self.output()
        return code

    def entries(self):
        return [json.loads(line) for line in self.output().splitlines() if line.startswith("{")]


class Listener(Operand):
    """A process with this `argv[0]` that notes the signals it gets."""

    def __init__(self, argv0, log):
        super().__init__(listener_command(argv0), log)
        self.logged("listening")

    def signals(self):
        """All that were sent before this call."""
        flushes = self.output().count("SIGWINCH")
        self.popen.send_signal(signal.SIGWINCH)
        self.logged("SIGWINCH", flushes + 1)
        return [word for word in self.output().split() if word in ("SIGHUP", "SIGUSR1")]


def listener_command(argv0):
    rename = "import os, sys; os.execve(sys.executable, sys.argv[1:], {'PYTHONHOME': sys.base_prefix})"
    return [sys.executable, "-S", "-c", rename, argv0, "-S", "-c", LISTENER]


class Launcher(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def launch(self, command, env):
        return self.enter_context(Operand(command, self.folder / unique("log"), env))


class PluginPod(Launcher):
    """A node, a mounted ConfigMap with the configs `a`, `b` and `base`, and the operator's variables."""

    def __init__(self, plane, folder, kubeconfig):
        super().__init__(folder)
        self.plane = plane
        self.node = plane.create_node()
        self.configs, self.link = folder / "available-configs", folder / "config" / "config.yaml"
        self.link.parent.mkdir()
        self.deliver()
        self.env = {
            "ONESHOT": "false",
            "KUBECONFIG": str(kubeconfig),
            "NODE_NAME": self.node,
            "NODE_LABEL": LABEL,
            "CONFIG_FILE_SRCDIR": str(self.configs),
            "CONFIG_FILE_DST": str(self.link),
            "DEFAULT_CONFIG": "base",
            "SEND_SIGNAL": "true",
            "SIGNAL": "1",
            "PROCESS_TO_SIGNAL": unique("plugin"),
            "FALLBACK_STRATEGIES": "empty",
            "POLL_SECONDS": "0.05",
        }

    def deliver(self, **changes):
        files = {"a": "config a", "b": "config b", "base": "config base", **changes}
        deliver(self.configs, {name: text for name, text in files.items() if text is not None})

    def label(self, value):
        self.plane.set_labels(self.node, {LABEL: value})

    def plugin(self, suffix=""):
        return self.enter_context(
            Listener(self.env["PROCESS_TO_SIGNAL"] + suffix, self.folder / unique("log"))
        )

    def sidecar(self, *flags, wrap=list, **env):
        return self.launch(wrap([AGENT, "config-sync", *flags]), {**self.env, **env})

    def init(self, *flags, **env):
        init = {"ONESHOT": "true", "SEND_SIGNAL": "false", "SIGNAL": "", "PROCESS_TO_SIGNAL": ""}
        return self.sidecar(*flags, **{**init, **env})

    def linked(self):
        return self.link.readlink().name if self.link.is_symlink() else None

    def wait_for(self, name, process):
        process.wait_until(lambda: self.linked() == name, f"the link to {name}")
