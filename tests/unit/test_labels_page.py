"""docs/reference/labels.md has a row for each key, taint and condition in the source, and for no other."""

import re
import tomllib

from dev.chart import CHART
from dev.tools import ROOT
from gpuconfig.settings.controller import MODE_LABELS

PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]["find"]
# Not the audit log's keys, such as `guard.gpuwarden.dev/denied`, which are on no object.
KEY = r"(?<![\w.])gpuwarden\.dev/[\w.-]*\w"
# A taint, or a label under another's prefix.
OTHER_KEY = r"""["'](\w[\w-]*\.[\w.-]+/[\w.]*gpuwarden[\w.-]*)["']"""
CONDITION = r'(?m)^\w*CONDITION = "(GPU\w+)"'
KUBERNETES_LABELS = {"app.kubernetes.io/name", "app.kubernetes.io/component"}


def shipped_text():
    code = (path for package in PACKAGES["include"] for path in ROOT.glob(f"{package}/**/*.py"))
    chart = (path for path in CHART.rglob("*") if path.is_file())
    return "\n".join(path.read_text() for path in (*code, *chart))


def test_the_page_and_the_source_have_the_same():
    source = shipped_text()
    ours = {name for pattern in (KEY, OTHER_KEY, CONDITION) for name in re.findall(pattern, source)}
    first_cells = re.findall(r"(?m)^\| (.*?) \|", (ROOT / "docs/reference/labels.md").read_text())
    listed = {name for cell in first_cells for name in re.findall("`(.*?)`", cell)}
    assert listed - KUBERNETES_LABELS == ours | set(MODE_LABELS.values())
