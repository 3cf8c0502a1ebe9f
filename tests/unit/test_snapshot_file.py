"""Reading a snapshot's file, and refusing a place to write one."""

import json
import tomllib
from pathlib import Path

import pytest

from dev.fleet_objects import operand_pod, waiting
from gpuconfig.settings.config import Config
from gpulabels import agent, controller, repair, rollout
from gpuwarden.evidence.known_messages import cause_of
from gpuwarden.evidence.log_lines import line_that_matters
from gpuwarden.evidence.masking import masked
from gpuwarden.objects.kinds import NODES, PODS
from gpuwarden.sources.snapshot.allow_list import AllowList
from gpuwarden.sources.snapshot.format import snapshot_in
from gpuwarden.sources.snapshot.replay import SnapshotSource
from tests.support.fleet import assert_one_line, changed, gpuwarden, kubectl_list
from tests.support.stack import bare_node, items_of

NODE = bare_node("a", offers={"nvidia.com/gpu": 8})
FROM_THE_LOG = {"terminationMessagePolicy": "FallbackToLogsOnError"}
# As the first release that had the command wrote it.
FIRST = {
    "kind": "GpuwardenSnapshot",
    "version": 1,
    "takenAt": "2026-06-01T12:00:00Z",
    "takenBy": "0.2.0",
    "holds": [],
    "operatorNamespace": None,
    "ownNamespace": None,
    "logs": None,
    "relabelled": {},
    "lists": [
        {"query": {"resource": "nodes"}, "items": [NODE]},
        {"query": {"resource": "pods"}, "failure": {"status": 403, "message": "pods is forbidden"}},
    ],
}


def run(*arguments, **changes):
    return gpuwarden(*arguments, "-f", "-", "-o", "json", stdin=json.dumps(FIRST | changes))


def test_version_1_opens_and_a_list_that_it_lacks_is_not_taken_for_empty():
    assert json.loads(run("status").stdout)["total"]["serving"] == 1
    gaps = json.loads(run("audit").stdout)["notChecked"]
    assert "the pods of other namespaces: pods is forbidden" in gaps
    assert "ClusterPolicy: the snapshot does not hold that" in gaps


@pytest.mark.parametrize(("seconds", "rules"), [(30, []), (3000, ["operand-missing"])])
def test_the_time_of_a_labels_write_counts(seconds, rules):
    key = "nvidia.com/gpu.deploy.driver"
    written = {"time": "2026-06-01T12:00:00Z", "fieldsV1": {"f:metadata": {"f:labels": {f"f:{key}": {}}}}}
    node = changed(
        bare_node(
            "a", {key: "true", "feature.node.kubernetes.io/pci-10de.present": "true"}, {"nvidia.com/gpu": 8}
        ),
        metadata={"fieldManagers": [written]},
    )
    policy = {"metadata": {"name": "policy"}, "status": {"namespace": "gpu-operator"}}
    lists = [
        {"query": {"resource": "nodes"}, "items": [node]},
        {"query": {"resource": "clusterpolicies.nvidia.com"}, "items": [policy]},
        {"query": {"resource": "pods"}},
    ]
    result = run("audit", lists=lists, takenAt=f"2026-06-01T12:{seconds // 60:02}:{seconds % 60:02}Z")
    assert [each["rule"] for each in items_of(result) if each["rule"] == "operand-missing"] == rules


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"version": 2, "lists": "another shape"}, "format version 2, and this release reads 1; upgrade"),
        ({"version": "1"}, "it has no valid version"),
        ({"takenAt": "9999-12-31T23:59:59Z"}, "it claims the year 9999"),
        ({"operatorNamespace": "a; reboot"}, "$.operatorNamespace"),
        ({"lists": [{"query": {"resource": "nodes"}, "items": [3]}]}, "$.lists[0].items[0]"),
        ({"lists": [{"query": {"resource": "nodes"}, "items": [{}]}]}, "a Node has no text in metadata.name"),
        ({"lists": []}, "the snapshot is damaged: it has no list of nodes"),
    ],
)
def test_a_later_or_damaged_one_is_refused(changes, words):
    assert_one_line(run("audit", **changes), words)


@pytest.mark.parametrize("order", [1, -1])
def test_it_cannot_be_mixed_with_other_input(order):
    text = "\n".join([json.dumps(FIRST), kubectl_list(NODE)][::order])
    assert_one_line(gpuwarden("audit", "-f", "-", stdin=text), "a snapshot must be the only input")


@pytest.mark.parametrize(
    ("name", "words"), [("", "Not a regular file"), ("absent/a.json", "No such file or directory")]
)
def test_a_bad_place_is_refused_before_any_cluster_is_asked(tmp_path, name, words):
    assert_one_line(gpuwarden("snapshot", "--output", tmp_path / name), words)


def test_each_of_our_annotations_on_a_node_is_kept_or_known_to_be_unread():
    modules = (agent, controller, repair, rollout)
    keys = {key for each in modules for name, key in vars(each).items() if name.endswith("_ANNOTATION")}
    node = changed(NODE, metadata={"annotations": dict.fromkeys(keys, '{"version":1,"gpus":[{"uuid":"G"}]}')})
    kept = AllowList(None, Config(), Config().writer_table).kept(NODES, node)["metadata"]["annotations"]
    assert keys - set(kept) == {"gpuwarden.dev/owned-labels", "nfd.node.kubernetes.io/feature-labels"}


@pytest.mark.parametrize(
    ("owner", "container", "reason", "with_logs", "is_kept"),
    [
        ("DaemonSet", FROM_THE_LOG, "Error", False, False),
        ("DaemonSet", {"terminationMessagePath": "/var/log/installer.log"}, "Error", False, False),
        ("DaemonSet", FROM_THE_LOG, "Error", True, True),
        ("Job", FROM_THE_LOG, "Error", True, False),
        ("DaemonSet", FROM_THE_LOG, "StartError", False, True),
        ("DaemonSet", {"terminationMessagePath": "/dev/termination-log"}, "Error", False, True),
    ],
)
def test_the_end_of_a_log_in_a_status_is_a_log(owner, container, reason, with_logs, is_kept):
    end = {"terminated": {"exitCode": 1, "reason": reason, "message": "one line\nthe last line"}}
    pod = operand_pod("driver", "a", main=waiting("CrashLoopBackOff", 9) | {"lastState": end})
    pod["metadata"]["ownerReferences"] = [{"kind": owner, "name": "its", "controller": True}]
    pod["spec"]["containers"][0] |= container
    kept = AllowList(None, Config(), Config().writer_table, with_logs=with_logs).kept(PODS, pod)
    assert ("the last line" in json.dumps(kept)) is is_kept


def test_a_saved_log_line_still_tells_its_cause():
    samples = tomllib.loads(Path(__file__).with_name("known_message_samples.toml").read_text())
    assert len(samples) > 50
    for name, sample in samples.items():
        line = line_that_matters(sample)
        log = {"namespace": "n", "pod": "p", "container": "c", "previous": False, "line": masked(line)}
        source = SnapshotSource(snapshot_in(FIRST | {"logs": [log]}))
        again = line_that_matters(source.log_tail("n", "p", "c", previous=False))
        assert (cause_of(again), masked(again).split()) == (cause_of(line), masked(line).split()), name
