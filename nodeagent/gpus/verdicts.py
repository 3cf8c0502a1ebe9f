"""Many findings as one verdict, with a reason and a message."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kubeio.logs import printable
from nodeagent.gpus.readings import Gpu
from nodeagent.gpus.signals import FABRIC_NOT_READY, FABRIC_STALLED, GpuFinding, GpuVerdict

T = TypeVar("T")
# A finding and its GPU. None stands for the whole node.
Located = tuple[Gpu | None, GpuFinding]

WARNING_PREFIX = "warning: "
_MOST_FINDINGS_NAMED = 4
_MOST_BRIEFS = 12


@dataclass(frozen=True)
class Health:
    verdict: GpuVerdict
    reason: str
    message: str


@dataclass(frozen=True)
class JudgedGpu:
    gpu: Gpu
    findings: Sequence[GpuFinding]

    @property
    def health(self) -> Health:
        return summary([(None, finding) for finding in self.findings], "")


def summary(findings: Sequence[Located], all_well: str) -> Health:
    if not findings:
        return Health(GpuVerdict.HEALTHY, "Healthy", all_well)
    verdict = max((finding.verdict for _, finding in findings), key=list(GpuVerdict).index)
    worst = [(gpu, finding) for gpu, finding in findings if finding.verdict is verdict]
    if len(worst) > _MOST_FINDINGS_NAMED:
        worst = each_gpu_in_turn(worst, lambda each: each[0].title if each[0] else "")
    named, rest = worst[:_MOST_FINDINGS_NAMED], worst[_MOST_FINDINGS_NAMED:]
    texts = [f"{gpu.title}: {finding.text}" if gpu else finding.text for gpu, finding in named]
    if rest:
        texts.append(_in_brief([finding for _, finding in rest]))
    prefix = WARNING_PREFIX if verdict is GpuVerdict.HEALTHY else ""
    return Health(verdict, worst[0][1].reason, printable(prefix + "; ".join(texts)))


def each_gpu_in_turn(findings: Sequence[T], gpu_of: Callable[[T], Hashable]) -> list[T]:
    """One fault often brings a burst of findings, which must not crowd out another GPU's."""
    seen: Counter[Hashable] = Counter()
    turns = []
    for finding in findings:
        seen[gpu := gpu_of(finding)] += 1
        turns.append(seen[gpu])
    return [findings[at] for at in sorted(range(len(findings)), key=turns.__getitem__)]


def _in_brief(findings: Sequence[GpuFinding]) -> str:
    briefs = [finding.brief for finding in findings if finding.brief][:_MOST_BRIEFS]
    lead = ", among them " if len(briefs) < len(findings) else ": "
    return f"and {len(findings)} more" + (lead + ", ".join(briefs) if briefs else "")


def is_doubt(finding: GpuFinding) -> bool:
    """Whether it shows a fault, or could hide one. A fabric may rightly wait for a claim."""
    waits = finding.verdict is GpuVerdict.NOT_READY and finding.reason in (FABRIC_NOT_READY, FABRIC_STALLED)
    return finding.verdict is not GpuVerdict.HEALTHY and not waits
