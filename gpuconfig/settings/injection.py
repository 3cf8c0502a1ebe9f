"""The config's `injection` section."""

import json
from importlib.metadata import version
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, StringConstraints, field_validator

from gpuconfig.settings.section import Namespace, Section
from gpulabels.preflight import AGENT_URL, LONGEST_PREFLIGHT_WAIT

PREFLIGHT_CONTAINER = "gpuwarden-preflight"

SecretName = Annotated[str, StringConstraints(pattern=r"^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$")]
ResourcePattern = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9*._/-]{1,317}$")]
VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
# YAML reads a bare 5 or true as a number or a boolean.
VariableValue = Annotated[
    str, BeforeValidator(lambda value: json.dumps(value) if isinstance(value, int | float) else value)
]


class InjectionSettings(Section):
    image: str = Field(default_factory=lambda: f"gpuwarden:{version('gpuwarden')}", pattern=r"^\S+$")
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    pull_secrets: tuple[SecretName, ...] = ()
    pull_secret_namespaces: tuple[Namespace, ...] = ()
    extra_namespaces: tuple[Namespace, ...] = ()
    agent_url: str = Field(AGENT_URL, pattern=r"^http://[^\s/]\S*$")
    vgpu_validator_env: dict[VariableName, VariableValue] = {}  # noqa: RUF012
    gpu_resources: tuple[ResourcePattern, ...] = ()
    avoid_failed_nodes: bool = True
    preflight_wait_seconds: Annotated[int, Field(ge=0, le=LONGEST_PREFLIGHT_WAIT)] | None = None
    """None waits for as long as the failure lasts."""

    @field_validator("gpu_resources")
    @classmethod
    def _can_match(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        for pattern in patterns:
            if "/" not in pattern and "*" not in pattern:
                raise ValueError(f'"{pattern}" lacks a domain, as in example.com/gpu')
        return patterns

    def can_pull_in(self, namespace: str) -> bool:
        return not self.pull_secrets or namespace in self.pull_secret_namespaces
