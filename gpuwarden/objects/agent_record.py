"""The faults that a node's agent has recorded on it."""

from collections.abc import Sequence

from gpulabels.agent import FAULTS_ANNOTATION
from gpulabels.faults import FAULTS_VERSION, FaultRecord, StandingFault
from gpuwarden.objects.node import Node
from kubeio.logs import shorten
from kubeio.stored import UnreadableError, read_stored


def faults_on(node: Node) -> Sequence[StandingFault]:
    """Empty too under an agent that keeps no record, so the condition says whether the node has failed."""
    try:
        record = read_stored(node.annotations.get(FAULTS_ANNOTATION, ""), FaultRecord, FAULTS_VERSION)
    except UnreadableError:
        return ()
    return record.faults if node.has_failed else ()


def in_brief(fault: StandingFault) -> str:
    where = (
        f"GPU {fault.gpu}" if fault.gpu is not None else shorten(fault.uuid or fault.address or "the node")
    )
    number = "" if fault.xid is None else f" {fault.xid}"
    return f"{where}: {shorten(fault.reason)}{number} (remedy: {fault.remedy})"
