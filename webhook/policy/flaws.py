"""The ids of the policy's and the audit's rules, and what such a rule returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum


class PolicyRule(StrEnum):
    DEPLOY_NEAR_MISS = "deploy-near-miss"
    DEPLOY_CUSTOM_VALUE = "deploy-custom-value"
    UNKNOWN_VALUE = "unknown-value"
    UNKNOWN_CONFIG = "unknown-config"
    MIG_NOT_CAPABLE = "mig-not-capable"
    MIG_STRATEGY = "mig-strategy"
    VALIDATOR_NEEDED = "validator-needed"
    PLUGIN_AND_DRA = "plugin-and-dra"
    WORKLOAD_MISMATCH = "workload-mismatch"
    PAUSE_LIFTED = "pause-lifted"
    KEY_NEAR_MISS = "key-near-miss"


class AuditRule(StrEnum):
    """What no write shows. They are here so that `serve` can check a config without the audit's code."""

    PAUSE_ABANDONED = "pause-abandoned"
    PAUSE_OWNER_UNKNOWN = "pause-owner-unknown"
    STATE_FAILED = "state-failed"
    MIG_INVALID = "mig-invalid"
    LEFTOVER_DEPLOY_LABELS = "leftover-deploy-labels"
    GPU_UNHEALTHY = "gpu-unhealthy"
    OPERANDS_STUCK = "operands-stuck"
    AGENT_MISSING = "agent-missing"
    AGENT_SILENT = "agent-silent"
    INJECTION_MISSED = "injection-missed"
    INJECTION_OUTDATED = "injection-outdated"
    INJECTION_CANNOT_PULL = "injection-cannot-pull"


class Severity(StrEnum):
    FAULT = "fault"
    WARNING = "warning"
    UNCHECKED = "unchecked"
    """The rule lacked the facts. A write gets a warning; an audit lists it as not checked."""


@dataclass(frozen=True, slots=True)
class Flaw:
    """Something wrong with a set of labels."""

    rule: str
    severity: Severity
    key: str
    causes: frozenset[str]
    """The values or operands at fault. A write brings the flaw in only if it adds one."""
    problem: str
    cure: str
    fix: Mapping[str, str | None] = field(default_factory=dict)
    """The cure as a label patch, where there is a likely one."""

    @property
    def message(self) -> str:
        return f"{self.problem}: {self.cure}"
