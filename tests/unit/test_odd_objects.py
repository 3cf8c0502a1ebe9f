"""One odd object costs only itself. The commands run under a cap on memory."""

import json
import resource
import subprocess

import pytest

from dev.fleet_objects import serving_node
from dev.operand_pods import device_plugin_pod
from dev.operator_objects import cluster_policy, config_map
from dev.tools import own_command
from tests.support.fleet import findings, gpuwarden, kubectl_list, saved_audit

LONG = "x" * 8000
ALIASES = f"a: &a {LONG}\nb: &b [{'*a,' * 400}]\nc: &c [{'*b,' * 400}]\n"
MERGES = "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
NODE = "apiVersion: v1\nkind: Node\nmetadata: {name: gpu-1, labels: {nvidia.com/gpu.present: 'true'}}\n"
POOL = "apiVersion: karpenter.sh/v1\nkind: NodePool\nmetadata: {name: pool}\n"


def capped(command, text):
    return subprocess.run(
        [own_command("gpuwarden"), command, "-f", "-"],
        input=text,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (600 * 2**20, 600 * 2**20)),
    )


@pytest.mark.parametrize(
    "text",
    [
        ALIASES + "mig-configs: {x: [{device-filter: *c}]}",
        MERGES + "mig-configs: {}",
        "mig-configs: &a {x: [" + "{<<: *a}," * 3300 + "]," + "".join(f"k{n}: 1," for n in range(6000)) + "}",
        'mig-configs: !!int ""',
        "mig-configs: {? 0x" + "f" * 5000 + " : []}",
        "mig-configs: {x: [{device-filter: " + "[" * 900 + "]" * 900 + "}]}",
    ],
    ids=["aliases", "merges", "own-anchor", "empty-int", "long-number", "deep"],
)
def test_a_config_map_that_nothing_refers_to_changes_nothing(text):
    result = capped("status", kubectl_list(serving_node("gpu-1"), config_map("odd", {"config.yaml": text})))
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("1 of 1 GPU node serving")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (POOL + ALIASES + "spec: {x: *c}", "its aliases expand to more than the limit of 64 MiB"),
        (POOL + "spec: &s {x: [*s, *s]}", "an anchor holds one of its own aliases"),
        ("[" * 900 + "]" * 900, "nested too deeply"),
        (NODE + 'spec: !!int ""', "a value does not fit its YAML tag"),
    ],
    ids=["aliases", "circle", "deep", "empty-int"],
)
def test_an_odd_file_is_refused_in_one_line(text, cause):
    result = capped("audit", text)
    assert result.returncode == 2 and result.stderr.count("\n") == 1 and cause in result.stderr


def test_nested_merge_keys_are_no_duplicates():
    anchors = "x: {deep: {a: &a {k: 1}, b: &b {<<: *a, k: 2}}}\ny: {<<: *b, k: 3}\n"
    result = gpuwarden("audit", "-f", "-", "-o", "json", stdin=NODE + anchors)
    assert json.loads(result.stdout)["checked"]["nodes"] == 1


def test_of_two_equal_keys_in_a_mig_list_the_last_counts():
    layouts = "mig-configs:\n  ours: [{mig-enabled: true}]\n  ours: [{devices: all, mig-enabled: false}]\n"
    labels = {"nvidia.com/mig.config": "ours", "nvidia.com/gpu.deploy.mig-manager": "true"}
    policy = cluster_policy({"migManager": {"config": {"name": "layouts"}}})
    assert (
        findings(serving_node("gpu-1", labels), policy, config_map("layouts", {"config.yaml": layouts})) == []
    )


def test_one_fast_clock_does_not_age_the_other_nodes():
    def node(name, now, offers=None):
        built = serving_node(name, offers=offers)
        built["metadata"]["creationTimestamp"] = "2026-03-01T11:55:00Z"
        built["status"]["conditions"] = [
            {"type": kind, "status": "True", "lastHeartbeatTime": now} for kind in ("Ready", "GPUHealthy")
        ]
        return built

    noon = "2026-03-01T12:00:00Z"
    assert findings(node("new", noon, {}), node("old", noon), node("fast", "2026-03-01T14:00:00Z")) == []


def test_with_nothing_installed_no_pod_has_missed_an_injection():
    pod = device_plugin_pod() | {"kind": "Pod", "metadata": {"name": "plugin", "namespace": "gpu-operator"}}
    report = json.loads(saved_audit(serving_node("gpu-1"), pod).stdout)
    assert [each["rule"] for each in report["findings"] if "injection" in each["rule"]] == []
    assert "missed injections: no gpuwarden webhook was found" in report["notChecked"]
