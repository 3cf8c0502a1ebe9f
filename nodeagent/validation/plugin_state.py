"""What a node says about its device plugin. No I/O."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from gpulabels.deploy import DeployValue
from gpulabels.keys import ALLOCATION_MODE, deploy_key
from gpulabels.managers import Pause
from gpulabels.resources import MIG_PREFIX, WHOLE_GPU
from kubeio.objects import Json

_DEPLOY_LABEL = deploy_key("device-plugin")
# As NVIDIA's validator, which this stands in for, looks for a resource: by prefix, and in this order.
_RESOURCE_PREFIXES = (MIG_PREFIX, WHOLE_GPU)
# The API server stores only whole numbers of these resources, but may spell them as `1k`.
_AT_LEAST_ONE = re.compile(r"\+?0*[1-9]")


class Plugin(Enum):
    OFF = auto()
    READY = auto()
    AWAITED = auto()


@dataclass(frozen=True)
class PluginState:
    plugin: Plugin
    reason: str
    resource: str = ""


def plugin_state(node: Json, *, needs_allocatable: bool = False) -> PluginState:
    labels = node["metadata"].get("labels", {})
    for key, off in ((_DEPLOY_LABEL, "false"), (ALLOCATION_MODE, "dra")):
        if labels.get(key) == off:
            return PluginState(Plugin.OFF, f"the node has {key}={off}, so it runs no device plugin")
    # The kubelet goes on reporting a capacity for five minutes after its plugin has stopped.
    if pauses := DeployValue.parse(value := labels.get(_DEPLOY_LABEL, "")).pauses:
        owners = " and the ".join(pause.owner for pause in Pause if pause in pauses)
        return PluginState(Plugin.AWAITED, f"it is paused by the {owners} ({_DEPLOY_LABEL}={value})")
    status = node.get("status", {})
    for field in ("capacity", "allocatable") if needs_allocatable else ("capacity",):
        if not (resource := _gpu_resource(status.get(field, {}))):
            awaited = f"the node's {field} has no nvidia.com/gpu* or nvidia.com/mig-*"
            return PluginState(Plugin.AWAITED, awaited)
    return PluginState(Plugin.READY, f"the node has {status[field][resource]} of {resource}", resource)


def _gpu_resource(quantities: Mapping[str, str]) -> str:
    offered = sorted(name for name, quantity in quantities.items() if _AT_LEAST_ONE.match(quantity))
    return next((name for prefix in _RESOURCE_PREFIXES for name in offered if name.startswith(prefix)), "")
