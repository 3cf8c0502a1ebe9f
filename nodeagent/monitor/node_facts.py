"""What a Node's status says of its GPUs. No I/O."""

from gpulabels import agent
from gpulabels.resources import is_of_device_plugin
from kubeio.objects import Json
from nodeagent.gpus.signals import GpuVerdict
from nodeagent.gpus.verdicts import Health
from nodeagent.monitor.conditions import find_condition
from nodeagent.xids.verdict import nvml_part


def recorded_failure(node: Json) -> Health | None:
    condition = find_condition(node, agent.HEALTHY_CONDITION)
    if condition.get("status") != "False":
        return None
    reason, message = condition.get("reason") or "Failed", condition.get("message") or "failed"
    return nvml_part(Health(GpuVerdict.FAILED, reason, message))


def withdrawn(node: Json) -> str:
    capacity, allocatable = (node.get("status", {}).get(part) or {} for part in ("capacity", "allocatable"))
    # Allocatable never exceeds capacity, and the API server spells equal quantities alike.
    return ", ".join(
        f"{allocatable.get(name, 0)} of {total} {name} allocatable"
        for name, total in sorted(capacity.items())
        if is_of_device_plugin(name) and allocatable.get(name, "0") != total
    )
