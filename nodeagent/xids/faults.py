"""The faults of this boot that the kernel log has shown, and what clears each. No I/O and no clock.

An Xid is an event, so silence proves nothing: a failure stands until there is evidence of a reset.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from nodeagent.gpus.readings import Gpu
from nodeagent.gpus.severity import IN_TRIAL, GpuSeverity, Severities
from nodeagent.gpus.signals import IMEX_RECOVERY, GpuFinding, GpuVerdict
from nodeagent.gpus.verdicts import Located
from nodeagent.xids.catalog import REASON_OF, describe, name_of, severity_of
from nodeagent.xids.records import RECOVERY_ACTION, Error, ErrorKind, Identity, KernelRecord

_OLD_SECONDS = 600
_WAS_OLD = " (logged long before the agent started, so it may have been mended)"
_WARNING_SECONDS = 3600
_EXCUSED_SECONDS = 86400
_MOST_FAULTS = 128
_MOST_SERIES = 256


class Fault(Struct, rename="camel", omit_defaults=True):
    error: Error
    fails: bool
    seen_at: float
    # Why a failing Xid only warns.
    excuse: str = ""
    uuid: str | None = None
    # The failure's id that stands for it, and so the only one that releases it.
    failure_id: str | None = None
    # NVML has asked for a recovery since, so the end of that request shows a reset.
    awaits_reset: bool = False


class XidLedger(Struct, rename="camel"):
    """The content of the file `xids.json`."""

    version: int
    boot_id: str | None = None
    # The zero of the clock on which `seen_at` was taken.
    booted_at: float = 0
    is_read: bool = False
    sequence: int = -1
    faults: list[Fault] = []

    def in_boot(self, boot_id: str | None, booted_at: float) -> "XidLedger":
        if boot_id != self.boot_id:
            return XidLedger(self.version, boot_id, booted_at)
        faults = [replace(fault, seen_at=fault.seen_at + booted_at - self.booted_at) for fault in self.faults]
        return replace(self, booted_at=booted_at, faults=faults)


class Faults:
    def __init__(self, severities: Severities, saved: XidLedger) -> None:
        self._severities = severities
        self._ledger = replace(saved, faults=[])
        self._faults: dict[Error, Fault] = {}
        self._uuids: dict[str, str] = {}
        self._repeated_unwatched: set[Error] = set()
        self.counts: Counter[tuple[str, str, str]] = Counter()
        for fault in saved.faults:  # The settings may have changed. They turn no old warning into a failure.
            severity = severity_of(fault.error, severities.overrides)
            if severity is not GpuSeverity.APPLICATION:
                fails = fault.fails and severity is GpuSeverity.FAILED and not severities.trial
                self._faults[fault.error] = replace(fault, fails=fails)

    @property
    def ledger(self) -> XidLedger:
        return replace(self._ledger, faults=[replace(fault) for fault in self._faults.values()])

    @property
    def failing(self) -> list[Fault]:
        return [fault for fault in self._faults.values() if fault.fails]

    def see_backlog(self, records: Sequence[KernelRecord], now: float, uptime: float, is_all: bool) -> None:
        """What the log held when it was opened. An earlier agent may have read some of it."""
        for record in records:
            if record.sequence > self._ledger.sequence:
                is_old = not self._ledger.is_read and uptime - record.seconds_after_boot > _OLD_SECONDS
                if isinstance(record.says, Error) and _key(record.says) in self._faults:
                    self._repeated_unwatched.add(_key(record.says))
                self._see(record.says, now, is_old)
        self._note_read(records, is_all)

    def see(self, records: Sequence[KernelRecord], now: float) -> None:
        for record in records:
            self._see(record.says, now, is_old=False)
        self._note_read(records, True)

    def see_gpus(self, gpus: Sequence[Gpu], asked_at: float) -> None:
        """NVML's own answers, from a probe that began at `asked_at`."""
        for gpu in gpus:
            if gpu.pci_address and gpu.uuid:
                self._see_identity(gpu.pci_address, gpu.uuid)
            for fault in self._at(gpu.pci_address):
                if gpu.recovery_action == 0 and fault.awaits_reset:
                    del self._faults[fault.error]
                elif gpu.recovery_action not in (None, 0, IMEX_RECOVERY) and fault.seen_at <= asked_at:
                    fault.awaits_reset = True

    def release(self, failure_id: str | None) -> None:
        """To be called with the annotation of each state of the Node."""
        for fault in self.failing:
            if failure_id and fault.failure_id == failure_id:
                if fault.error in self._repeated_unwatched:  # Perhaps after the release was written.
                    fault.failure_id = None
                else:
                    del self._faults[fault.error]
        self._repeated_unwatched.clear()

    def expire(self, now: float) -> None:
        for fault in list(self._faults.values()):
            lasts = _EXCUSED_SECONDS if fault.excuse else _WARNING_SECONDS
            if not fault.fails and now - fault.seen_at >= lasts:
                del self._faults[fault.error]

    def findings(self, known: Sequence[Gpu]) -> list[Located]:
        """In the order of their first records. A GPU that was never listed is named by its address."""
        gpus = {gpu.pci_address: gpu for gpu in known}
        findings: list[Located] = []
        for error, fault in self._faults.items():
            gpu = gpus.get(error.address) or Gpu(None, fault.uuid, pci_address=error.address)
            verdict = GpuVerdict.FAILED if fault.fails else GpuVerdict.HEALTHY
            place = f"at {error.address}" if gpu.index is None else f"on GPU {gpu.index}"
            text, brief = describe(error) + fault.excuse, f"{name_of(error)} {place}"
            finding = GpuFinding(verdict, REASON_OF[error.kind], text, brief=brief)
            findings.append((None if error.kind is ErrorKind.SXID else gpu, finding))
        return findings

    def _note_read(self, records: Sequence[KernelRecord], is_all: bool) -> None:
        self._ledger.sequence = max([self._ledger.sequence, *(record.sequence for record in records)])
        self._ledger.is_read |= is_all

    def _see(self, says: Error | Identity, now: float, is_old: bool) -> None:
        if isinstance(says, Identity):
            self._see_identity(says.address, says.uuid)
        elif says.action == 0:
            self._count(says, "cleared")
            for fault in self._at(says.address):  # Recovering the IMEX domain resets nothing.
                if says.earlier_action != IMEX_RECOVERY or fault.error.number == RECOVERY_ACTION:
                    del self._faults[fault.error]
        else:
            severity = severity_of(says, self._severities.overrides)
            self._count(says, severity)
            if severity is not GpuSeverity.APPLICATION:
                excuse = _WAS_OLD if is_old else IN_TRIAL if self._severities.trial else ""
                grave = severity is GpuSeverity.FAILED
                uuid = self._uuids.get(says.address)
                self._add(Fault(_key(says), grave and not excuse, now, excuse if grave else "", uuid))

    def _add(self, new: Fault) -> None:
        if (old := self._faults.get(new.error)) and old.fails:
            old.seen_at, old.awaits_reset = new.seen_at, False
            return
        if not old and len(self._faults) >= _MOST_FAULTS:
            if not new.fails or not (spare := self._spare_for(new)):
                return
            del self._faults[spare[-1]]
        self._faults[new.error] = new

    def _spare_for(self, new: Fault) -> list[Error]:
        """What may make room. No two failures displace each other in turn, as each turn would be a new id."""
        if warnings := [error for error, fault in self._faults.items() if not fault.fails]:
            return warnings
        failures_at = Counter(error.address for error in self._faults)
        if new.error.address in failures_at:
            return []
        return [error for error in self._faults if failures_at[error.address] > 1]

    def _see_identity(self, address: str, uuid: str) -> None:
        if len(self._uuids) < _MOST_FAULTS or address in self._uuids:
            self._uuids[address] = uuid
        for fault in self._at(address):
            if fault.uuid not in (None, uuid):  # Another card.
                del self._faults[fault.error]
            fault.uuid = uuid

    def _at(self, address: str | None) -> list[Fault]:
        return [fault for fault in self._faults.values() if fault.error.address == address]

    def _count(self, error: Error, outcome: str) -> None:
        name = error.kind if error.kind is ErrorKind.START_FAILED else f"{error.kind}-{error.number}"
        series = (name, error.address, outcome)
        if series not in self.counts and len(self.counts) >= _MOST_SERIES:
            series = ("other", "", outcome)
        self.counts[series] += 1


def _key(error: Error) -> Error:
    return error if error.earlier_action is None else replace(error, earlier_action=None)
