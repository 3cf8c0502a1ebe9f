"""What the controller has left on a node, and the patch that undoes it. No I/O."""

from gpulabels.agent import HEALTHY_CONDITION
from gpulabels.controller import OWN_TAINTS, RECORD_ANNOTATION
from gpuwarden.fleet.quarantine import closed_by, has_our_cordon, lifting_patch, merged
from gpuwarden.objects.node import Node
from kubeio.objects import Json


def marks_on(node: Node) -> dict[str, list[str]]:
    """The start-up taint counts too: with the controller gone, nothing else would remove it."""
    found = {
        "taints": sorted({taint.key for taint in node.taints}.intersection(OWN_TAINTS)),
        "cordon": ["of the controller"] * has_our_cordon(node),
        "annotations": [RECORD_ANNOTATION] * (RECORD_ANNOTATION in node.annotations),
    }
    return {kind: names for kind, names in found.items() if names}


def undoing_patch(node: Node) -> Json:
    return merged(lifting_patch(node, OWN_TAINTS), {"metadata": {"annotations": {RECORD_ANNOTATION: None}}})


def risk_of_reopening(node: Node) -> str:
    """Empty for a node that is open, or not suspected of a failure."""
    if node.has_failed:
        return "has a failed GPU" if closed_by(node) or node.has_startup_taint else ""
    health = node.conditions.get(HEALTHY_CONDITION)
    is_in_doubt = closed_by(node) and (health is None or health.status != "True")
    return "was closed for a failed GPU, has not been found healthy since" if is_in_doubt else ""
