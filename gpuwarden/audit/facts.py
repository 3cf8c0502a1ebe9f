"""What several checks tell in a sentence, as fields for a script."""

from gpuwarden.fleet.pauses import Hold
from kubeio.objects import Json


def hold_facts(hold: Hold) -> Json:
    return {
        "pause": hold.pause,
        "labels": list(hold.keys),
        "ownerState": hold.owner.name.lower().replace("_", "-"),
        "abandoned": hold.is_abandoned,
    }
