"""The agent's state for Prometheus. What is unknown has no sample, and a GPU that has left leaves none."""

from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kubeio.logs import printable
from nodeagent.gpus.readings import Gpu
from nodeagent.gpus.signals import GpuVerdict
from nodeagent.gpus.verdicts import JudgedGpu
from nodeagent.monitor.state import AgentState

_VERSION = version("gpuwarden")
_GPU_LABELS = ("gpu", "uuid", "pci_address")
_HEALTH_VALUES = {GpuVerdict.HEALTHY: 1, GpuVerdict.FAILED: 0}


def _remaps(field: str) -> Callable[[Gpu], float | None]:
    return lambda gpu: getattr(gpu.remapped_rows, field, None)


_READINGS: dict[str, tuple[str, Callable[[Gpu], float | None]]] = {
    "memory_total_bytes": ("The GPU's memory.", lambda gpu: gpu.memory_bytes),
    "memory_used_bytes": ("Memory in use, less the driver's reserve.", lambda gpu: gpu.memory_used_bytes),
    "temperature_celsius": ("Core temperature.", lambda gpu: gpu.temperature_celsius),
    "ecc_corrected_errors": ("Corrected ECC errors since the driver loaded.", lambda gpu: gpu.ecc_corrected),
    "ecc_uncorrected_errors": (
        "Uncorrected ECC errors since the driver loaded.",
        lambda gpu: gpu.ecc_uncorrected,
    ),
    "remapped_rows_correctable": (
        "Memory rows taken out of use for correctable errors.",
        _remaps("correctable"),
    ),
    "remapped_rows_uncorrectable": (
        "Memory rows taken out of use for uncorrectable errors.",
        _remaps("uncorrectable"),
    ),
    "remap_pending": ("1 if a row remap waits for a reset.", _remaps("pending")),
    "remap_failed": ("1 if a row remap has failed.", _remaps("failed")),
}


class _Snapshot:
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


def exposition(state: AgentState, now: float, skew: float, waiting_pods: int) -> bytes:
    return generate_latest(_Snapshot(families(state, now, skew, waiting_pods)))


def families(state: AgentState, now: float, skew: float, waiting_pods: int) -> list[Metric]:
    return [*_agent_metrics(state, now, skew, waiting_pods), *_log_metrics(state), *_gpu_metrics(state.gpus)]


def _agent_metrics(state: AgentState, now: float, skew: float, waiting_pods: int) -> Iterator[Metric]:
    build = GaugeMetricFamily(
        "gpuwarden_build_info", "1 for the running version.", labels=["component", "version"]
    )
    build.add_metric(["agent", _VERSION], 1)
    saved = GaugeMetricFamily(
        "gpuwarden_agent_state_saved",
        "0 while agent.json or xids.json cannot be saved. The message of GPUHealthy gives the cause.",
        labels=["file"],
    )
    for file, problem in state.save_problems.items():
        saved.add_metric([file], not problem)
    verdict = GaugeMetricFamily(
        "gpuwarden_agent_verdict", "1 for the node's verdict, 0 for the other two.", labels=["verdict"]
    )
    probes = CounterMetricFamily("gpuwarden_agent_probes", "Probes, by their verdict.", labels=["verdict"])
    for each in GpuVerdict:
        verdict.add_metric([each], each is state.health_at(now).verdict)
        probes.add_metric([each], state.probes[each])
    writes = CounterMetricFamily("gpuwarden_agent_node_writes", "Patches of the Node.", labels=["result"])
    for result in ("written", "conflict", "failed"):
        writes.add_metric([result], state.writes[result])
    ages = GaugeMetricFamily(
        "gpuwarden_agent_pause_age_seconds", "The age of each pause on the node.", labels=["pause"]
    )
    for pause, start in state.maintenance.pauses().items():
        ages.add_metric([pause], now - start)
    # One series, and the oldest, so that an alert's labels do not change with each further fault.
    fault = GaugeMetricFamily(
        "gpuwarden_agent_fault",
        "1 for the oldest fault that stands, with a reason such as GPULost or XidError 79.",
        labels=["reason", "gpu", "uuid"],
    )
    if oldest := state.oldest_fault:
        reason = oldest.reason if oldest.xid is None else f"{oldest.reason} {oldest.xid}"
        fault.add_metric(
            [printable(reason), "" if oldest.gpu is None else str(oldest.gpu), printable(oldest.uuid)], 1
        )
    yield from (build, saved, verdict, fault, probes, writes, ages)

    for name, text, value in (
        ("operands_stuck", "1 if a pause has lasted too long.", bool(state.maintenance.stuck(now))),
        ("preflight_waiting_pods", "Pods whose preflight check waits, up to 1,024.", waiting_pods),
        ("probe_duration_seconds", "How long the latest probe took.", state.probe_seconds),
        (
            "last_probe_timestamp_seconds",
            "When the latest probe ended.",
            state.probed_at and state.probed_at + skew,
        ),
    ):
        yield GaugeMetricFamily(f"gpuwarden_agent_{name}", text, value)


def _log_metrics(state: AgentState) -> Iterator[Metric]:
    labels = ("xid", "pci_address", "severity")
    meaning = (
        "Errors that the driver has logged, such as xid-79 or sxid-20034, by their severity outside a trial. "
        "Past 256 series, xid is other."
    )
    xids = CounterMetricFamily("gpuwarden_gpu_xids", meaning, labels=labels)
    for series, count in state.xids.counts.items():
        xids.add_metric(series, count)
    yield xids
    name = "gpuwarden_agent_kernel_log"
    yield GaugeMetricFamily(f"{name}_readable", "1 if the kernel log can be read.", not state.log_problem)
    yield CounterMetricFamily(
        f"{name}_overruns", "Times that the kernel overwrote unread records.", state.log_overruns
    )


def _gpu_metrics(gpus: list[JudgedGpu]) -> Iterator[Metric]:
    def family(name: str, text: str, values: Iterable[float | None]) -> Metric:
        metric = GaugeMetricFamily(f"gpuwarden_gpu_{name}", text, labels=_GPU_LABELS)
        for gpu, value in zip((each.gpu for each in gpus), values, strict=True):
            if value is not None:
                index = "" if gpu.index is None else str(gpu.index)
                metric.add_metric([index, printable(gpu.uuid or ""), gpu.pci_address or ""], value)
        return metric

    healthy = (_HEALTH_VALUES.get(each.health.verdict) for each in gpus)
    yield family("healthy", "1 if healthy, 0 if failed, absent while not ready.", healthy)
    for name, (text, read) in _READINGS.items():
        yield family(name, text, (read(each.gpu) for each in gpus))
