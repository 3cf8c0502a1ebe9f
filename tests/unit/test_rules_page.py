"""docs/rules.md lists every rule, and its examples do what it says."""

import json
import re
from types import SimpleNamespace

import pytest

from dev.operator_objects import cluster_policy, mig_config_map
from dev.reviews import account_user, node_review
from dev.tools import ROOT
from gpuconfig.catalog import Catalog
from gpuconfig.cluster_policy import ClusterPolicy
from gpuconfig.configmaps import offer_of
from gpuconfig.rules import RULES
from gpuconfig.settings.config import Config
from webhook.hooks import build_hooks, route_of
from webhook.review import parse_review

PAGE = (ROOT / "docs" / "rules.md").read_text()
TABLES = [
    [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()]
    for table in re.findall(r"^\| Id \|.*\n(?:\|.*\n)+", PAGE, re.MULTILINE)
]
ROWS = [dict(zip(table[0], row, strict=True)) for table in TABLES for row in table[2:]]
EXAMPLES = [row for row in ROWS if "Example" in row]


def labels(text):
    key, has_value, value = text.partition("=")
    return {f"nvidia.com/{key.removesuffix('-')}": value if has_value else None} if text else {}


def test_it_gives_every_row_of_the_table_once_and_no_other():
    def summary(row):
        return next(row[column] for column in ("The write", "Finding", "Change") if column in row)

    page = [
        (row["Id"], row.get("Outcome") or None, row.get("Severity") or None, summary(row)) for row in ROWS
    ]
    table = [(rule, rule.outcome, rule.severity, rule.summary.strip("`")) for rule in RULES.values()]
    assert sorted(page) == sorted(table)
    assert len(EXAMPLES) >= 18


@pytest.mark.parametrize("row", EXAMPLES, ids=lambda row: row["Id"])
def test_an_example_meets_its_rule_alone_and_has_its_outcome(row):
    policy = ClusterPolicy.active([cluster_policy({"mig": {"strategy": "single"}})])
    catalog = Catalog(policy, {"gpu-1-mig-config": offer_of(mig_config_map("any"))}.get)
    cache = SimpleNamespace(cached=lambda: catalog, with_fresh=lambda use: use(catalog), is_cold=False)
    user = account_user(row["Account"]) if "Account" in row else "admin"
    review = node_review(user, labels(row["On a node with"]), labels(row["Example"]))
    request, config = parse_review(json.dumps(review).encode()), Config()
    verdict = build_hooks(config, catalog=cache)[route_of(request, config)].judge(request)
    assert [(each.finding.rule, each.outcome) for each in verdict.rulings] == [(row["Id"], row["Outcome"])]
