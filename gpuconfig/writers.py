"""The table of programs that write `nvidia.com/*` labels from old snapshots.

The chart's copy, `charts/gpuwarden/tables.json`, is generated from this by `make generate`.
"""

import re
from collections.abc import Mapping, Sequence
from enum import StrEnum

from gpulabels.managers import MANAGERS, Pause


class Writer(StrEnum):
    """The operator is last, so that an account that matches two entries is repaired and never denied."""

    DRIVER_MANAGER = "driver-manager"
    MIG_MANAGER = "mig-manager"
    VGPU_MANAGER = "vgpu-device-manager"
    CC_MANAGER = "cc-manager"
    OPERATOR = "operator"


PAUSE_OF: Mapping[Writer, Pause] = {Writer(manager.name): pause for pause, manager in MANAGERS.items()}
ACCOUNTS: Mapping[Writer, Sequence[str]] = {
    writer: MANAGERS[PAUSE_OF[writer]].accounts if writer in PAUSE_OF else ("gpu-operator",)
    for writer in Writer
}

_LONGEST_ACCOUNT_NAME = 253


def any_of(patterns: Sequence[str]) -> re.Pattern[str]:
    """For `fullmatch` against names in which `*` stands for any characters."""
    return re.compile("|".join(re.escape(pattern).replace(r"\*", ".*") for pattern in patterns) or "(?!)")


class WriterTable:
    def __init__(self, namespace: str, extra_accounts: Mapping[Writer, Sequence[str]]) -> None:
        self._prefix = f"system:serviceaccount:{namespace}:"
        self._patterns = {
            writer: any_of([*ACCOUNTS[writer], *extra_accounts.get(writer, ())]) for writer in Writer
        }

    def of_user(self, username: str) -> Writer | None:
        if not username.startswith(self._prefix):
            return None
        return self.of_account(username.removeprefix(self._prefix))

    def of_account(self, name: str) -> Writer | None:
        if len(name) > _LONGEST_ACCOUNT_NAME:
            return None
        return next((writer for writer, pattern in self._patterns.items() if pattern.fullmatch(name)), None)
