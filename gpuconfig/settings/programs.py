"""Who is a program. A program's labels often travel in the patch that lets a node join."""

import re
from functools import cached_property
from typing import Annotated

from pydantic import StringConstraints

from gpuconfig.settings.section import Section
from gpuconfig.writers import any_of

UserPattern = Annotated[str, StringConstraints(min_length=1, max_length=512)]

_PROGRAMS = ("system:*", "eks:*", "aksService")
# The user in the kubeconfig that k3s and RKE2 hand to people.
_PEOPLE = frozenset(["system:admin"])


class Programs(Section):
    users: tuple[UserPattern, ...] = ()
    """More users who get warnings in place of refusals."""
    hold_to_rules: tuple[UserPattern, ...] = ()
    """Programs that are refused like people. This wins over `users`."""

    @cached_property
    def _patterns(self) -> tuple[re.Pattern[str], ...]:
        return any_of(self.hold_to_rules), any_of(self.users), any_of(_PROGRAMS)

    def includes(self, username: str) -> bool:
        held, added, usual = (pattern.fullmatch(username) is not None for pattern in self._patterns)
        return not held and (added or (usual and username not in _PEOPLE))
