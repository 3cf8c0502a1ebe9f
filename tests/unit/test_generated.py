"""The generated files are current, and the examples on the page of rules do what it says."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from dev.operator_objects import cluster_policy, mig_config_map
from dev.pages.chart_values import blocks_of
from dev.pages.markdown import prose, table
from dev.pages.rule_examples import EXAMPLES
from dev.pages.rules import rules_page
from dev.reviews import account_user, node_review
from dev.tools import ROOT
from gpuconfig.catalog import Catalog
from gpuconfig.cluster_policy import ClusterPolicy
from gpuconfig.configmaps import offer_of
from gpuconfig.rules import RULES
from gpuconfig.settings.config import Config
from webhook.hooks import build_hooks, route_of
from webhook.review import parse_review


def labels(text):
    key, has_value, value = text.partition("=")
    return {f"nvidia.com/{key.removesuffix('-')}": value if has_value else None} if text else {}


def test_every_generated_file_is_current():
    # In a process of its own, because other tests add series to the webhook's global registry.
    command = [sys.executable, "-m", "dev.generate", "--check"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_chart_value_needs_a_comment():
    with pytest.raises(ValueError, match=r"agent\.port has no comment"):
        blocks_of("# The agent.\nagent:\n  # Runs it.\n  enabled: true\n  port: 9440\n")


def test_text_stays_text_in_a_table():
    rows = [["`json|yaml`", "", prose("0<x, *  or `a*b`.\nSee docs/guides/install.md.")]]
    assert table(("Flag", "Default", "Meaning"), rows).splitlines() == [
        "| Flag | Meaning |",
        "|---|---|",
        r"| `json\|yaml` | 0\<x, \* or `a*b`. See [guides/install](../guides/install.md). |",
    ]


def test_the_page_gives_every_rule_once():
    assert sorted(
        re.findall(r"^\| `([a-z-]+)` \|", rules_page().partition("\n## ")[2], re.MULTILINE)
    ) == sorted(RULES)


@pytest.mark.parametrize("rule", EXAMPLES)
def test_an_example_meets_its_rule_alone_and_has_its_outcome(rule):
    example = EXAMPLES[rule]
    policy = ClusterPolicy.active([cluster_policy({"mig": {"strategy": "single"}})])
    catalog = Catalog(policy, {"gpu-1-mig-config": offer_of(mig_config_map("any"))}.get)
    cache = SimpleNamespace(cached=lambda: catalog, with_fresh=lambda use: use(catalog), is_cold=False)
    user = account_user(example.account) if example.account else "admin"
    review = node_review(user, labels(example.before), labels(example.write))
    request, config = parse_review(json.dumps(review).encode()), Config()
    verdict = build_hooks(config, catalog=cache)[route_of(request, config)].judge(request)
    assert [(each.finding.rule, each.outcome) for each in verdict.rulings] == [(rule, rule.outcome)]
