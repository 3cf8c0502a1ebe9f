"""The value of the label `gpuwarden.dev/failure`. No I/O.

A release names it. Pods made under release 0.1.0 also have an affinity against the ids of that time, and a
restarting kubelet ends each pod that no longer matches its node. So an id must never return to the label.
"""

import re
import secrets
from collections.abc import Sequence

from gpulabels.agent import FAILURE_LABEL
from kubeio.objects import Json, mapping
from nodeagent.xids.faults import Fault

_ID_BYTES = 8
_ID = re.compile(r"[0-9a-f]{16}")


class FailureId:
    def __init__(self) -> None:
        # The id on the node, if an agent put it there.
        self._current: str | None = None
        self._offer: str | None = None
        self._seen: tuple[str, str] | None = None

    def observe(self, node: Json) -> None:
        seen = (node["metadata"]["uid"], node["metadata"]["resourceVersion"])
        label: str = mapping(node, "metadata", "labels").get(FAILURE_LABEL, "")
        arrived = label == self._offer
        inherited = self._seen is None and _ID.fullmatch(label)
        self._current = label if arrived or inherited or label == self._current else None
        # An offer is locked to one version of the node. It may have landed and been removed unseen since.
        if arrived or seen != self._seen:
            self._offer = None
        self._seen = seen

    def wanted(self, faults: Sequence[Fault]) -> str:
        """The id for the label. A fault that no id stands for yet calls for a new one."""
        known = self._offer or self._current
        if known is None or any(fault.failure_id != known for fault in faults):
            known = self._offer = secrets.token_hex(_ID_BYTES)
            for fault in faults:
                fault.failure_id = known
        return known
