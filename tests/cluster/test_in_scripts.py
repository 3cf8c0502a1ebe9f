"""What a script relies on, against the real API server: JSON, `--as`, timeouts, `--watch` and completion."""

import json
import os
import pty
import shlex
import signal
import subprocess
from contextlib import contextmanager, nullcontext

import pytest

from dev.control_plane import NODES
from dev.controller import LocalController
from dev.fleet_objects import operand_pod
from dev.nvml import StandIn, h100s
from dev.operator_objects import existing, installed_operator
from dev.processes import free_port, wait_until
from dev.tools import own_command, tool
from gpuwarden.sources.target import ClusterTarget
from tests.support.api_relay import ApiRelay
from tests.support.children import children_run_first, constant
from tests.support.commands import COMMANDS
from tests.support.controller import CLOSED, Site, closure
from tests.support.fleet import assert_one_line, gpuwarden

DCGM, MIG_PAUSE = "nvidia.com/gpu.deploy.dcgm", "paused-for-mig-change"
WHO = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
REVIEW = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}


@pytest.fixture
def site(own_plane):
    (site := Site(own_plane)).clear()
    with installed_operator(own_plane, {}):
        yield site


@pytest.fixture
def run(site):
    return lambda *arguments, **options: gpuwarden(*arguments, kubeconfig=site.plane.kubeconfig, **options)


def kubeconfig_with(plane, path, **user):
    config = json.loads(plane.kubeconfig.read_text())
    config["users"][0]["user"] |= user
    path.write_text(json.dumps(config))
    return str(path)


def by_way_of(plane, url):
    """A relay passes a token on, and no client certificate."""
    plane.service_account(
        "scripts", "reader", [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]}]
    )
    return plane.write_kubeconfig({"token": plane.token("scripts", "reader")}, url)


def test_every_json_has_a_version(site, run, tmp_path):
    site.add("gpu-1", "True")
    (nvml := StandIn(tmp_path / "driver")).write(h100s(1))
    (manifest := tmp_path / "pod.json").write_text(json.dumps(pod := operand_pod("driver", "gpu-1")))
    site.plane.ensure_account("gpu-operator", pod["spec"]["serviceAccountName"])
    arguments = {
        "check": [["-f", manifest]],
        "explain": [["gpu-1"], [f"pod/{pod['metadata']['name']}", "-n", "gpu-operator"]],
        **{name: [["gpu-1"]] for name in ("history", "release", "unpause")},
    }
    with_json = [
        words
        for words, command in COMMANDS.items()
        if any("json" in getattr(each.type, "choices", ()) for each in command.params)
    ]
    versions = {}
    with (
        children_run_first(constant("gpuwarden.controller.recording.keeper._SAVE_EVERY", 0.1)),
        LocalController(site.plane, {}),
        existing(site.plane, "/api/v1/namespaces/gpu-operator/pods", pod),
    ):
        wait_until(lambda: not (run("report").exit_code or run("availability").exit_code), "the journal")
        for program, *words in with_json:
            for more in arguments.get(words[0], [[]]):
                if program == "gpuwarden":
                    printed = run(*words, *more, "-o", "json").stdout
                else:
                    command = [own_command(program), *words, f"--kmsg={os.devnull}", *nvml.flags, "-ojson"]
                    printed = subprocess.check_output(command)
                versions.setdefault(" ".join(words), set()).add(json.loads(printed)["version"])
    names = (
        "audit,availability,check,discover,doctor,explain,gpus,history,release,repair,report,rollout status"
    )
    assert versions == {name: {1} for name in f"{names},status,unpause".split(",")}


def test_unpause_reports_its_plan_and_what_it_wrote(site, run):
    site.add("gpu-1", "True", {DCGM: MIG_PAUSE})
    planned = run("unpause", "gpu-1", "--dry-run", "-o", "json")
    pause = {"pause": MIG_PAUSE, "keys": [DCGM], "ownerState": "gone", "abandoned": True, "lift": True}
    [node] = json.loads(planned.stdout)["nodes"]
    assert node["pauses"][0].items() >= pause.items()
    assert (node["changes"], node["written"]) == ([{"key": DCGM, "from": MIG_PAUSE, "to": "true"}], False)
    assert "Dry run" in planned.stderr

    command = [own_command("gpuwarden"), "unpause", "gpu-1", "-ojson", "--kubeconfig", site.plane.kubeconfig]
    declined = subprocess.run(command, input="n\n", capture_output=True, text=True)
    assert (declined.returncode, json.loads(declined.stdout)["error"]) == (1, "aborted")
    assert "Write this to gpu-1?" in declined.stderr

    done = json.loads(run("unpause", "--all", "--yes", "-o", "json").stdout)
    assert done == {"version": 1, "dryRun": False, "nodes": [node | {"written": True}], "error": None}
    assert site.plane.labels("gpu-1")[DCGM] == "true"


def test_release_reports_what_it_wrote_even_if_the_node_stays_closed(site, run):
    labels = {"gpuwarden.dev/failure": "a1", "gpuwarden.dev/healthy": "false"}
    site.add("gpu-1", "False", labels, taints=[CLOSED], annotations=closure())
    stays = run("release", "gpu-1", "--wait=0", "-o", "json")
    assert (stays.exit_code, report := json.loads(stays.stdout)) == (
        1,
        {
            "version": 1,
            "node": "gpu-1",
            "dryRun": False,
            "failureId": "a1",
            "wasClosed": True,
            "withdrewReboot": False,
            "released": True,
            "reopened": False,
            "error": "gpu-1 is still failed, so it stays closed; its agent did not answer, and --force "
            "reopens it all the same",
        },
    )
    forced = run("release", "gpu-1", "--wait=0", "--force", "-o", "json")
    assert (json.loads(forced.stdout), site.taints("gpu-1")) == (
        report | {"reopened": True, "error": None},
        [],
    )


def test_a_write_is_finished_although_nobody_reads_of_it(site):
    for name in ("gpu-1", "gpu-2"):
        site.add(name, "True", {DCGM: MIG_PAUSE})
    reading, writing = os.pipe()
    os.close(reading)
    command = [own_command("gpuwarden"), "unpause", "--all", "-y", "--kubeconfig", site.plane.kubeconfig]
    assert subprocess.run(command, stdout=writing, stderr=writing).returncode == 0
    os.close(writing)
    assert [site.plane.labels(name)[DCGM] for name in ("gpu-1", "gpu-2")] == ["true", "true"]


def test_rollout_status_needs_a_selector_that_matches(run):
    assert_one_line(run("rollout", "status", "-l", "pool=typo"), "no GPU node matches the selector pool=typo")


@pytest.mark.parametrize(
    ("stored", "user", "groups", "expected"),
    [
        ({}, "zoë", ("a, b", "c"), ("zoë", ["a, b", "c"])),
        ({"as": "ann", "as-groups": ["old"]}, "bob", (), ("bob", ["old"])),
        ({"as": "ann", "as-groups": ["old"]}, "", ("new",), ("ann", ["new"])),
    ],
)
def test_as_makes_us_who_it_makes_kubectl(own_plane, tmp_path, stored, user, groups, expected):
    target = ClusterTarget(kubeconfig_with(own_plane, tmp_path / "config", **stored), None, user, groups)
    ours = target.client().create(WHO, REVIEW)["status"]["userInfo"]
    command = [tool("kubectl"), *target.flags, "create", "--raw", WHO, "-f", "-"]
    theirs = json.loads(subprocess.check_output(command, input=json.dumps(REVIEW), text=True))
    assert ours == theirs["status"]["userInfo"]
    assert (ours["username"], ours["groups"][:-1]) == expected


def test_as_limits_the_rights_and_is_kept_in_the_cures(site, run):
    site.add("gpu-1", "True", {DCGM: "no"})
    assert_one_line(run("audit", "--as=ann"), 'User "ann" cannot list')
    assert_one_line(run("audit", "--as-group=ops"), "no --as")
    assert run("repair", "--as=ann", "approve", "gpu-1").exit_code == 2
    flags = ["--as=ann lee", "--as-group=system:masters"]
    report = json.loads(run("audit", "--rule=deploy-near-miss", "-o", "json", *flags).stdout)
    cure = shlex.split(report["findings"][0]["items"][0]["command"])
    assert cure[:4] == ["kubectl", *flags, "label"]
    site.plane.run(*cure)
    assert site.plane.labels("gpu-1")[DCGM] == "false"


def test_a_timeout_is_sent_to_the_server_and_ends_a_silence(site, run):
    with ApiRelay(site.plane) as relay:
        config = by_way_of(site.plane, relay.url)
        assert run("repair", "--kubeconfig", config, "--request-timeout=0").exit_code == 0
        assert run("repair", "--kubeconfig", config, "--request-timeout=1m30s").exit_code == 0
        assert ["timeout=90000ms" in each for each in relay.requests] == [False, True]
        relay.holding = True
        assert_one_line(run("repair", "--kubeconfig", config, "--request-timeout=200ms"), "timed out")
        relay.holding = False


@contextmanager
def watching(kubeconfig, *flags, **streams):
    command = [own_command("gpuwarden"), "status", "--watch", "--kubeconfig", kubeconfig, *flags]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    with (
        children_run_first(constant("gpuwarden.commands.fleet._BETWEEN_LOOKS", 0.05)),
        subprocess.Popen(
            command, text=True, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}, **streams
        ) as child,
    ):
        try:
            yield child
        finally:
            child.kill()


def test_a_watch_prints_each_change_outlasts_an_outage_and_ends_cleanly(site):
    def serving():
        return [each["name"] for each in json.loads(child.stdout.readline())["pools"][0]["members"]]

    site.add("gpu-1", "True")
    with watching(site.plane.kubeconfig, "-o", "json") as child:
        assert serving() == ["gpu-1"]
        site.plane.stop_apiserver()
        try:
            assert child.stderr.readline().startswith("Not current since 20")
        finally:
            site.plane.start_apiserver()
        site.add("gpu-2", "True")
        wait_until(lambda: serving() == ["gpu-1", "gpu-2"], "the new node")
        child.send_signal(signal.SIGINT)
        assert (child.wait(), "Traceback" in child.stderr.read()) == (0, False)


def test_a_watch_repeats_nothing_and_ends_with_its_reader(site):
    site.add("gpu-1", "True")
    with (
        ApiRelay(site.plane) as relay,
        watching(by_way_of(site.plane, relay.url)) as child,
    ):
        wait_until(lambda: sum(each.startswith(f"GET {NODES}?") for each in relay.requests) > 3, "some looks")
        assert os.read(child.stdout.fileno(), 2**16).count(b"GPU node serving") == 1
        child.stdout.close()
        assert (child.wait(), child.stderr.read()) == (0, "")


def test_at_a_terminal_a_watch_redraws_one_screen_and_gives_the_cursor_back(site):
    def read_up_to(words):
        shown = b""
        while words not in shown:
            shown += os.read(screen, 4096)
        return shown

    site.add("gpu-1", "True")
    screen, terminal = pty.openpty()
    with watching(site.plane.kubeconfig, stdout=terminal, stderr=terminal) as child:
        read_up_to(b"of 1 GPU node serving")
        site.add("gpu-2", "True")
        redrawn = read_up_to(b"of 2 GPU nodes serving")
        assert (b"\x1b[1A\x1b[2K" in redrawn, b"Connecting" in redrawn) == (True, False)
        child.send_signal(signal.SIGINT)
        assert b"Aborted" not in read_up_to(b"\x1b[?25h")
        assert child.wait() == 0
    os.close(screen)
    os.close(terminal)


def completed(kubeconfig, *words, patience=60):
    """What bash offers for the last of the words, which are split as it splits them."""
    script = (
        'source <(gpuwarden completion bash); COMP_WORDS=(gpuwarden "$@"); COMP_CWORD=$#; '
        '_gpuwarden_completion gpuwarden; echo "${COMPREPLY[@]}"'
    )
    path = f"{own_command('gpuwarden').parent}:{os.environ['PATH']}"
    setting = constant("gpuwarden.commands.completion._PATIENCE", patience)
    with children_run_first(setting) if patience else nullcontext():
        env = os.environ | {"PATH": path, "KUBECONFIG": str(kubeconfig)}
        done = subprocess.run(["bash", "-c", script, "bash", *words], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_bash_completes_commands_rules_and_nodes(site):
    for name in ("gpu-1", "gpu-2", "other"):
        site.add(name, "True")
    config = site.plane.kubeconfig
    assert completed(config, "rep") == ["repair", "report"]
    # Changing the patience would import the completer, which the command has to do by itself.
    assert completed(config, "audit", "--rule", "=", "pause-a", patience=None) == ["pause-abandoned"]
    assert completed(config, "explain", "gp") == ["gpu-1", "gpu-2"]
    flags = ["--kubeconfig", "=", str(config), "--as=ann", "--as-group", "system", ":", "masters"]
    assert completed("absent", "repair", "approve", *flags, "node/o") == ["node/other"]


def test_completion_is_silent_without_an_answer(site, tmp_path):
    site.add("gpu-1", "True")
    refused = by_way_of(site.plane, f"https://127.0.0.1:{free_port()}")
    assert completed(refused, "history", "") == completed(tmp_path / "absent", "history", "") == []
    with ApiRelay(site.plane) as relay:
        relay.holding = True
        assert completed(by_way_of(site.plane, relay.url), "history", "", patience=0.2) == []
        relay.holding = False


def test_the_agents_commands_act_as_another_user_too(site, tmp_path):
    site.add("gpu-1", "True")
    command = [own_command("gpuwarden-agent"), "validate", "--node-name=gpu-1", f"--output-dir={tmp_path}"]
    flags = ["--kubeconfig", site.plane.kubeconfig, "--as=ann", "--request-timeout=30s"]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as child:
        try:
            assert any("ann" in line and "is forbidden" in line for line in child.stderr)
        finally:
            child.kill()
