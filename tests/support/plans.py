"""The controller's plans over plain objects, with every mode at `enforce` unless a test says otherwise."""

from dev.controller import enforcing
from dev.races.controlled import START, Controlled
from gpuconfig.settings.config import Config
from tests.support import controller


def controlled(*objects, trial=False, **sections):
    return Controlled(Config.model_validate(enforcing(**sections) | {"trial": trial}), objects)


def node(name="gpu-1", *arguments, **options):
    """It joined as the clock began. Its agent's word has no heartbeat, so it never grows old."""
    built = controller.gpu_node(name, *arguments, **options)
    built["metadata"]["creationTimestamp"] = f"{START:%Y-%m-%dT%H:%M:%SZ}"
    for condition in built["status"]["conditions"]:
        condition.pop("lastHeartbeatTime", None)
    return built


def report(fleet, status, name="gpu-1", *, with_heartbeat=False, ready="True"):
    condition = controller.health(status, fleet.now.wall)
    if not with_heartbeat:
        del condition["lastHeartbeatTime"]
    fleet.patch(name, {"status": {"conditions": [{"type": "Ready", "status": ready}, condition]}})


def label(fleet, labels, name="gpu-1"):
    fleet.patch(name, {"metadata": {"labels": labels}})


def taints(fleet, name="gpu-1"):
    return fleet.nodes[name]["spec"].get("taints", [])


def waits(fleet, after=0):
    """As `cap gpu-1`, with the message."""
    return {f"{note.wait.label} {note.node.name}": note.message for note in fleet.plan(after).notes}
