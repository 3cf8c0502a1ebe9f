"""The node conditions by which the kubelet and other monitors report a problem."""

import re
import sys
from dataclasses import dataclass
from typing import Any, Self

from gpuwarden.evidence.masking import start_of
from kubeio.objects import dig

# Kubernetes does not say which status of a condition is the bad one, so its words must.
_GOOD_IF_TRUE = re.compile(r"(?<!not)(?<!un)(ready|healthy|passed)$", re.IGNORECASE)
_BAD_IF_TRUE = re.compile(
    r"error|fail|problem|issue|unhealthy|not(healthy|ready)|(?<!de)fault|missing|lost|degraded|inactive|xid"
    r"|pressure|unavailable|deadlock|readonly|linkdown",
    re.IGNORECASE,
)
_DENIED = re.compile(r"No(Xid|XID)?(Error|Problem|Issue|Fault|Failure)")
_OF_GPUS = re.compile(r"(?i:gpu|xid|nvidia|nvlink|nvswitch|dcgm|accelerated)")
# AKS reports so that its exporter of metrics is down, which no job needs.
_OF_METRICS = "UnhealthyNvidiaDCGMServices"
_MOST_KEPT_CHARACTERS = 1000


@dataclass(frozen=True, slots=True)
class Alarm:
    type: str
    status: str
    message: str
    is_of_gpus: bool

    @classmethod
    def of(cls, condition: Any) -> Self | None:
        """None for a condition that is well, or whose meaning cannot be told."""
        kind, status = str(dig(condition, "type")), str(dig(condition, "status"))
        reason = str(dig(condition, "reason") or "")
        if _GOOD_IF_TRUE.search(kind):
            is_raised = status == "False"
        else:
            is_raised = status == "True" and bool(_BAD_IF_TRUE.search(_DENIED.sub("", f"{kind} {reason}")))
        if not is_raised:
            return None
        message = start_of(str(dig(condition, "message") or reason), _MOST_KEPT_CHARACTERS)
        is_of_gpus = kind != _OF_METRICS and _OF_GPUS.search(f"{kind} {reason}") is not None
        return cls(sys.intern(kind), status, message, is_of_gpus)
