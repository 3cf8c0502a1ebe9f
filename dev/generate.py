"""`make generate`: the chart's tables, CEL and version, and the reference pages.

With `--check` it writes nothing, and fails with the name of each file that is out of date.
"""

import json
import re
import sys
import tomllib
from pathlib import Path

from dev.cel.conditions import CONDITIONS
from dev.cel.pieces import Piece, as_template, as_variables
from dev.cel.repairs import PATCHES, VARIABLES
from dev.pages.chart_values import chart_values_page
from dev.pages.commands import commands_page
from dev.pages.known_messages import known_messages_page
from dev.pages.metrics import metrics_page
from dev.pages.rules import rules_page
from dev.tools import ROOT
from gpuconfig.outcomes import Outcome
from gpuconfig.rules import RULE_IDS, GuardRule, PolicyRule
from gpuconfig.settings.controller import ControllerSettings
from gpuconfig.settings.pools import UNSTEADY_KEYS
from gpuconfig.writers import ACCOUNTS, PAUSE_OF, Writer
from gpulabels.controller import QUARANTINE_TAINT, STARTUP_TAINT
from gpulabels.managers import Pause
from gpulabels.resources import OF_DEVICE_PLUGIN
from gpulabels.rollout import ROLLED_KEYS
from gpulabels.upgrade import STATES_BEFORE_UPGRADE

TABLES = ROOT / "charts" / "gpuwarden" / "tables.json"
MANIFEST = ROOT / "charts" / "gpuwarden" / "Chart.yaml"
CEL = ROOT / "charts" / "gpuwarden" / "templates" / "_generated.tpl"
REFERENCE = ROOT / "docs" / "reference"


def chart_tables() -> str:
    tables = {
        "generatedBy": "make generate",
        "accounts": ACCOUNTS,
        # A list, because the first writer that an account matches is the one.
        "managers": [{"writer": each, "pause": PAUSE_OF[each]} for each in Writer if each in PAUSE_OF],
        "ruleIds": RULE_IDS,
        "policyRuleIds": list(PolicyRule),
        "staleWriteRuleIds": [rule for rule in GuardRule if rule.outcome is Outcome.DENIED],
        "repairRuleIds": [rule for rule in GuardRule if rule.outcome is Outcome.REPAIRED],
        "features": list(ControllerSettings.model_fields),
        "taints": {"quarantine": QUARANTINE_TAINT, "startup": STARTUP_TAINT},
        "rolledLabels": ROLLED_KEYS,
        "unsteadyLabels": UNSTEADY_KEYS,
        "pauses": list(Pause),
        "gpuResources": OF_DEVICE_PLUGIN,
        "statesBeforeUpgrade": STATES_BEFORE_UPGRADE,
    }
    return json.dumps(tables, indent=2) + "\n"


def chart_cel() -> str:
    variables = Piece("repairVariables", "The repair policy's `variables`.", as_variables(VARIABLES))
    header = "{{/* Written by `make generate` from dev/cel/. Do not edit. */}}\n"
    return "\n".join([header, *map(as_template, (*CONDITIONS, variables, *PATCHES))])


def chart_manifest() -> str:
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    return re.sub("(?m)^(version|appVersion): .*", rf"\1: {version}", MANIFEST.read_text())


def generated_files() -> dict[Path, str]:
    return {
        TABLES: chart_tables(),
        CEL: chart_cel(),
        MANIFEST: chart_manifest(),
        REFERENCE / "chart-values.md": chart_values_page(),
        REFERENCE / "commands.md": commands_page(),
        REFERENCE / "known-messages.md": known_messages_page(),
        REFERENCE / "metrics.md": metrics_page(),
        REFERENCE / "rules.md": rules_page(),
    }


if __name__ == "__main__":
    files = generated_files()
    stale = [path for path, text in files.items() if not path.exists() or path.read_text() != text]
    if stale and "--check" in sys.argv:
        sys.exit(f"Run `make generate` for {', '.join(str(path.relative_to(ROOT)) for path in stale)}")
    for path in stale:
        path.write_text(files[path])
