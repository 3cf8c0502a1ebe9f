import socket
import time
from contextlib import suppress

import pytest
import yaml

from dev.agent import LocalAgent, agent_account
from dev.nvml import GPU_IS_LOST, h100s
from dev.pod_parts import unshared
from dev.processes import free_port
from dev.tools import ROOT
from dev.verdicts import answering, verdict, with_silent_dns
from kubeio.errors import ApiError
from tests.support.children import children_run_first
from tests.support.operands import AGENT, PATIENT_PREFLIGHT, Launcher, needs_namespaces

LOST = "GPU 3 (GPU-1f2e) has fallen off the bus"


class JobPod(Launcher):
    def preflight(self, url, wrap=list, **env):
        self.termination_log = self.folder / "termination-log"
        self.termination_log.touch()
        settings = {
            "GPUWARDEN_AGENT_URL": url,
            "NODE_NAME": "gpu-1",
            "GPUWARDEN_TERMINATION_LOG": str(self.termination_log),
        }
        return self.launch(wrap([AGENT, "preflight"]), settings | env)

    def assert_warned(self, process, cause):
        assert process.exit_code() == 0
        last = process.entries()[-1]
        assert last["level"] == "warning" and cause in last["message"]
        assert self.termination_log.read_text() == last["message"]


@pytest.fixture
def pod_with_real_limit(tmp_path):
    with JobPod(tmp_path) as pod:
        yield pod


@pytest.fixture
def pod(pod_with_real_limit):
    with children_run_first(PATIENT_PREFLIGHT):
        yield pod_with_real_limit


def test_healthy_passes_without_a_proxy_or_a_heavy_import(pod):
    with answering(verdict("healthy", "8 GPUs")) as url:
        proxy = f"http://127.0.0.1:{free_port()}"
        process = pod.preflight(url + "/", http_proxy=proxy, no_proxy="", PYTHONPROFILEIMPORTTIME="1")
        assert process.exit_code() == 0
    assert [entry["level"] for entry in process.entries()] == ["info"]
    assert pod.termination_log.read_text() == ""
    imported = {line.rpartition("|")[2].strip() for line in process.output().splitlines()}
    assert "click" in imported
    assert not imported & {"kubernetes", "urllib3", "flask", "pydantic", "rich", "pynvml"}


def test_a_failure_exits_42_and_names_the_gpu(pod):
    with answering(verdict("failed", LOST)) as url:
        assert pod.preflight(url).exit_code() == 42
    assert pod.termination_log.read_text() == (
        f"a GPU of gpu-1 has failed: {LOST}. Your job is not to blame, and none of it has run. Run it "
        "again: a Job whose podFailurePolicy ignores exit code 42 does that without using a retry. Tell your "
        "cluster's administrator which node it is."
    )


def test_a_check_that_waits_tells_the_pods_owner_what_to_do(pod):
    with answering(verdict("failed", LOST)) as url:
        process = pod.preflight(url, GPUWARDEN_FAILURE_WAIT_SECONDS="1")
        assert process.exit_code() == 42
    assert (
        "Your job is not to blame, and none of it has run. This pod waits, and starts by itself when the "
        "failure clears, or fails with exit code 42 after 1 s. To try another node, delete the pod"
    ) in process.output()


def test_a_long_message_keeps_its_start_and_stays_text(pod):
    with answering(verdict("failed", "GPU 0\x1b[2J\n" + "é" * 5000)) as url:
        assert pod.preflight(url).exit_code() == 42
    assert pod.termination_log.read_text().startswith(r"a GPU of gpu-1 has failed: GPU 0\x1b[2J\né")
    assert pod.termination_log.read_text().endswith("which node it is.")
    assert pod.termination_log.stat().st_size <= 1024


def test_the_exit_code_does_not_depend_on_the_termination_log(pod):
    with answering(verdict("failed", LOST)) as url:
        assert pod.preflight(url, GPUWARDEN_TERMINATION_LOG=str(pod.folder)).exit_code() == 42


@needs_namespaces
def test_the_message_goes_where_the_kubelet_looks(pod):
    script = 'mount -t tmpfs none /dev && : > /dev/termination-log && "$@"; cp /dev/termination-log "$0"'
    with answering(verdict("failed", LOST)) as url:
        process = pod.preflight(
            url,
            wrap=lambda command: unshared(["sh", "-c", script, pod.folder / "copy", *command]),
            GPUWARDEN_TERMINATION_LOG="",
        )
        assert process.exit_code() == 0
    assert LOST in (pod.folder / "copy").read_text()


@pytest.mark.parametrize(("then", "code"), [("healthy", 0), ("failed", 42)])
def test_not_ready_is_waited_out(pod, then, code):
    with answering(verdict("not-ready", "no driver yet", ageSeconds=None), verdict(then)) as url:
        process = pod.preflight(url)
        assert process.exit_code() == code
    waiting, last = process.entries()
    assert "no driver yet" in waiting["message"]
    assert last["level"] != "warning"


def test_not_ready_passes_with_a_warning_at_the_limit(pod):
    with answering(verdict("not-ready", "no driver yet")) as url:
        pod.assert_warned(
            pod.preflight(url, GPUWARDEN_WAIT_SECONDS="0.2"), "not ready after 0.2 s (no driver yet)"
        )


def test_sigterm_ends_the_wait_and_is_no_pass(pod):
    with answering(verdict("not-ready")) as url:
        process = pod.preflight(url)
        process.logged("waiting")
        process.popen.terminate()
        assert process.exit_code() == 143


@pytest.mark.parametrize(
    ("path", "answer", "cause"),
    [
        ("", verdict("failed", LOST, ageSeconds=600), f"600 s old ({LOST})"),
        ("", verdict("failed", LOST, node="gpu-2"), "the agent of gpu-2 answered"),
        ("", b"<html>", "not a verdict"),
        ("/elsewhere", verdict("failed", LOST), "answered 404"),
    ],
    ids=["old", "another node", "no verdict", "404"],
)
def test_an_answer_that_cannot_be_trusted_passes_with_a_warning(pod, path, answer, cause):
    with answering(answer) as url:
        pod.assert_warned(pod.preflight(url + path), cause)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://127.0.0.1:{port}", "Connection refused"),
        ("127.0.0.1:{port}", "is not an http:// URL"),
        ("http://127.0.0.1:port", "cannot reach the agent"),
    ],
)
def test_an_unreachable_agent_passes_with_a_warning(pod, url, cause):
    pod.assert_warned(pod.preflight(url.format(port=free_port())), cause)


def test_an_answer_that_trickles_for_ever_is_not_waited_for(pod_with_real_limit):
    pod = pod_with_real_limit
    with socket.create_server(("127.0.0.1", 0)) as server:
        process = pod.preflight(f"http://127.0.0.1:{server.getsockname()[1]}")
        with server.accept()[0] as connection, suppress(ConnectionError):
            while process.popen.poll() is None:
                connection.send(b"H")
                time.sleep(0.1)
    pod.assert_warned(process, "within 2 s")


@needs_namespaces
def test_a_name_lookup_that_hangs_is_not_waited_for(pod_with_real_limit):
    pod = pod_with_real_limit
    process = pod.preflight("", wrap=lambda command: with_silent_dns(command, pod.folder))
    pod.assert_warned(process, "no answer from http://gpuwarden-agent.gpuwarden.svc:9440 within 2 s")


def test_the_documented_job_is_valid_and_could_not_name_the_injected_container(plane):
    job = yaml.safe_load(
        (ROOT / "docs/how-it-works/preflight.md").read_text().split("```yaml")[1].split("```")[0]
    )
    jobs, dry_run = "/apis/batch/v1/namespaces/default/jobs", {"dryRun": "All", "fieldValidation": "Strict"}
    [rule] = plane.admin.create(jobs, job, dry_run)["spec"]["podFailurePolicy"]["rules"]
    assert rule["onExitCodes"]["values"] == [42]
    job["spec"]["podFailurePolicy"]["rules"][0]["onExitCodes"]["containerName"] = "gpuwarden-preflight"
    with pytest.raises(ApiError, match="containerName"):
        plane.admin.create(jobs, job, dry_run)


def test_it_follows_the_real_agent(plane, pod, tmp_path):
    def preflight():
        return pod.preflight(agent.url, NODE_NAME=agent.node_name, GPUWARDEN_WAIT_SECONDS="600")

    gpus = h100s(4)
    with LocalAgent(plane, agent_account(plane), tmp_path) as agent:
        agent.start("--interval=0.5")
        early = preflight()
        early.logged("waiting for the GPUs")
        agent.nvml.write(gpus)
        assert early.exit_code() == 0
        assert "the GPUs are healthy" in early.entries()[-1]["message"]

        gpus[3].handle = GPU_IS_LOST
        agent.nvml.write(gpus)
        agent.wait_for("False")
        assert preflight().exit_code() == 42
        message = pod.termination_log.read_text()
        assert agent.node_name in message and "GPU 3" in message and "lost" in message.lower()

        agent.stop()
        pod.assert_warned(preflight(), "cannot reach the agent")
