"""The annotation in which the chart's repair policy tells the guard what it has just repaired.

The policy runs first, so the guard would otherwise see a write with nothing wrong. The first line has the
format's version and the node's `resourceVersion`. Each further line has a rule, a key and what was sent:

    v1 4711
    manager-opt-out nvidia.com/gpu.deploy.dcgm=true
    operator-opt-out nvidia.com/gpu.deploy.device-plugin
    closed-node-uncordon spec.unschedulable

Storing a write changes the node's version, so a trace that was stored while the webhook was down is never
taken for a new one.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from gpuconfig.outcomes import Outcome
from gpuconfig.rules import GuardRule
from gpulabels.deploy import TRACE_ANNOTATION
from gpulabels.keys import is_deploy_key
from webhook.review import Request

START = "v1 "
CORDON_FIELD = "spec.unschedulable"
# NVIDIA's components write half as many labels at once, and no valid label needs so long a line.
MOST_LINES = 50
LONGEST_LINE = 250

_RULES = {rule.value: rule for rule in GuardRule if rule.outcome is Outcome.REPAIRED}


class Traced(NamedTuple):
    rule: GuardRule
    sent: str | None


class _Annotations(msgspec.Struct):
    trace: str | None = msgspec.field(default=None, name=TRACE_ANNOTATION)


_DECODER = msgspec.json.Decoder(_Annotations | None)


def read_trace(request: Request) -> dict[str, Traced] | None:
    """By key, what the policy repaired in this very request. None if the node carries no trace at all."""
    if request.operation == "UPDATE" and request.object and request.old_object:
        with suppress(msgspec.DecodeError):
            annotations = _DECODER.decode(request.object.metadata.annotations)
            if annotations and annotations.trace is not None:
                first, *lines = annotations.trace.split("\n", MOST_LINES + 1)
                is_new = first == START + request.old_object.metadata.resource_version
                return dict(_entries(lines[:MOST_LINES])) if is_new else {}
    return None


def _entries(lines: list[str]) -> Iterator[tuple[str, Traced]]:
    for line in lines:
        rule, _, label = line.partition(" ")
        key, has_value, sent = label.partition("=")
        if rule in _RULES and (
            key == CORDON_FIELD if rule == GuardRule.CLOSED_NODE_UNCORDON else is_deploy_key(key)
        ):
            yield key, Traced(_RULES[rule], sent if has_value else None)
