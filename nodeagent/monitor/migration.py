"""The faults that a condition names, for a failed Node that has no usable record of them. No I/O.

Release 0.1.0 kept them nowhere else. This is the only code that reads a message of ours, and what it cannot
place becomes a fault of the whole node.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpulabels.faults import StandingFault
from nodeagent.gpus.readings import Gpu
from nodeagent.gpus.severity import LOG_REASONS, SXID, XID
from nodeagent.gpus.signals import remedy_for
from nodeagent.xids.records import NVLINK_5, RECOVERY_ACTION

_LONGEST_MESSAGE = 1024
_ADDRESS = r"(?P<address>[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.0)"
_TITLE = re.compile(rf"(?:GPU (?P<index>\d{{1,4}})|A GPU)(?: \((?P<uuid>[^:,]+)?(?:, )?{_ADDRESS}?\))?: ")
_SWITCH = re.compile(rf"the NVSwitch at {_ADDRESS}: ")
_XID = re.compile(r"(?P<switch>S)?Xid (?P<number>\d{1,6}) (?:\(recovery action (?P<action>\d{1,9})\))?")
_BRIEF = re.compile(rf"{_XID.pattern}(?:on GPU (?P<index>\d{{1,4}})|at {_ADDRESS})")
_MORE = re.compile(r"and \d+ more(?:: |, among them |$)")
# The condition's reason is that of its first part alone.
_REASONS = {
    "lost from the bus": "GPULost",
    "needs a reset": "ResetRequired",
    "the driver asks for": "RecoveryActionRequired",
    "a row remap failed": "RowRemapFailed",
    "SRAM error threshold": "SRAMThresholdExceeded",
    "fabric probe failed": "FabricFailed",
    "the fabric is": "FabricUnhealthy",
    "a route of the fabric": "FabricUnhealthy",
    "missing from NVML": "GPUMissing",
    "NVML cannot open it": "GPUMissing",
    "NVML hung": "NVMLHung",
    "wedged": "GPUWedged",
    "gives neither": "NotAnswering",
}


def faults_named(message: str, whole: StandingFault, known: Sequence[Gpu]) -> Iterator[StandingFault]:
    """`whole` is the condition as one fault of the node."""
    sections = re.split(r"\. (?=Kernel log: |Disk: )", message)
    if whole.reason not in LOG_REASONS:
        yield from _from_nvml(sections.pop(0), whole)
    for section in sections:
        if not section.startswith(("Disk: ", "Kernel log: cannot read ")):
            yield from _from_log(section.removeprefix("Kernel log: "), whole, known)
    if len(message) >= _LONGEST_MESSAGE and sections:
        yield replace(whole, reason=XID)


def _from_nvml(section: str, whole: StandingFault) -> Iterator[StandingFault]:
    unnamed = replace(whole, text="a failure that an earlier agent did not describe")
    for part in section.split("; "):
        title = _TITLE.match(part)
        text = part[title.end() :] if title else part
        reason = next((name for start, name in _REASONS.items() if text.startswith(start)), whole.reason)
        fault = replace(whole, reason=reason, remedy=remedy_for(reason), text=text)
        yield _placed(fault, title) if title else fault if text and not _MORE.match(text) else unnamed
    if section.endswith("..."):
        yield unnamed


def _from_log(section: str, whole: StandingFault, known: Sequence[Gpu]) -> Iterator[StandingFault]:
    unnamed = replace(whole, reason=whole.reason if whole.reason in LOG_REASONS else XID)
    addresses = {gpu.index: gpu.pci_address for gpu in known}
    for part in section.split("; "):
        if more := _MORE.match(part):
            found = [(brief := _BRIEF.fullmatch(each), brief) for each in part[more.end() :].split(", ")]
            found += [(None, None)] * ("among them" in more[0])
        else:
            title = _TITLE.match(part) or _SWITCH.match(part)
            found = [(title, title and _XID.match(part, title.end()))]
        for place, xid in found:
            fault = _placed(unnamed, place) if place else unnamed
            address = fault.address or addresses.get(fault.gpu)
            yield _numbered(replace(fault, address=address), xid) if xid and address else unnamed


def _placed(fault: StandingFault, match: re.Match[str]) -> StandingFault:
    names = match.groupdict()
    index = int(names["index"]) if names.get("index") else None
    return replace(fault, gpu=index, uuid=names.get("uuid") or "", address=names["address"] or "")


def _numbered(fault: StandingFault, xid: re.Match[str]) -> StandingFault:
    number, action = int(xid["number"]), int(xid["action"]) if xid["action"] else None
    # It has failed the node, and these fail one only by a word that the message may lack.
    fatal = bool(xid["switch"]) or number in NVLINK_5 or (number == RECOVERY_ACTION and action is None)
    return replace(fault, reason=SXID if xid["switch"] else XID, xid=number, action=action, fatal=fatal)
