"""`gpuwarden snapshot`, and the fleet's commands on its file, beside the same commands on the cluster."""

import json
import re
import stat

import pytest

from dev.control_plane import NODES as NODES_PATH
from dev.control_plane import RBAC
from dev.operator_objects import existing
from dev.processes import wait_until
from gpuwarden.sources.cluster import ClusterSource
from tests.support.fleet import assert_one_line, changed, gpuwarden
from tests.support.log_kubelet import log_kubelet
from tests.support.pod_admission import namespace
from tests.support.snapshots import compared, holding, results, stopped_clock
from tests.support.stack import bare_node
from tests.support.troubled_fleet import LOGS, NODES, OPERATOR, troubled_fleet

COMMANDS = ("status", "status --by pool", "audit", "audit -l pool=a", *(f"explain {name}" for name in NODES))
READ_NODES = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list"]}


@pytest.fixture(scope="module")
def kubelet(own_plane):
    with log_kubelet(own_plane) as serving:
        serving.logs |= LOGS
        yield serving


@pytest.fixture(scope="module")
def cluster(own_plane, kubelet):
    namespace(own_plane, {"gpuwarden.dev/preflight": "enabled"}, "opted-in")
    has_dra = own_plane.admin.find("/apis/resource.k8s.io/v1") is not None
    with holding(own_plane, troubled_fleet(kubelet.status, has_dra)):
        secret = {"metadata": {"name": "ngc"}, "stringData": {"key": "SECRET-itself"}}
        own_plane.admin.create(f"/api/v1/namespaces/{OPERATOR}/secrets", secret)
        yield own_plane


@pytest.fixture
def file(tmp_path):
    return tmp_path / "snapshot.json"


def take(cluster, file, *flags):
    with stopped_clock(2):
        return gpuwarden("snapshot", "--output", file, *flags, kubeconfig=cluster.kubeconfig)


def items(report, rule):
    return {
        each["name"]: each for group in report["findings"] if group["rule"] == rule for each in group["items"]
    }


def test_every_command_says_the_same_of_the_snapshot(cluster, file):
    said = compared(cluster.kubeconfig, file, COMMANDS)
    audit = said["audit"]
    rules = """
        cdi-unsupported closure-unattended config-invalid config-not-applied deploy-near-miss
        gpu-pods-cannot-start gpu-unhealthy gpus-lost-on-reload injection-missed monitor-alarm operand-broken
        operand-missing pause-abandoned plugin-config-ignored preflight-waiting startup-taint-returns
        taint-not-tolerated unknown-config upgrade-stalled gpu-to-replace
    """
    assert {group["rule"] for group in audit["findings"]} >= set(rules.split())
    assert list(items(audit, "injection-outdated")) == ["gpu-operator/outdated-vgpu"]
    assert said["explain failed"]["failure"]["podsHit"][0]["owner"] == {"kind": "JobSet", "name": "llama"}
    # The audit reads one log for the two alike nodes, and `explain` reads each node's own.
    for name in ("no-driver", "no-driver-too"):
        assert f'log of main in driver-{name}"' in json.dumps(said[f"explain {name}"])


def test_a_snapshot_is_judged_as_of_when_it_was_taken(cluster, file):
    fresh, older = (compared(cluster.kubeconfig, file, ["audit"], hours=each)["audit"] for each in (0, 0.5))
    assert list(items(fresh, "gpu-pods-cannot-start")) == ["team/unhooked-shared"]
    assert list(items(older, "gpu-pods-cannot-start")) == ["team/stuck-mig", "team/unhooked-shared"]
    assert list(items(older, "gpu-pods-rejected")) == ["rejecting"]


def test_without_logs_none_is_read_and_it_equals_no_logs(cluster, kubelet, file):
    kubelet.asked.clear()
    compared(cluster.kubeconfig, file, ("audit", "explain no-driver"), with_logs=False)
    assert (kubelet.asked, json.loads(file.read_text())["logs"]) == ([], None)
    assert "Could not resolve" not in file.read_text()


def test_no_planted_secret_reaches_the_file(cluster, file):
    stored = cluster.run(
        "kubectl", "get", "nodes,pods,cm,ds,deploy,events,clusterpolicies", "-A", "-o", "json"
    )
    assert len(set(re.findall(r"SECRET[\w-]+", stored))) > 30
    take(cluster, file, "--logs")
    assert re.findall(r"SECRET[\w-]*|secret-reference|last-applied|Sfailed-3", file.read_text()) == []
    assert "https://bot:***@mirror.example" in file.read_text()


def test_it_says_what_it_holds_and_only_its_owner_can_read_it(cluster, file):
    file.write_text("an older one")
    file.chmod(0o644)
    first, *lines = take(cluster, file, "--logs").stdout.splitlines()
    saved = json.loads(file.read_text())
    assert first.startswith(f"Saved {file} (")
    assert lines == [f"- {each}" for each in saved["holds"]]
    assert "nodes: 13," in lines[0] and "- Lines from the logs of the GPU stack, masked: 2." in lines
    assert (saved["kind"], saved["version"]) == ("GpuwardenSnapshot", 1)
    assert (stat.S_IMODE(file.stat().st_mode), list(file.parent.iterdir())) == (0o600, [file])


def test_a_reader_of_nodes_alone_has_the_same_gaps(cluster, file):
    kubeconfig = cluster.service_account("default", "nodes-only", [READ_NODES])
    said = compared(kubeconfig, file, ("status", "audit", "explain failed", "explain no-driver"))
    assert any("cannot list resource" in each for each in said["audit"]["notChecked"])
    assert any(each.startswith("The errors from reading ") for each in json.loads(file.read_text())["holds"])


def test_a_reader_of_one_namespace_has_the_same_gaps_and_need_not_repeat_the_flags(cluster, file):
    kubeconfig = cluster.service_account("default", "operators", [READ_NODES])
    rules = [
        {
            "apiGroups": ["", "apps"],
            "resources": ["pods", "serviceaccounts", "daemonsets"],
            "verbs": ["list"],
        },
        {
            "apiGroups": [""],
            "resources": ["configmaps"],
            "verbs": ["list"],
            "resourceNames": ["default-mig-parted-config"],
        },
    ]
    roles = f"{RBAC}/namespaces/{OPERATOR}"
    cluster.admin.create(f"{roles}/roles", {"metadata": {"name": "look"}, "rules": rules})
    cluster.run(
        "kubectl",
        "create",
        "rolebinding",
        "look",
        "-n",
        OPERATOR,
        "--role=look",
        "--serviceaccount=default:operators",
    )
    flags = ("--operator-namespace", OPERATOR, "--namespace", "elsewhere")
    wait_until(
        lambda: "crash-looping" in gpuwarden("audit", *flags, kubeconfig=kubeconfig).stdout,
        "the role to count",
    )
    said = compared(kubeconfig, file, ("audit", "explain failed", "explain mig", "explain no-driver"), *flags)
    assert "no-driver" in items(said["audit"], "operand-broken")
    gaps = {each.partition(":")[0] for each in said["audit"]["notChecked"]}
    assert gaps >= {"the pods of other namespaces", "the logs of some failing containers"}


def test_a_large_fleet_is_the_same_and_explain_names_what_was_left_out(cluster, file, monkeypatch):
    more = [bare_node(f"n{number}", offers={"nvidia.com/gpu": 8}) for number in range(20)]
    with holding(cluster, more):
        compared(cluster.kubeconfig, file, ("status", "audit", "explain n7", "explain rejecting"))
        monkeypatch.setattr("gpuwarden.sources.snapshot.recording.MOST_NODES_EXPLAINED", 1)
        compared(cluster.kubeconfig, file, ("audit", "explain failed", "explain n7"))
    assert "Of 32 nodes, only what the whole fleet needs" in file.read_text()
    assert "the snapshot does not hold that" in gpuwarden("explain", "no-driver-too", "-f", file).stdout


def test_a_pause_that_is_lifted_during_the_read_is_not_called_abandoned(cluster, file, monkeypatch):
    key, read = "nvidia.com/gpu.deploy.dcgm", ClusterSource.items

    def pause_rules():
        _, report = results(["explain paused"], "-f", file)["explain paused"]
        return [each["rule"] for each in report["findings"] if "pause" in each["rule"]]

    def lifting(self, resource, *arguments, **selectors):
        if resource.kind == "Pod":
            cluster.set_labels("paused", {key: "true"})
        return read(self, resource, *arguments, **selectors)

    take(cluster, file)
    before = pause_rules()
    monkeypatch.setattr(ClusterSource, "items", lifting)
    try:
        take(cluster, file)
    finally:
        cluster.set_labels("paused", {key: "paused-for-mig-change"})
    assert (before, pause_rules()) == (["pause-abandoned"], [])


def test_who_wrote_a_label_and_when_is_kept(cluster, file):
    node = changed(bare_node("fresh", {"nvidia.com/gpu.deploy.driver": "true"}), spec={"unschedulable": True})
    with existing(cluster, NODES_PATH, node):
        take(cluster, file)
    [line] = (each for each in file.read_text().splitlines() if '"name":"fresh"' in each)
    [entry] = json.loads(line.rstrip(","))["metadata"]["fieldManagers"]
    assert entry["fieldsV1"] == {
        "f:metadata": {"f:labels": {"f:nvidia.com/gpu.deploy.driver": {}}},
        "f:spec": {"f:unschedulable": {}},
    }


def test_explain_refuses_a_pod_and_an_unknown_node(cluster, file):
    take(cluster, file)
    assert_one_line(gpuwarden("explain", "pod/waiter", "-f", file), "a snapshot holds too little of a pod")
    assert_one_line(gpuwarden("explain", "nowhere", "-f", file), 'there is no node "nowhere"')


def test_a_failure_leaves_the_older_file_and_nothing_else(cluster, file, monkeypatch):
    file.write_text("an older one")
    nobody = cluster.service_account("default", "nobody", [])
    assert_one_line(gpuwarden("snapshot", "--output", file, kubeconfig=nobody), "nodes is forbidden")
    monkeypatch.setattr("gpuwarden.sources.snapshot.saving.MAX_FILE_BYTES", 10_000)
    assert_one_line(take(cluster, file), "MiB that -f reads")
    assert (file.read_text(), list(file.parent.iterdir())) == ("an older one", [file])
