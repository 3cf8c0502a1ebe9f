"""One version, in pyproject.toml. Under the last release's, a node would keep that release's cached image."""

import re
import tomllib

import yaml

from dev import released
from dev.chart import CHART
from dev.tools import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
VERSION = PROJECT["version"]


def test_it_is_later_than_the_last_releases():
    ours, last = ([int(part) for part in each.split(".")] for each in (VERSION, released.VERSION))
    assert ours > last, "raise `version` in pyproject.toml, and run `make generate`"


def test_the_chart_has_it():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (VERSION, VERSION), "run `make generate`"


def test_the_changelog_opens_with_it_and_the_docs_build_its_image():
    assert re.search("^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == VERSION
    install = (ROOT / "docs/guides/install.md").read_text()
    assert re.findall(r"--tag \S+/gpuwarden:(\S+)", install) == [VERSION]


def test_nvidias_bindings_are_held_to_one_major_release():
    assert "nvidia-ml-py>=13,<14" in PROJECT["dependencies"]
