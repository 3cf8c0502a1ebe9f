"""What docs/reference/metrics.md says, to compare with a real process."""

import re

from dev.tools import ROOT


def documented_metrics(component):
    page = (ROOT / "docs/reference/metrics.md").read_text()
    section = page.partition(f"\n## The {component}\n")[2].partition("\n## ")[0]
    return set(re.findall(r"^\| `(gpuwarden_\w+)`", section, re.MULTILINE))
