import json

import pytest
import yaml
from click.testing import CliRunner

from dev.reviews import account_user, node_review
from dev.tools import ROOT
from gpuwarden.cli import main

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
STALE = node_review(account_user("gpu-operator"), {PLUGIN: "false"}, {PLUGIN: "true"})


def check(data, *flags):
    return CliRunner().invoke(main, ["check", "-f", "-", *flags], input=data)


@pytest.mark.parametrize(
    "text",
    [json.dumps(STALE), "\ufeff# saved\r\n" + yaml.safe_dump(STALE).replace("\n", "\r\n")],
    ids=["json", "yaml"],
)
def test_a_denial_is_exit_1(tmp_path, text):
    (tmp_path / "review").write_bytes(text.encode())
    result = CliRunner().invoke(main, ["check", "-f", str(tmp_path / "review")])
    assert result.exit_code == 1
    assert result.stdout.startswith("denied: Node gpu-1, written by system:serviceaccount:gpu-operator:")
    assert f'[operator-stale-overwrite] {PLUGIN} is "false"' in result.stdout


def test_a_repair_as_json():
    review = node_review(account_user("nvidia-driver"), {PLUGIN: "false"}, {PLUGIN: "true"})
    result = check(json.dumps(review), "-o", "json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["allowed"], report["outcome"]) == (0, True, "repaired")
    assert report["patch"] == [
        {"op": "add", "path": "/metadata/labels/nvidia.com~1gpu.deploy.device-plugin", "value": "false"}
    ]


def test_it_follows_the_config(tmp_path):
    (tmp_path / "config").write_text("trial: true")
    result = check(json.dumps(STALE), "--config", str(tmp_path / "config"))
    assert result.exit_code == 0
    assert "would be denied" in result.stdout


@pytest.mark.parametrize(
    ("data", "cause"), [("", "empty"), ('{"kind": "Node"}', "not an AdmissionReview"), ("{]", "neither JSON")]
)
def test_what_is_no_review_is_exit_2_and_one_line(data, cause):
    result = check(data)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr


def test_a_value_cannot_drive_the_terminal():
    review = node_review(account_user("gpu-operator"), {PLUGIN: "false"}, {PLUGIN: "\x1b]0;x\x07\nallowed"})
    assert '"\\x1b]0;x\\x07\\nallowed"' in check(json.dumps(review)).stdout


def test_the_example_in_the_docs_is_denied():
    result = CliRunner().invoke(main, ["check", "-f", str(ROOT / "docs/examples/stale-write.yaml")])
    assert (result.exit_code, result.stdout.split(":")[0]) == (1, "denied")
