"""The packaged chart, and the workflows that publish it."""

import os
import re
import subprocess

import click
import pytest
import yaml
from click.testing import CliRunner

from dev.release import VERSION, main, package_chart
from dev.tools import ROOT, installed, tool

WORKFLOWS = ROOT / ".github" / "workflows"


def template(chart):
    return subprocess.run([tool("helm"), "template", "gpuwarden", chart], capture_output=True, text=True)


def test_a_published_chart_runs_the_published_image(tmp_path):
    done = template(package_chart(tmp_path, "registry.example.com/team/gpuwarden"))
    images = set(re.findall(r"""\bimage: ["']?([\w./:-]+)""", done.stdout))
    assert images == {f"registry.example.com/team/gpuwarden:{VERSION}"}


def test_a_chart_without_an_image_asks_for_one(tmp_path):
    assert "image.repository is required" in template(package_chart(tmp_path)).stderr


def test_an_image_with_a_tag_is_refused(tmp_path):
    with pytest.raises(click.ClickException, match=r"image.repository"):
        package_chart(tmp_path, "registry.example.com/gpuwarden:1")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("tag", ["v0.0.1", VERSION, f"v{VERSION}-rc1"])
def test_a_tag_must_be_the_version(tag):
    result = CliRunner().invoke(main, ["--tag", tag])
    assert result.exit_code == 1
    assert f"the tag is {tag}, but the version in pyproject.toml needs v{VERSION}" in result.output


def test_the_workflows_pass_actionlint():
    # With shellcheck on its path, it checks the scripts too.
    tools = installed("actionlint", "actionlint", "shellcheck")
    done = subprocess.run(
        [tools / "actionlint", *WORKFLOWS.iterdir()],
        env=os.environ | {"PATH": f"{tools}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_only_the_jobs_after_the_tests_may_write():
    jobs = yaml.safe_load((WORKFLOWS / "release.yaml").read_text())["jobs"]
    assert {name: (job.get("needs"), job["permissions"]) for name, job in jobs.items()} == {
        "build": (None, {"contents": "read"}),
        "test": ("build", {"contents": "read"}),
        "registry": ("test", {"contents": "read", "packages": "write"}),
        "release": ("registry", {"contents": "write"}),
    }
