"""The failures that NVML has shown. Each stands until three probes in a row prove that it has gone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nodeagent.gpus.readings import Gpu, Query
from nodeagent.gpus.signals import PERMANENT_FAULTS, SHOWN_BY, GpuFinding, GpuVerdict
from nodeagent.gpus.verdicts import Health, Located, is_doubt

_CLEAN_PROBES = 3
_RECORDED = ("", "recorded")


@dataclass
class _Held:
    gpu: Gpu | None
    finding: GpuFinding
    clean_probes: int = 0
    awaits_query: bool = True


class HeldFailures:
    def __init__(
        self,
        recorded: Health | None = None,
        known: Sequence[Gpu] = (),
        may_fail: Callable[[str], bool] = lambda _reason: True,
    ) -> None:
        """`recorded` is the condition that an earlier agent left, of which only the text is known."""
        self._held: dict[tuple[str, str], _Held] = {}
        if not recorded:
            return
        # MIG can hide these from every later probe, so each is held for its own GPU.
        permanent = {f"{gpu.title}: {f.text}": _Held(gpu, f) for gpu in known for f in PERMANENT_FAULTS}
        parts = recorded.message.split("; ")
        found = [permanent[part] for part in parts if part in permanent]
        if len(found) < len(parts) and may_fail(recorded.reason):
            whole = GpuFinding(GpuVerdict.FAILED, recorded.reason, recorded.message)
            # The reason is the first part's, and the others must not wait for a permanent fault's query.
            self._held[_RECORDED] = _Held(None, whole, awaits_query=parts[0] not in permanent)
        for each in found:
            if may_fail(each.finding.reason):
                self._held[_key(each.gpu), each.finding.reason] = each

    @property
    def findings(self) -> list[Located]:
        held = [self._held[_RECORDED]] if _RECORDED in self._held else self._held.values()
        return [(each.gpu, each.finding) for each in held]

    def on(self, gpu: Gpu) -> list[GpuFinding]:
        return [each.finding for (key, _), each in self._held.items() if key == _key(gpu)]

    def update(self, gpus: Sequence[Gpu], findings: Sequence[Located]) -> None:
        shown = {
            (_key(gpu), finding.reason): _Held(gpu, finding)
            for gpu, finding in findings
            if finding.verdict is GpuVerdict.FAILED
        }
        if shown:
            self._held.pop(_RECORDED, None)
        for held in self._held.values():
            held.clean_probes = held.clean_probes + 1 if _is_disproved(held, gpus, findings) else 0
        kept = {key: held for key, held in self._held.items() if held.clean_probes < _CLEAN_PROBES}
        self._held = kept | shown


def _key(gpu: Gpu | None) -> str:
    return "" if gpu is None else gpu.uuid or gpu.pci_address or str(gpu.index)


def _is_disproved(held: _Held, gpus: Sequence[Gpu], findings: Sequence[Located]) -> bool:
    """Whether its GPUs were read, and the query that showed the failure has really answered."""
    if held.gpu:
        own = [gpu for gpu in gpus if _key(gpu) == _key(held.gpu)]
    else:
        own = [gpu for gpu in gpus if _key(gpu) in held.finding.text and gpu.uuid]
    # Where its GPU is not known or has been replaced, doubt of any GPU counts.
    if any(is_doubt(finding) for gpu, finding in findings if gpu is None or gpu in own or not own):
        return False
    if not held.awaits_query or not (query := SHOWN_BY.get(held.finding.reason)):
        return True
    return all(_has_answered(gpu, query) for gpu in own) and (
        bool(own) or not any(query in gpu.errors or _waits(gpu, query) for gpu in gpus)
    )


def _has_answered(gpu: Gpu, query: Query) -> bool:
    return gpu.health_answers[query] is not None and not _waits(gpu, query)


def _waits(gpu: Gpu, query: Query) -> bool:
    return query is Query.FABRIC and gpu.fabric is not None and gpu.fabric.state != "completed"
