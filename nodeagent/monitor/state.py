"""All that the agent knows, and what follows from it. No I/O and no clock: the callers bring both."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gpulabels import agent, operands
from gpulabels.keys import Labels
from gpulabels.operands import VM_PASSTHROUGH, VM_VGPU
from kubeio.objects import Json
from kubeio.stored import NewerFormatError
from nodeagent.gpus.gfd import is_complete, whole_gpu_values
from nodeagent.gpus.health import PASSTHROUGH, Judge
from nodeagent.gpus.readings import Gpu, Probe
from nodeagent.gpus.severity import Severities
from nodeagent.gpus.signals import GpuVerdict
from nodeagent.gpus.sysfs import BusGpu
from nodeagent.gpus.verdicts import Health, JudgedGpu
from nodeagent.monitor import stored
from nodeagent.monitor.conditions import (
    Update,
    healthy_condition,
    plan_update,
    stuck_condition,
)
from nodeagent.monitor.failure_id import FailureId
from nodeagent.monitor.labels import Description, GfdWatch, Published, wanted_labels
from nodeagent.monitor.maintenance import Maintenance, workload
from nodeagent.monitor.node_facts import recorded_failure, withdrawn
from nodeagent.monitor.settings import Settings
from nodeagent.xids.faults import Faults, XidLedger
from nodeagent.xids.verdict import combined, with_logged

_OWN_KEYS = {"product": agent.PRODUCT_LABEL, "count": agent.COUNT_LABEL, "memory": agent.MEMORY_LABEL}
# Well within the minute for which a preflight check waits.
_FIRST_PROBE_SECONDS = 20
_STARTING = Health(GpuVerdict.NOT_READY, "Starting", "no probe has ended yet")


class AgentState:
    def __init__(self, settings: Settings, clocks: stored.Clocks, xids: XidLedger | None = None) -> None:
        self.settings = settings
        self.node: Json | None = None
        self._severities = Severities(settings.severities, settings.trial)
        self.judge = Judge(severities=self._severities)
        self.xids = Faults(self._severities, xids or XidLedger(stored.VERSION))
        self.log_problem = ""
        self.log_overruns = 0
        self._first_seen_at: float | None = None
        self.maintenance = Maintenance(settings.stuck_after, settings.settle, clocks.since)
        self.probed_at: float | None = None
        self.probe_seconds: float | None = None
        self.probes: Counter[str] = Counter()
        self.writes: Counter[str] = Counter()
        self._gfd = GfdWatch(settings.gfd_wait, clocks.gfd_active, clocks.gfd_gone_at)
        self._node_uid = clocks.node_uid
        self._published = Published(dict(clocks.published))
        self._failure_id = FailureId()
        self._description = Description()
        self._workload: str | None = None
        self._inventory: str | None = None
        self._last_seen: tuple[str, str | None] = ("", None)
        self._inventory_is_newer = False

    @property
    def clocks(self) -> stored.Clocks:
        return stored.Clocks(
            stored.VERSION,
            dict(self.maintenance.since),
            self._gfd.active,
            self._gfd.gone_at,
            self._node_uid,
            published=dict(self._published.values),
        )

    @property
    def health(self) -> Health:
        """For `/verdict`. A failure that an earlier agent recorded makes a pod wait for our own probe."""
        known = self.judge.health
        if not known or (self.probed_at is None and known.verdict is not GpuVerdict.NOT_READY):
            if self.xids.failing:
                return self._with_log(known) or _STARTING
            message = _STARTING.message if self.node else "the node has not been read from the API server"
            return replace(_STARTING, message=message + (f"; earlier, {known.message}" if known else ""))
        return self._with_log(known) or known

    def health_at(self, now: float) -> Health:
        """A recorded failure counts after all if our probe hangs or is held, or pods would outwait it."""
        is_late = self._first_seen_at is not None and now - self._first_seen_at >= _FIRST_PROBE_SECONDS
        return (is_late and self._with_log(self.judge.health)) or self.health

    @property
    def gpus(self) -> list[JudgedGpu]:
        return with_logged(self.judge.gpus, self.xids.findings(self.judge.known))

    @property
    def sound_gpus(self) -> list[Gpu]:
        """Those on which a pod may start though the node has failed. None, if the fault is the node's."""
        failed = {fault.error.address for fault in self.xids.failing}
        if not failed <= {gpu.pci_address for gpu in self.judge.census}:  # A switch, or who knows which GPU.
            return []
        return [gpu for gpu in self.judge.sound if gpu.pci_address not in failed]

    def see_node(self, node: Json | None, now: float) -> bool:
        """Returns whether what was known of the GPUs has been dropped, which calls for a probe."""
        self.node = node
        if node is None:
            return False
        self._adopt(node["metadata"]["uid"])
        self.maintenance.observe(self._part("labels"), now)
        self._watch_gfd(now)
        self._failure_id.observe(node)
        self.xids.release(self._part("annotations").get(agent.RELEASE_ANNOTATION))

        uid, text = node["metadata"]["uid"], self._part("annotations").get(agent.INVENTORY_ANNOTATION)
        (last_uid, last_text), self._last_seen = self._last_seen, (uid, text)
        inventory = self._read_inventory(text) if text != last_text else None
        mode = workload(self._part("labels"))
        if self._workload is None:
            self._workload = inventory.workload if inventory else mode
            self._first_seen_at = now
            self.judge = Judge(
                inventory.known() if inventory else (), recorded_failure(node), self._severities
            )
        removed_by_admin = uid == last_uid and last_text is not None and text is None
        if mode == self._workload and not removed_by_admin:
            return False
        self._workload, self.judge = mode, Judge(severities=self._severities)
        self._inventory = None if removed_by_admin else stored.inventory_text((), mode, None)
        return True

    def may_probe(self, vgpu_manager_is_ready: bool, now: float) -> bool:
        """If not, the verdict says why."""
        if self.node is None:  # Nothing is known of its pauses.
            return False
        if self._workload == VM_PASSTHROUGH:
            self.judge.suspend(PASSTHROUGH, "not probed: this node passes its GPUs through to VMs")
        elif pause := self.maintenance.probes_wait_for(now):
            self.judge.suspend("Maintenance", f"not probed while the {pause.owner} is at work")
        elif self._workload == VM_VGPU and not vgpu_manager_is_ready:
            self.judge.suspend("VGPUManagerNotReady", "not probed until the vGPU manager is ready")
        else:
            return True
        self._description = Description()
        return False

    def see_probe(
        self,
        probe: Probe,
        bus: Sequence[BusGpu],
        gfd: Labels,
        took: float,
        now: float,
        driver_is_ready: bool = True,
    ) -> None:
        paused = bool(self.maintenance.pauses())
        settled = not paused and (driver_is_ready or not operands.is_on(self._part("labels"), "driver"))
        health = self.judge.assess(probe, bus, "" if paused else withdrawn(self.node or {}), now, settled)
        self.xids.see_gpus(probe.gpus, now - took)
        self.probed_at, self.probe_seconds = now, took
        self.probes[health.verdict] += 1
        own = {
            _OWN_KEYS[key]: str(value) for key, value in whole_gpu_values(probe).items() if key in _OWN_KEYS
        }
        self._description = Description({**own, **gfd}, is_complete(probe))
        if probe.count is not None or health.reason == PASSTHROUGH:
            gpus = [each.gpu for each in self.judge.gpus]
            self._inventory = stored.inventory_text(gpus, self._workload or "", probe.driver_version)

    def next_update(self, now: float, skew: float = 0) -> Update | None:
        """`skew` turns `now` into the wall clock's time, which is what the Node shows."""
        self.xids.expire(now)
        if self.node is None:
            return None
        self._watch_gfd(now)
        if not self.maintenance.may_write(now):
            return None
        health = self._with_log(self.judge.health)
        conditions = [healthy_condition(health)] if health else []
        stuck = {pause: start + skew for pause, start in self.maintenance.stuck(now).items()}
        conditions.append(stuck_condition(self.settings.node_name, stuck))
        edited = self._published.edited_keys(self.node["metadata"])
        labels = wanted_labels(
            self._part("labels"),
            self._part("annotations"),
            health.verdict if health else None,
            self._description,
            self.settings.publish_gfd_labels and self._gfd.is_free,
            lambda: self._failure_id.wanted(self.xids.failing),
            edited,
        )
        self._published.remember(labels)
        inventory = None if self._inventory_is_newer else self._inventory
        return plan_update(
            self.node, conditions, labels, inventory, now + skew, self.settings.heartbeat, edited
        )

    def _with_log(self, health: Health | None) -> Health | None:
        return combined(health, self.xids.findings(self.judge.known), self.log_problem)

    def _adopt(self, uid: str) -> None:
        """The clocks belong to one Node. A file without a UID is taken for this Node's."""
        if self._node_uid not in (None, uid):
            self.maintenance = Maintenance(self.settings.stuck_after, self.settings.settle, {})
            self._gfd = GfdWatch(self.settings.gfd_wait)
            self._published = Published({})
        self._node_uid = uid

    def _part(self, name: str) -> Labels:
        return (self.node["metadata"].get(name) or {}) if self.node else {}

    def _watch_gfd(self, now: float) -> None:
        operands_held = self.maintenance.probes_wait_for(now) is not None
        self._gfd.observe(self._part("annotations"), operands_held, now)

    def _read_inventory(self, text: str | None) -> stored.Inventory | None:
        self._inventory_is_newer = False
        try:
            return stored.read_inventory(text) if text else None
        except NewerFormatError:
            self._inventory_is_newer = True
            return None
