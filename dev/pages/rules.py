"""The page of rules, from their table and their examples."""

from collections.abc import Iterable

from dev.pages.markdown import code, page, table
from dev.pages.rule_examples import EXAMPLES, Example
from gpuconfig.outcomes import Rule
from gpuconfig.rules import AuditRule, ConfigMapRule, GuardRule, Injection, PolicyRule

_OPENING = """
Every rule has an id, which appears in messages, logs, metrics and audits. [Concepts](../concepts.md) explains
the terms on this page. Set a rule's action under `rules`, in the chart's values or the config file:

```yaml
rules:
  mig-strategy: warn
  node-busy: deny
  key-near-miss: "off"
```

| Action | In the webhook | In `audit`, `status` and `explain` (with `--config`) |
|---|---|---|
| `enforce`, the default | The outcome in the tables below | The severity in the tables below |
| `deny`, for the policy's rules only | A rule that would warn a person refuses the write | As `enforce` |
| `warn` | The request passes unchanged, with a warning | A warning |
| `off` | Nothing | Nothing |

A rule's **outcome** is what happens to a write that breaks it: the write is denied, repaired, or stored with
a warning. Its **severity** is how `audit` reports a node that breaks it: as a fault, which makes `audit` exit
with 1, or as a warning, which does not.

`trial: true` turns `enforce` and `deny` into `warn`, in the webhook only. In the examples every key has the
prefix `nvidia.com/`, and `KEY-` removes a label.
"""

_GUARD = """
## The guard

These rules judge the writes of the operator and the node managers: see [the guard](../how-it-works/guard.md).
A denial is a 409 (Conflict), after which the operator reads the node again. A repaired write is stored with
the label set right. Each example is a write by the service account in the column Account.
`closed-node-uncordon` keeps a cordon against the operator and the driver manager.
"""

_POLICY = """
## The policy

These rules judge everyone else's writes. A denial is a 403, and a program gets a warning in its place.
[`audit`](../how-it-works/audit.md) applies each rule that has a severity to the labels that nodes have.

[The policy's page](../how-it-works/policy.md) explains configs, MIG layouts, profiles and the strategies
`single` and `none`, and lists the valid values of the labels that take only a few. The examples assume the
strategy `single` and a known list of MIG configs. A rule without one depends on the node's pods, on
ClusterPolicy, or on what a config says.
"""

_CONFIG_MAPS = """
## ConfigMaps

These rules judge a write to a ConfigMap of configs, and never refuse one. `audit` applies the first to the
configs that no node or pool uses. There it is a fault only for files that hold no node, as in CI.
"""

_AUDIT = """
## The audit

These rules find what no write shows: see [audit](../how-it-works/audit.md). A pause's owner is the node
manager that wrote it, and a template is an object from which new nodes get their labels, such as a Karpenter
NodePool. `GPUHealthy` and `GPUOperandsStuck` are [conditions](labels.md) that the agent sets on its node.
"""

_INJECTIONS = """
## The injections

These rules change pods as they are created: see [injection](../how-it-works/injection.md).
"""


def rules_page() -> str:
    return page(
        "Rules",
        "`gpuconfig/rules.py` and `dev/pages/rule_examples.py`",
        _OPENING,
        *(_GUARD, _table(GuardRule, "The write")),
        *(_POLICY, _table(PolicyRule, "The write")),
        *(_CONFIG_MAPS, _table(ConfigMapRule, "The write")),
        *(_AUDIT, _table(AuditRule, "Finding")),
        *(_INJECTIONS, _table(Injection, "Change")),
    )


def _table(rules: Iterable[Rule], subject: str) -> str:
    header = ("Id", "Outcome", "Severity", subject, "Account", "On a node with", "Example")
    return table(header, map(_row, rules))


def _row(rule: Rule) -> list[str]:
    example = EXAMPLES.get(rule, Example("", ""))
    cells = map(code, (example.account, example.before, example.write))
    return [code(rule), rule.outcome or "", rule.severity or "", rule.summary, *cells]
