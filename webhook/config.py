"""The one YAML file that configures `serve`, the controller and the fleet commands."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from kubeio.documents import DocumentError, load_document, read_limited
from webhook.controller_settings import ControllerSettings
from webhook.injection_settings import InjectionSettings
from webhook.outcomes import Action
from webhook.programs import Programs
from webhook.rules import RULE_IDS, PolicyRule
from webhook.settings import Namespace, Section, require_known
from webhook.writers import Writer, WriterTable

_MAX_CONFIG_BYTES = 2**20

# YAML reads a bare `off` as false.
ActionName = Annotated[Action, BeforeValidator(lambda value: Action.OFF if value is False else value)]
AccountPattern = Annotated[str, StringConstraints(pattern=r"^[a-z0-9.*-]{1,253}$")]


class ConfigError(ValueError):
    pass


class Recording(Section):
    events: bool = True
    counts: bool = True


class Config(Section):
    operator_namespace: Namespace = "gpu-operator"
    writers: dict[Writer, tuple[AccountPattern, ...]] = {}  # noqa: RUF012
    rules: dict[str, ActionName] = {}  # noqa: RUF012
    injection: InjectionSettings = InjectionSettings()
    programs: Programs = Programs()
    reread_seconds: Annotated[float, Field(gt=0, le=30)] = 0.5
    """The limit on the read before a config name is refused. It must fit in the webhook's timeout."""
    trial: bool = False
    """Every rule that would enforce only warns."""
    enforce_on: dict[str, str] = {}  # noqa: RUF012
    """On a node without these labels, every label rule only warns."""
    recording: Recording = Recording()
    controller: ControllerSettings = ControllerSettings()

    @field_validator("rules", "writers", mode="before")
    @classmethod
    def _known_names(cls, entries: Any, info: ValidationInfo) -> Any:
        kind, known = ("rule id", RULE_IDS) if info.field_name == "rules" else ("writer", tuple(Writer))
        for name in entries if isinstance(entries, dict) else ():
            require_known(kind, name, known)
        return entries

    @field_validator("rules")
    @classmethod
    def _only_the_policy_denies(cls, rules: dict[str, Action]) -> dict[str, Action]:
        for rule, action in rules.items():
            if action is Action.DENY and rule not in list(PolicyRule):
                raise ValueError(
                    f'{rule} is no rule of the policy, so it takes enforce, warn or off, not "deny"'
                )
        return rules

    @cached_property
    def writer_table(self) -> WriterTable:
        return WriterTable(self.operator_namespace, self.writers)

    def action_of(self, rule: str) -> Action:
        action = self.rules.get(rule, Action.ENFORCE)
        return Action.WARN if self.trial and action is not Action.OFF else action


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    try:
        with path.open("rb") as file:
            document = load_document(read_limited(file, _MAX_CONFIG_BYTES))
        return Config.model_validate({} if document is None else document)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
    except DocumentError as error:
        raise ConfigError(f"{path}: {error}") from error
    except ValidationError as error:
        problems = (
            ": ".join(
                filter(None, [".".join(map(str, each["loc"])), each["msg"].removeprefix("Value error, ")])
            )
            for each in error.errors()
        )
        raise ConfigError(f"{path}: {'; '.join(problems)}") from error
