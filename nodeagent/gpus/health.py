"""The verdict on a node, from a probe and from what earlier probes showed. No I/O."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from kubeio.logs import printable
from nodeagent.gpus.census import identity, take_census
from nodeagent.gpus.readings import Gpu, Probe, Query
from nodeagent.gpus.signals import FABRIC_NOT_READY, SHOWN_BY, Finding, Verdict, driver_findings, gpu_findings
from nodeagent.gpus.sysfs import BusGpu

PASSTHROUGH = "Passthrough"

# Errors come in bursts, and a warning that came and went with each would be a write each time.
_ECC_WARNING_PROBES = 10
_MOST_FINDINGS_NAMED = 4


@dataclass(frozen=True)
class Health:
    verdict: Verdict
    reason: str
    message: str


@dataclass(frozen=True)
class JudgedGpu:
    gpu: Gpu
    findings: Sequence[Finding]

    @property
    def health(self) -> Health:
        return _summary([("", finding) for finding in self.findings], "")


class Judge:
    def __init__(self, known: Sequence[Gpu] = (), failure: Health | None = None) -> None:
        """`known` and `failure` are what an earlier agent left on the node."""
        self.known = list(known)
        self.health = failure
        self.gpus: list[JudgedGpu] = []
        self._failed_for = {failure.reason} if failure else set()
        self._suspects: set[str] = set()
        self._ecc: dict[str, tuple[int, int]] = {}

    def assess(self, probe: Probe, bus: Sequence[BusGpu], withdrawn: str = "") -> Health:
        """`withdrawn` says which resources have less allocatable than capacity."""
        earlier, self._suspects = self._suspects, set()

        def escalated(subject: str, finding: Finding) -> Finding:
            if not finding.fails_if_repeated:
                return finding
            # A hang in the driver stops whichever call comes first, so it is not tied to one GPU.
            key = finding.reason + ("" if finding.reason == "NVMLHung" else subject)
            self._suspects.add(key)
            return replace(finding, verdict=Verdict.FAILED) if key in earlier else finding

        self.gpus = []
        if probe.count is not None:
            census = take_census(probe.gpus, self.known, bus)
            self.known = [identity(gpu) for gpu in census if gpu.index is not None]
            for gpu in census:
                own = [escalated(gpu.title, finding) for finding in gpu_findings(gpu)]
                self.gpus.append(JudgedGpu(gpu, own + self._rising_ecc(gpu)))

        findings = [("", escalated("", finding)) for finding in driver_findings(probe)]
        findings += [(each.gpu.title, finding) for each in self.gpus for finding in each.findings]
        if not self.gpus and bus and all(device.passthrough for device in bus):
            self.known = []
            return self.suspend(PASSTHROUGH, "every GPU is bound for passthrough")
        if probe.count == 0 and not self.gpus:
            findings.append(("", Finding(Verdict.NOT_READY, "NoGPUs", "NVML lists no GPU")))
        if withdrawn:
            self._suspects.add("withdrawn")
            if "withdrawn" in earlier:
                text = f"the device plugin has withdrawn a GPU, often the sign of an Xid: {withdrawn}"
                findings.append(("", Finding(Verdict.HEALTHY, "GPUWithdrawn", text)))

        count = len(self.gpus)
        health = _summary(findings, "1 GPU is healthy" if count == 1 else f"{count} GPUs are healthy")
        if health.verdict is Verdict.FAILED:
            self._failed_for = {f.reason for _, f in findings if f.verdict is Verdict.FAILED}
        elif self.health and self.health.verdict is Verdict.FAILED and not self._is_proof(findings):
            return self.health
        self.health = health
        return health

    def suspend(self, reason: str, message: str) -> Health:
        """No probe can be made. A failure stands, unless the GPUs have left the driver for good."""
        self.gpus = []
        self._suspects.clear()
        if not self.health or self.health.verdict is not Verdict.FAILED or reason == PASSTHROUGH:
            self.health = Health(Verdict.NOT_READY, reason, message)
        return self.health

    def _is_proof(self, findings: Sequence[tuple[str, Finding]]) -> bool:
        """Whether every GPU was read, and the queries that showed the failure have answered."""
        doubts = {finding.reason for _, finding in findings if finding.verdict is not Verdict.HEALTHY}
        unanswered = {query for each in self.gpus for query in each.gpu.errors}
        if FABRIC_NOT_READY in doubts:
            unanswered.add(Query.FABRIC)
        return doubts <= {FABRIC_NOT_READY} and unanswered.isdisjoint(map(SHOWN_BY.get, self._failed_for))

    def _rising_ecc(self, gpu: Gpu) -> list[Finding]:
        if gpu.uuid is None or gpu.ecc_uncorrected is None:
            return []
        before, warn_for = self._ecc.get(gpu.uuid, (gpu.ecc_uncorrected, 0))
        warn_for = _ECC_WARNING_PROBES if gpu.ecc_uncorrected > before else max(0, warn_for - 1)
        self._ecc[gpu.uuid] = (gpu.ecc_uncorrected, warn_for)
        return (
            [Finding(Verdict.HEALTHY, "ECCRising", "uncorrected ECC errors are rising")] if warn_for else []
        )


def _summary(findings: Sequence[tuple[str, Finding]], all_well: str) -> Health:
    if not findings:
        return Health(Verdict.HEALTHY, "Healthy", all_well)
    verdict = _worst(finding.verdict for _, finding in findings)
    worst = [(subject, finding) for subject, finding in findings if finding.verdict is verdict]
    texts = [f"{subject}: {finding.text}" if subject else finding.text for subject, finding in worst]
    if len(texts) > _MOST_FINDINGS_NAMED:
        texts[_MOST_FINDINGS_NAMED:] = [f"and {len(texts) - _MOST_FINDINGS_NAMED} more"]
    prefix = "warning: " if verdict is Verdict.HEALTHY else ""
    return Health(verdict, worst[0][1].reason, printable(prefix + "; ".join(texts)))


def _worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=list(Verdict).index)
