"""The files that `audit -f` reads, as people save them."""

import json

import pytest
import yaml

from dev.operator_objects import manager_pod, node_pool
from kubeio.documents import load_documents
from tests.support.fleet import assert_one_line, found, gpuwarden, kubectl_list, node

FAULT = {"nvidia.com/gpu.deploy.dcgm": "no"}
A, B = node("a", FAULT | {"pool": "x"}), node("b", FAULT)
AS_YAML = yaml.safe_dump_all([A, B])
BARE = [{"metadata": each["metadata"]} for each in (A, B)]


def audit(data, *flags):
    return gpuwarden("audit", "-f", "-", "-o", "json", *flags, stdin=data)


@pytest.mark.parametrize(
    "data",
    [
        kubectl_list(A, B),
        kubectl_list(A) + "\n" + json.dumps(B),
        kubectl_list(A, B, A),
        json.dumps([A, B]),
        json.dumps({"kind": "NodeList", "items": BARE}),
        kubectl_list(A, B).encode("utf-8-sig"),
        kubectl_list(A, B).encode("utf-16"),
        AS_YAML,
        AS_YAML.encode("utf-16"),
        f"\ufeff# nodes\n---\n{AS_YAML}---\n".replace("\n", "\r\n").encode(),
        yaml.safe_dump(json.loads(kubectl_list(A, B))),
        f"// saved today\r\n{kubectl_list(A, B)} /* the\nend */",
        f"# a\n{json.dumps(A)}\n# b\n{json.dumps(B)}  # done",
        kubectl_list(A, B).replace('"items": [', '"items": [ // "two" of them').replace("    ", "\t"),
        AS_YAML.replace("status:", "spec: {taints: [{value: =}]}\nstatus:"),
    ],
    ids=range(15),
)
def test_forms(data):
    assert found(audit(data)) == {"deploy-near-miss": ("fault", ["a", "b"])}


def test_several_files(tmp_path):
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(A))
    assert found(audit(json.dumps(B), "-f", tmp_path / "a.yaml")) == {
        "deploy-near-miss": ("fault", ["a", "b"])
    }


def test_a_kind_that_is_not_read_is_named():
    report = json.loads(audit(kubectl_list(A, B | {"kind": "node"}, {"kind": "Pod"})).stdout)
    assert report["notChecked"][0] == "objects of the kinds node: no rule reads them"


def test_the_empty_list_of_a_kubectl_that_failed_is_no_clean_fleet():
    assert_one_line(audit(kubectl_list()), "only an empty list")


def test_a_selector_that_matches_nothing_says_so():
    result = gpuwarden("audit", "-f", "-", "-l", "pool=typo", stdin=AS_YAML)
    assert_one_line(result, "no GPU node matches the selector pool=typo")


def test_two_templates_of_one_name_are_both_checked(tmp_path):
    (tmp_path / "staging.json").write_text(json.dumps(node_pool("gpus", FAULT)))
    result = audit(
        json.dumps(node_pool("gpus", {})), "-f", tmp_path / "staging.json", "-f", tmp_path / "staging.json"
    )
    assert (json.loads(result.stdout)["checked"]["nodePools"], found(result)) == (
        2,
        {"deploy-near-miss": ("fault", ["gpus"])},
    )


def test_an_object_of_another_api_group_is_named():
    report = json.loads(
        audit(kubectl_list(A, node_pool("p", FAULT) | {"apiVersion": "karpenter.io/v1"})).stdout
    )
    assert "NodePool of karpenter.io/v1" in report["notChecked"][0]


def test_a_first_page_is_not_taken_for_the_whole():
    first = json.dumps({"kind": "NodeList", "metadata": {"continue": "next"}, "items": [A]})
    assert "only the first page" in json.loads(audit(first).stdout)["notChecked"][0]
    assert "first page" not in audit(first + json.dumps({"kind": "NodeList", "items": [B]})).stdout


def test_a_manager_that_may_be_on_the_next_page_is_not_gone():
    page = {"kind": "PodList", "metadata": {"continue": "next"}, "items": [manager_pod("nvidia-driver", "b")]}
    paused = node("a", {"nvidia.com/gpu.deploy.dcgm": "paused-for-driver-upgrade"})
    assert found(audit(json.dumps(paused) + json.dumps(page))) == {"pause-owner-unknown": ("warning", ["a"])}


@pytest.mark.parametrize(
    ("selector", "names"),
    [
        ("pool=x", ["a"]),
        ("pool!=x", ["b"]),
        ("pool", ["a"]),
        ("!pool", ["b"]),
        ("pool in (x, y),nvidia.com/gpu.present==true", ["a"]),
        ("pool notin (x,y)", ["b"]),
    ],
)
def test_selectors(selector, names):
    assert found(audit(AS_YAML, "-l", selector)) == {"deploy-near-miss": ("fault", names)}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("", "<stdin>: empty"),
        ("NAME   STATUS\ngpu-1  Ready\n", "no Kubernetes object"),
        (kubectl_list(A)[:-40], "neither JSON nor YAML: line"),
        ('{"kind": "Pod"}', "holds no Node or NodePool, only Pod"),
        ('{"kind": "PodList", "items": []}', "holds no Node or NodePool"),
        ('{"kind": "List", "items": 3}', "are no list"),
        ('{"kind": "Node"}', "metadata.name"),
        (yaml.safe_dump(node_pool("p", {"nvidia.com/cc.mode": True})), "nvidia.com/cc.mode is not text"),
        ("kind: Node\nkind: Node", 'line 2: the key "kind" appears twice'),
        ("[" * 100_000, "nested too deeply"),
        ("a: " + "[" * 100_000, "nest"),
        (b"\x89PNG\x00\xff", "not UTF-8"),
    ],
    ids=range(12),
)
def test_what_is_no_node_list_gives_one_line(data, words):
    assert_one_line(audit(data), words)


def test_yaml_past_its_limit_is_refused_unparsed():
    assert_one_line(audit(b"a" * (128 * 2**20 + 1)), "limit of 128 MiB for YAML")


def test_other_failures_give_one_line(tmp_path):
    assert_one_line(gpuwarden("audit", "-f", tmp_path / "none"), "none: No such file")
    assert_one_line(gpuwarden("audit", "-f", tmp_path), "Is a directory")
    assert_one_line(audit(AS_YAML, "--operator-namespace", "GPU/operator"), "is no valid name")
    assert_one_line(audit(AS_YAML, "-l", "pool in x"), "no label selector")
    assert_one_line(gpuwarden("explain", "c", "-f", "-", stdin=AS_YAML), 'there is no node "c"')
    for command in (["audit"], ["explain", "a"], ["unpause", "a"]):
        assert_one_line(gpuwarden(*command), "no kubeconfig")


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
def test_unwanted_lists_are_dropped(dump):
    data = dump({"status": {"images": [1], "phase": "x"}, "data": {"images": "a config"}}).encode()
    assert load_documents(data, unwanted=["images"]) == [
        {"status": {"phase": "x"}, "data": {"images": "a config"}}
    ]


def test_what_looks_like_a_comment_in_json_text_stays():
    data = b'// first\n{"id": "aws:///i-1 # \\" /* x */\\\\", /* second */ "n": 1}'
    assert load_documents(data) == [{"id": 'aws:///i-1 # " /* x */\\', "n": 1}]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("lines", [["# why", "trial: true"], ["// why", '{"trial": true}']])
def test_a_comment_ends_with_its_line(lines, line_end):
    assert load_documents(line_end.join(lines).encode()) == [{"trial": True}]


def test_a_label_without_a_value_is_an_empty_one():
    result = audit(yaml.safe_dump(node_pool("p", {"nvidia.com/mig.config": None} | FAULT)))
    assert found(result) == {"deploy-near-miss": ("fault", ["p"])}
