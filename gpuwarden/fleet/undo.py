"""What the controller has left on a node, and the patch that undoes it. No I/O."""

from gpulabels.controller import LEDGER_ANNOTATION, OWN_TAINTS
from gpuwarden.fleet.closures import closed_by, has_our_cordon, lifting_patch, merged
from gpuwarden.fleet.nodes import Node
from kubeio.objects import Json


def marks_on(node: Node) -> dict[str, list[str]]:
    """The start-up taint counts too: with the controller gone, nothing else would remove it."""
    found = {
        "taints": sorted({taint.key for taint in node.taints}.intersection(OWN_TAINTS)),
        "cordon": ["of the controller"] * has_our_cordon(node),
        "annotations": [LEDGER_ANNOTATION] * (LEDGER_ANNOTATION in node.annotations),
    }
    return {kind: names for kind, names in found.items() if names}


def undoing_patch(node: Node) -> Json:
    return merged(lifting_patch(node, OWN_TAINTS), {"metadata": {"annotations": {LEDGER_ANNOTATION: None}}})


def reopens_failed(node: Node) -> bool:
    is_held = bool(closed_by(node)) or any(taint.key in OWN_TAINTS for taint in node.taints)
    return node.has_failed and is_held
