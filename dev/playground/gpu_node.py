"""A GPU node: its cards, its MIG manager, what its device plugin offers, and an engine that reboots it."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from dev import machines
from dev.control_plane import NODES, ControlPlane
from dev.nvml import Gpu, StandIn, h100s
from dev.operator_objects import MIG_LAYOUTS
from dev.playground.gpu_operator import NAMESPACE, PLUGIN_APP
from dev.races.changes import MIG_STATE, SITES, Work
from dev.races.gpu_pool import GPUS
from dev.races.writers import MIG_CONFIG, Intent, Snapshot
from dev.writes import LabelPatch, account_client
from kubeio.client import PatchType
from kubeio.errors import ApiError
from kubeio.objects import Json

_PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
_MIG_CHANGE = next(each for each in SITES[0].changes if each.name == "MIG")
_STEPS_TO_REBOOT = 12


def cards_of(node: str) -> list[Gpu]:
    cards = h100s(GPUS)
    for index, card in enumerate(cards):
        identity = uuid.uuid5(uuid.NAMESPACE_DNS, f"{node}-{index}")
        card.uuid, card.serial = f"GPU-{identity}", str(identity.int)[:13]
    return cards


def _pods_of(app: str, pods: Sequence[Json]) -> list[Json]:
    return [each for each in pods if each["metadata"].get("labels", {}).get("app") == app]


class GpuNode:
    def __init__(self, plane: ControlPlane, name: str, folder: Path) -> None:
        self.name, self.folder, self.boot = name, folder, str(uuid.uuid4())
        self.nvml = StandIn(folder)
        self.nvml.write(cards_of(name))
        self._admin, self._path = plane.admin, f"{NODES}/{name}"
        self._manager = account_client(plane, "nvidia-mig-manager")
        self._layout = self._asked = "all-disabled"
        self._work: Iterator[None] = iter(())
        self._node: Json = {}
        self._pods: Sequence[Json] = ()

    def step(self, node: Json, pods: Sequence[Json]) -> None:
        self._node, self._pods = node, pods
        if node["status"]["nodeInfo"]["bootID"] != self.boot:
            self._admin.patch(f"{self._path}/status", machines.booted(self.boot), PatchType.STRATEGIC)
        self._offer()
        if next(self._work, "idle") == "idle":
            if machines.is_asked(node) and node["status"]["nodeInfo"]["bootID"] == self.boot:
                self._work = self._rebooting()
            elif (layout := self._labels.get(MIG_CONFIG, self._asked)) != self._asked:
                self._asked, self._work = layout, self._changing_to(layout)

    @property
    def _labels(self) -> Snapshot:
        return dict(self._node["metadata"]["labels"])

    def _label_as_manager(self, labels: LabelPatch) -> None:
        patch = {"metadata": {"labels": dict(labels)}}
        self._manager.patch(self._path, patch, params={"fieldManager": "nvidia-mig-manager"})

    def _delete(self, pods: Sequence[Json]) -> None:
        for each in pods:
            with suppress(ApiError):
                self._admin.delete(f"{_PODS}/{each['metadata']['name']}")

    def _offer(self) -> None:
        """As the device plugin and GPU Feature Discovery do."""
        made = {f"nvidia.com/mig-{name}": each * GPUS for name, each in MIG_LAYOUTS[self._layout].items()}
        has_plugin = bool(_pods_of(PLUGIN_APP, self._pods))
        counts = (made or {"nvidia.com/gpu": GPUS}) if has_plugin else {}
        old = {key: each for key, each in self._node["status"]["allocatable"].items() if "nvidia.com/" in key}
        new = dict.fromkeys(old, "0") | {key: str(each) for key, each in counts.items()}
        if new == old:
            return
        if has_plugin:
            stale = {key: None for key in self._labels if key.startswith("nvidia.com/mig-")}
            described = {f"{key}.count": str(each) for key, each in made.items()}
            labels = {**stale, **described, "nvidia.com/gpu.replicas": "0" if made else "1"}
            self._admin.patch(
                self._path, {"metadata": {"labels": labels}}, params={"fieldManager": "nfd-master"}
            )
        self._admin.patch(f"{self._path}/status", {"status": {"capacity": new, "allocatable": new}})

    def _changing_to(self, layout: str) -> Iterator[None]:
        if layout not in MIG_LAYOUTS:
            self._label_as_manager({MIG_STATE: "failed"})
            return
        seen: Snapshot = {}
        for step in _MIG_CHANGE.first_run:
            if step is Work.BEGINS:
                while _pods_of(PLUGIN_APP, self._pods):
                    yield
            elif isinstance(step, Work):
                self._layout = layout
                self._delete(_pods_of("nvidia-operator-validator", self._pods))
            elif step.intent is Intent.READ:
                seen = self._labels
            else:
                self._label_as_manager(step.patch(seen))
            yield

    def _rebooting(self) -> Iterator[None]:
        """The kernel log starts afresh, and the operator's CUDA test passes."""
        yield from [None] * _STEPS_TO_REBOOT
        self.nvml.kmsg.unlink()
        self.nvml, self.boot = StandIn(self.folder), str(uuid.uuid4())
        while machines.is_asked(self._node):
            yield
        test = {
            "metadata": {
                "generateName": "nvidia-cuda-validator-",
                "labels": {"app": "nvidia-cuda-validator"},
            },
            "spec": {
                "nodeName": self.name,
                "serviceAccountName": "nvidia-operator-validator",
                "restartPolicy": "Never",
                "containers": [{"name": "nvidia-cuda-validator", "image": "operand"}],
            },
        }
        name = self._admin.create(_PODS, test)["metadata"]["name"]
        self._admin.patch(f"{_PODS}/{name}/status", {"status": {"phase": "Succeeded"}})
