"""What a Node's status says of GPUs that the device plugin has withdrawn. No I/O."""

from gpulabels import keys, operands
from gpulabels.resources import is_of_device_plugin
from kubeio.objects import Json, mapping

_PLUGIN = keys.deploy_key("device-plugin")
# The kubelet allocates nothing of a plugin that has gone, and keeps its capacity for five minutes.
_GONE_SECONDS = 360


class Withdrawals:
    def __init__(self) -> None:
        self._empty_since: dict[str, float] = {}

    def observe(self, node: Json, is_paused: bool, now: float) -> str:
        """The resources of a running plugin that have less allocatable than capacity."""
        labels = mapping(node, "metadata", "labels")
        is_off = labels.get(_PLUGIN, "true") != "true" or labels.get(operands.ALL_OPERANDS) == "false"
        capacity = {} if is_paused or is_off else mapping(node, "status", "capacity")
        allocatable = mapping(node, "status", "allocatable")
        # Allocatable never exceeds capacity, and the API server spells equal quantities alike.
        short = {
            name: left
            for name, total in sorted(capacity.items())
            if is_of_device_plugin(name) and (left := allocatable.get(name, "0")) != total
        }
        self._empty_since = {name: self._empty_since.get(name, now) for name in short if short[name] == "0"}
        return ", ".join(
            f"{left} of {capacity[name]} {name} allocatable"
            for name, left in short.items()
            if left != "0" or now - self._empty_since[name] >= _GONE_SECONDS
        )
