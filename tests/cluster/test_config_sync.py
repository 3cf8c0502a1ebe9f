import json
import shlex
import signal
import subprocess
import threading

import psutil
import pytest

from dev.pod_parts import READ_NODES, PodAccount, unshared
from dev.processes import wait_until
from kubeio.client import Client
from nodeagent.configsync.choice import Defaults
from nodeagent.configsync.files import ConfigFiles
from nodeagent.configsync.sync import ConfigSync
from nodeagent.node_watch import Follower
from tests.support.api_relay import ApiRelay
from tests.support.operands import (
    AGENT,
    LABEL,
    Listener,
    PluginPod,
    listener_command,
    needs_namespaces,
    parked_afterwards,
    reader_token,
    unique,
)

EDITED = "the active config was edited"
AS_PID_1 = ("--pid", "--fork", "--mount-proc")


@pytest.fixture(scope="module")
def token(plane):
    return reader_token(plane)


@pytest.fixture
def pod(plane, token, tmp_path):
    with PluginPod(plane, tmp_path, plane.write_kubeconfig({"token": token})) as pod:
        yield pod


def switch(pod, sidecar, name):
    """Returns once the signal has been sent, which the log entry follows."""
    count = sidecar.output().count("linked the config")
    pod.label(name)
    sidecar.logged("linked the config", count + 1)
    assert pod.linked() == (name or "base")


def beside(argv0):
    """Starts a listener first, in a PID namespace of their own, so that no real plugin can be meant."""
    script = f'{shlex.join(listener_command(argv0))} | {{ read listening; "$@" & cat; }}'
    return lambda command: unshared(["sh", "-c", script, "sh", *command], *AS_PID_1)


class TestTheOldRace:
    @pytest.mark.parametrize(("label", "linked"), [(None, "base"), ("a", "a")])
    def test_the_node_is_read_before_the_first_wait(self, pod, label, linked):
        pod.label(label)
        with parked_afterwards(Client(pod.env["KUBECONFIG"])) as client:
            node = Follower(client, "/api/v1/nodes", pod.node, threading.Event())
            assert node.changed.wait(60)
            sync = ConfigSync(LABEL, Defaults("base"), ConfigFiles(pod.configs, pod.link))
            sync.run_once(node, wait=3600, poll=3600)
        assert pod.linked() == linked

    @pytest.mark.parametrize(("label", "linked"), [(None, "base"), ("a", "a")])
    def test_the_first_wait_comes_before_the_node_is_read(self, plane, token, pod, label, linked):
        pod.label(label)
        with ApiRelay(plane) as relay:
            relay.holding = True
            kubeconfig = str(plane.write_kubeconfig({"token": token}, relay.url))
            init = pod.init(KUBECONFIG=kubeconfig, POLL_SECONDS="3600", WAIT_SECONDS="3600")
            init.wait_until(lambda: relay.requests, "the list")
            init.wait_until(lambda: psutil.Process(init.pid).status() == "sleeping", "the wait")
            assert pod.linked() is None
            relay.holding = False
            assert init.exit_code() == 0
        assert pod.linked() == linked


class TestOneShot:
    @pytest.mark.parametrize(
        ("label", "env", "content"),
        [
            ("", {}, "config base"),
            ("a", {"NODE_LABEL": ""}, "config a"),
            ("a", {"NODE_LABEL": "example.com/other"}, "config base"),
            (None, {"DEFAULT_CONFIG": "", "FALLBACK_STRATEGIES": "single, named,empty"}, "config default"),
            (None, {"DEFAULT_CONFIG": ""}, ""),
        ],
    )
    def test_it_links_and_exits(self, pod, label, env, content):
        pod.deliver(default="config default")
        pod.label(label)
        assert pod.init(**env).exit_code() == 0
        assert pod.link.read_text() == content
        assert content or str(pod.link.readlink()) == "/dev/null"

    def test_each_variable_has_its_flag(self, plane, pod):
        plugin = pod.plugin()
        plane.set_labels(pod.node, {"example.com/config": "b"})
        flags = [
            *("--oneshot", "--send-signal=true", "--reload-on-edit=false", "--signal=10"),
            *("--node-name", pod.node, "--kubeconfig", pod.env["KUBECONFIG"]),
            *("--node-label=example.com/config", "--default-config=a"),
            *("--config-file-srcdir", pod.configs, "--config-file-dst", pod.link),
            *("--fallback-strategies=named", "--fallback-strategies=single,empty"),
            *("--process-to-signal", pod.env["PROCESS_TO_SIGNAL"]),
        ]
        assert pod.launch([AGENT, "config-sync", *flags], {}).exit_code() == 0
        assert (pod.linked(), plugin.signals()) == ("b", ["SIGUSR1"])

    def test_send_signal_false_sends_none(self, pod):
        plugin = pod.plugin()
        assert pod.sidecar("--oneshot", "--send-signal=false").exit_code() == 0
        assert (pod.linked(), plugin.signals()) == ("base", [])

    def test_it_waits_for_the_kubelet_to_deliver_the_file(self, pod):
        pod.label("late")
        init = pod.init()
        init.logged("unknown config 'late'")
        assert pod.linked() is None
        pod.deliver(late="config late")
        assert (init.exit_code(), pod.linked()) == (0, "late")

    def test_it_gives_up_with_the_cause_and_never_falls_back(self, plane, pod):
        getter = plane.service_account("operands", unique("getter"), [{**READ_NODES, "verbs": ["get"]}])
        causes = {
            "(valid names: a, b, base)": {"DEFAULT_CONFIG": "../available-configs/a"},
            "the node no-such-node does not exist": {"NODE_NAME": "no-such-node"},
            "cannot list the configs in /no/such/folder": {"CONFIG_FILE_SRCDIR": "/no/such/folder"},
            'cannot list resource "nodes"': {"KUBECONFIG": str(getter)},
        }
        for seconds in ("1", "4", "16", "64"):  # On a busy machine it may give up before it knows the cause.
            inits = {cause: pod.init(WAIT_SECONDS=seconds, **env) for cause, env in causes.items()}
            for cause, init in inits.items():
                assert (init.exit_code(), pod.linked()) == (1, None)
                if cause in init.output().splitlines()[-1]:
                    del causes[cause]
        assert causes == {}

    @pytest.mark.parametrize(
        ("env", "code", "message"),
        [
            ({"NODE_NAME": ""}, 2, "NODE_NAME"),
            ({"FALLBACK_STRATEGIES": "named,first"}, 2, "'first' is not one of named, single, empty"),
            ({"SIGNAL": "HUP"}, 2, "SIGNAL"),
            ({"POLL_SECONDS": "nan"}, 2, "POLL_SECONDS"),
            ({"ONESHOT": "maybe"}, 2, "ONESHOT"),
            ({"KUBECONFIG": "/no/kubeconfig"}, 1, "no kubeconfig at /no/kubeconfig"),
            ({"CONFIG_FILE_DST": "/no/folder/link"}, 1, "cannot write the link /no/folder/link"),
        ],
    )
    def test_bad_settings_are_named(self, pod, env, code, message):
        init = pod.init(**env)
        assert init.exit_code() == code
        assert message in init.output().splitlines()[-1]

    def test_the_documented_limits(self):
        text = " ".join(subprocess.check_output([AGENT, "config-sync", "--help"], text=True).split())
        assert "WAIT_SECONDS; default: 90;" in text
        assert "POLL_SECONDS; default: 2;" in text

    def test_the_operators_real_variables(self, captured, pod):
        pod.deliver(mps4="config mps4")
        review = json.loads((captured / "pod-reviews/mps--nvidia-device-plugin-daemonset.json").read_text())
        containers = review["request"]["object"]["spec"]["initContainers"]
        [container] = [each for each in containers if each["command"] == ["config-manager"]]
        env = {each["name"]: each.get("value", "") for each in container["env"]}
        own = {
            key: pod.env[key] for key in ("KUBECONFIG", "NODE_NAME", "CONFIG_FILE_SRCDIR", "CONFIG_FILE_DST")
        }
        assert pod.launch([AGENT, "config-sync"], env | own).exit_code() == 0
        assert pod.linked() == "mps4"


class TestSidecar:
    def test_it_signals_for_each_change_and_for_nothing_else(self, plane, pod):
        plugin, bystander = pod.plugin(), pod.plugin("-other")
        assert pod.init().exit_code() == 0
        sidecar = pod.sidecar(SIGNAL="", SEND_SIGNAL="", ONESHOT="", POLL_SECONDS="3600")
        sidecar.logged("linked already")
        plane.set_labels(pod.node, {"unrelated": "x"})
        pod.label("base")
        assert plugin.signals() == []
        switch(pod, sidecar, "a")
        assert plugin.signals() == ["SIGHUP"]
        switch(pod, sidecar, None)
        assert plugin.signals() == ["SIGHUP"] * 2
        sidecar.kill()
        pod.deliver()
        pod.sidecar().logged("linked already")
        assert (plugin.signals(), bystander.signals()) == (["SIGHUP"] * 2, [])

    def test_a_target_named_by_its_path_is_found_under_no_other_name(self, pod):
        name = pod.env["PROCESS_TO_SIGNAL"]
        bare, exact = pod.plugin(), pod.enter_context(Listener(f"/usr/bin/{name}", pod.folder / "exact.log"))
        sidecar = pod.sidecar(PROCESS_TO_SIGNAL=f"/usr/bin/{name}")
        sidecar.logged("linked the config")
        assert exact.signals() == ["SIGHUP"]
        exact.kill()
        switch(pod, sidecar, "a")
        assert bare.signals() == []

    def test_a_burst_ends_on_the_last_change(self, pod):
        sidecar = pod.sidecar(POLL_SECONDS="3600")
        pod.wait_for("base", sidecar)
        for value in ["a", None, "unknown", ""] * 15 + ["b"]:
            pod.label(value)
        sidecar.logged('"label": "b"')
        sidecar.popen.terminate()
        assert (sidecar.exit_code(), pod.linked()) == (0, "b")

    def test_an_unknown_name_keeps_the_last_good_config_until_its_file_comes(self, plane, pod):
        plugin, sidecar = pod.plugin(), pod.sidecar()
        sidecar.logged("linked the config")
        pod.label("late")
        sidecar.logged("unknown config 'late'")
        plane.set_labels(pod.node, {"unrelated": "x"})
        pod.deliver(base="edited, to show that it goes on looking")
        sidecar.logged(EDITED)
        assert (pod.linked(), plugin.signals()) == ("base", ["SIGHUP"])
        assert sidecar.output().count("valid names: a, b, base") == 1
        pod.deliver(late="config late")
        sidecar.logged('"label": "late"')
        assert (pod.linked(), plugin.signals()) == ("late", ["SIGHUP"] * 2)

    def test_a_link_that_dangled_at_the_start_is_applied_when_its_file_comes(self, pod):
        pod.link.symlink_to(pod.configs / "late")
        pod.label("late")
        plugin, sidecar = pod.plugin(), pod.sidecar()
        sidecar.logged("unknown config 'late'")
        pod.deliver(late="config late")
        sidecar.logged("linked the config")
        assert plugin.signals() == ["SIGHUP"]

    def test_a_deleted_node_is_not_an_unset_label(self, plane, pod):
        pod.label("a")
        sidecar = pod.sidecar()
        pod.wait_for("a", sidecar)
        plane.admin.delete(f"/api/v1/nodes/{pod.node}")
        sidecar.logged(f"the node {pod.node} does not exist")
        assert pod.linked() == "a"
        plane.create_node({LABEL: "b"}, pod.node)
        pod.wait_for("b", sidecar)

    def test_a_link_that_cannot_be_written_is_tried_again(self, pod):
        pod.link.mkdir()
        sidecar = pod.sidecar()
        sidecar.logged("cannot write the link")
        pod.link.rmdir()
        pod.wait_for("base", sidecar)

    def test_a_target_that_is_missing_or_has_exited_is_no_crash(self, pod):
        sidecar = pod.sidecar()
        sidecar.logged("linked the config")
        zombie = pod.plugin()
        zombie.popen.kill()
        wait_until(lambda: psutil.Process(zombie.pid).status() == "zombie", "an empty command line")
        switch(pod, sidecar, "a")
        assert sidecar.output().count("found no process to signal") == 2
        plugin = pod.plugin()
        switch(pod, sidecar, "b")
        assert plugin.signals() == ["SIGHUP"]

    @pytest.mark.parametrize(("reload", "each"), [("", []), ("true", ["SIGHUP"])])
    def test_an_edit_is_logged_and_signalled_only_on_request(self, pod, reload, each):
        assert pod.init().exit_code() == 0
        plugin, sidecar = pod.plugin(), pod.sidecar(RELOAD_ON_EDIT=reload)
        sidecar.logged("linked already")
        pod.deliver(a="an edit of another config", base=None)
        sidecar.logged("unknown config 'base'")
        pod.deliver(b=None)
        pod.label("unknown")
        sidecar.logged("'unknown' (valid names: a, base)")
        pod.label(None)
        assert EDITED not in sidecar.output()

        pod.deliver(base="config BASE")
        sidecar.logged(EDITED)
        assert plugin.signals() == each
        (pod.configs / "..new").write_text("config Base")
        (pod.configs / "..new").replace(pod.configs / "base")
        sidecar.logged(EDITED, 2)
        assert plugin.signals() == each * 2

    def test_a_file_that_changes_the_fallback_is_an_edit(self, pod):
        plugin, sidecar = pod.plugin(), pod.sidecar(DEFAULT_CONFIG="", FALLBACK_STRATEGIES="named,empty")
        sidecar.logged("linked the config")
        assert plugin.signals() == ["SIGHUP"]
        pod.deliver(default="config default")
        sidecar.logged(EDITED)
        assert (pod.linked(), plugin.signals()) == ("default", ["SIGHUP"])


@needs_namespaces
class TestInAPod:
    def test_it_uses_the_pods_account_through_a_rotation_and_without_the_big_client(
        self, plane, pod, tmp_path
    ):
        old = unique("old")
        plane.service_account("operands", old, [READ_NODES])
        account = PodAccount(plane, tmp_path / "account", plane.token("operands", old))
        plane.admin.delete(f"/api/v1/namespaces/operands/serviceaccounts/{old}")
        sidecar = pod.sidecar(wrap=account.wrap, PYTHONPROFILEIMPORTTIME="1", **account.env)
        sidecar.logged("refused the credentials")
        account.rotate(reader_token(plane))
        pod.wait_for("base", sidecar)
        imported = {line.rpartition("|")[2].strip() for line in sidecar.output().splitlines()}
        assert "urllib3" in imported
        assert not imported & {"kubernetes", "flask", "pydantic", "rich", "pynvml", "cryptography", "yaml"}

    def test_it_trusts_only_the_clusters_ca(self, plane, token, pod, tmp_path):
        account = PodAccount(plane, tmp_path / "account", token)
        (tmp_path / "account/ca.crt").write_text(plane.pki.server().cert.read_text())
        pod.sidecar(wrap=account.wrap, **account.env).logged("CERTIFICATE_VERIFY_FAILED")
        assert pod.linked() is None

    def test_a_pod_without_a_token_is_told_so(self, plane, token, pod, tmp_path):
        account = PodAccount(plane, tmp_path / "account", token)
        (tmp_path / "account/token").unlink()
        sidecar = pod.sidecar(wrap=account.wrap, **account.env)
        assert sidecar.exit_code() == 1
        assert "cannot use the pod's service account" in sidecar.output()

    @pytest.mark.parametrize(("oneshot", "code"), [("false", 0), ("true", 143)])
    def test_sigterm_ends_it_as_pid_1(self, pod, oneshot, code):
        pod.label("unknown")
        process = pod.sidecar(
            wrap=lambda command: unshared(command, *AS_PID_1),
            ONESHOT=oneshot,
            POLL_SECONDS="3600",
            WAIT_SECONDS="3600",
        )
        process.logged("unknown config")
        [pid_1] = psutil.Process(process.pid).children()
        pid_1.send_signal(signal.SIGTERM)
        assert process.exit_code() == code

    def test_sigterm_ends_it_as_pid_1_during_its_imports(self, pod):
        (pod.folder / "click.py").write_text("import time; print('importing', flush=True); time.sleep(3600)")
        process = pod.sidecar(wrap=lambda command: unshared(command, *AS_PID_1), PYTHONPATH=str(pod.folder))
        process.logged("importing")
        [pid_1] = psutil.Process(process.pid).children()
        process.wait_until(lambda: pid_1.status() == "sleeping", "the slow import")
        pid_1.send_signal(signal.SIGTERM)
        assert process.exit_code() == 143

    def test_by_default_the_device_plugin_gets_sighup(self, pod):
        wrap = beside("nvidia-device-plugin")
        pod.sidecar(wrap=wrap, SEND_SIGNAL="", SIGNAL="", PROCESS_TO_SIGNAL="").logged("SIGHUP")

    @pytest.mark.parametrize("named", ["/usr/bin/mps-control-daemon", "mps-control-daemon"])
    def test_the_mps_daemon_gets_the_link_and_no_signal(self, pod, named):
        sidecar = pod.sidecar(wrap=beside("mps-control-daemon"), PROCESS_TO_SIGNAL=named)
        sidecar.logged("linked the config")
        assert "signalled the process" not in sidecar.output()
        assert "restart its pod when the node is idle" in sidecar.output()
        assert pod.linked() == "base"

    @pytest.mark.parametrize(
        ("operand", "outcome"),
        [
            ("gpu-feature-discovery", "SIGHUP"),
            ("nvidia-device-plugin-mps-control-daemon", "not signalling the MPS daemon"),
        ],
    )
    def test_the_operators_real_variables_beside_its_real_command(self, captured, pod, operand, outcome):
        pod.deliver(mps4="config mps4")
        review = json.loads((captured / f"pod-reviews/mps--{operand}.json").read_text())
        reader, sidecar = review["request"]["object"]["spec"]["containers"]
        env = {each["name"]: each["value"] for each in sidecar["env"] if "value" in each}
        del env["CONFIG_FILE_SRCDIR"], env["CONFIG_FILE_DST"]
        pod.sidecar(wrap=beside(reader["command"][0]), **env).logged(outcome)
        assert pod.linked() == "mps4"
