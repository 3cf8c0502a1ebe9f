"""Writes the tables that the chart shares with the Python rules: `make generate`."""

import json

from dev.tools import ROOT
from gpulabels.upgrade import STATES_BEFORE_UPGRADE
from webhook.outcomes import Outcome
from webhook.rules import RULE_IDS, GuardRule, PolicyRule
from webhook.writers import ACCOUNTS

TABLES = ROOT / "charts" / "gpuwarden" / "tables.json"


def chart_tables() -> str:
    tables = {
        "generatedBy": "make generate",
        "accounts": ACCOUNTS,
        "ruleIds": RULE_IDS,
        "policyRuleIds": list(PolicyRule),
        "staleWriteRuleIds": [rule for rule in GuardRule if rule.outcome is Outcome.DENIED],
        "statesBeforeUpgrade": STATES_BEFORE_UPGRADE,
    }
    return json.dumps(tables, indent=2) + "\n"


if __name__ == "__main__":
    TABLES.write_text(chart_tables())
