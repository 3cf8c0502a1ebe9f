"""What several checks tell in a sentence, as fields for a script."""

from enum import Enum

from gpulabels.keys import Labels
from gpuwarden.fleet.operand_chain import Link
from gpuwarden.fleet.pauses import Hold
from gpuwarden.objects.node import Condition
from gpuwarden.objects.pod import OperandPod
from kubeio.objects import Json


def hold_facts(hold: Hold) -> Json:
    return {
        "pause": hold.pause,
        "keys": list(hold.keys),
        "ownerState": _as_id(hold.owner),
        "abandoned": hold.is_abandoned,
    }


def pod_facts(pod: OperandPod | None) -> Json:
    """Of a pod of the GPU stack that is in trouble, or that is missing."""
    trouble = pod.trouble if pod else None
    return {
        "pod": pod and {"namespace": pod.namespace or None, "name": pod.name},
        "symptom": trouble and _as_id(trouble.symptom),
        "reason": trouble and (trouble.reason or None),
        "container": trouble and (trouble.container or None),
        "restarts": trouble and trouble.restarts,
    }


def link_facts(link: Link) -> Json:
    return {"operand": link.operand, **pod_facts(link.pod), "waiting": link.waiting}


def label_facts(labels: Labels, *keys: str) -> Json:
    """None stands for a label that is absent."""
    return {"labels": {key: labels.get(key) for key in keys}}


def condition_facts(name: str, condition: Condition) -> Json:
    return {"condition": name, "status": condition.status, "reason": condition.reason or None}


def _as_id(member: Enum) -> str:
    """The values of these are parts of sentences."""
    return member.name.lower().replace("_", "-")
