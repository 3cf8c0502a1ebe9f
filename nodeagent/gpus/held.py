"""The failures that NVML has shown. Each stands until three probes in a row prove that it has gone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nodeagent.gpus.readings import Gpu, Query
from nodeagent.gpus.signals import SHOWN_BY, GpuFinding, GpuVerdict
from nodeagent.gpus.verdicts import Located, is_doubt

CLEAN_PROBES = 3


@dataclass
class HeldFailure:
    gpu: Gpu | None
    finding: GpuFinding
    since: float
    # The boot that an earlier agent recorded, until a probe shows the failure again.
    boot: str | None = None
    clean_probes: int = 0


class HeldFailures:
    def __init__(self, recorded: Iterable[HeldFailure] = ()) -> None:
        self.all: list[HeldFailure] = []
        for held in recorded:
            if not self._find(held.gpu, held.finding.reason):
                self.all.append(held)

    @property
    def findings(self) -> list[Located]:
        return [(each.gpu, each.finding) for each in self.all]

    def on(self, gpu: Gpu) -> list[GpuFinding]:
        return [each.finding for each in self.all if _is_same(each.gpu, gpu)]

    def update(self, gpus: Sequence[Gpu], findings: Sequence[Located], now: float) -> None:
        for held in self.all:
            held.clean_probes = held.clean_probes + 1 if _is_disproved(held, gpus, findings) else 0
        for gpu, finding in findings:
            if finding.verdict is GpuVerdict.FAILED:
                self._show(gpu, finding, now)
        self.all = [held for held in self.all if held.clean_probes < CLEAN_PROBES]

    def _show(self, gpu: Gpu | None, finding: GpuFinding, now: float) -> None:
        if not (held := self._find(gpu, finding.reason)):
            self.all.append(HeldFailure(gpu, finding, now))
            return
        held.gpu, held.boot, held.clean_probes = gpu, None, 0
        if finding.reason != "NVMLHung":  # Each probe may hang in another call, which is no news.
            held.finding = finding

    def _find(self, gpu: Gpu | None, reason: str) -> HeldFailure | None:
        return next(
            (each for each in self.all if each.finding.reason == reason and _is_same(each.gpu, gpu)), None
        )


def _is_same(one: Gpu | None, other: Gpu | None) -> bool:
    """By the surest name that both have, since a lost GPU may have given only its index."""
    if one is None or other is None:
        return one is other
    pairs = ((one.uuid, other.uuid), (one.pci_address, other.pci_address), (one.index, other.index))
    return next((ours == theirs for ours, theirs in pairs if None not in (ours, theirs)), False)


def _is_disproved(held: HeldFailure, gpus: Sequence[Gpu], findings: Sequence[Located]) -> bool:
    """Whether its GPU was read, and the query that showed the failure has really answered."""
    own = [gpu for gpu in gpus if _is_same(gpu, held.gpu)]
    for gpu, finding in findings:
        # Where its GPU is not known or has been replaced, any doubt counts that is not held in its own right.
        may_hide_it = not own and finding.verdict is not GpuVerdict.FAILED
        if is_doubt(finding) and (gpu is None or gpu in own or may_hide_it):
            return False
    if not (query := SHOWN_BY.get(held.finding.reason)):
        return True
    return all(_has_answered(gpu, query) for gpu in own) and (
        bool(own) or not any(query in gpu.errors or _waits(gpu, query) for gpu in gpus)
    )


def _has_answered(gpu: Gpu, query: Query) -> bool:
    return gpu.health_answers[query] is not None and not _waits(gpu, query)


def _waits(gpu: Gpu, query: Query) -> bool:
    return query is Query.FABRIC and gpu.fabric is not None and gpu.fabric.state != "completed"
