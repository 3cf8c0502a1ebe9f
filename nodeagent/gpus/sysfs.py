"""What the kernel says about NVIDIA's PCI devices, with or without a driver."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_NVIDIA = "0x10de"
_MODES = {"0x030000": "graphics", "0x030200": "compute"}
_CONFIG_BYTES = 256


@dataclass(frozen=True)
class BusGpu:
    address: str
    mode: str
    passthrough: bool
    # The PCI device id.
    model: str = ""


@dataclass(frozen=True)
class VgpuGuest:
    present: bool
    host_driver_version: str = ""
    host_driver_branch: str = ""


def bus_gpus(sysfs: Path) -> list[BusGpu]:
    """Physical GPUs: no NVSwitch, audio function, SR-IOV function, or console card left to nouveau."""
    return [
        BusGpu(device.name, mode, _is_for_passthrough(device), _text(device / "device"))
        for device in _nvidia_devices(sysfs)
        if (mode := _MODES.get(_text(device / "class")))
        and not (device / "physfn").is_symlink()
        and _driver(device) != "nouveau"
    ]


def machine_name(sysfs: Path) -> str:
    return _text(sysfs / "class/dmi/id/product_name")


def vgpu_guest(sysfs: Path) -> VgpuGuest | None:
    """None when it cannot be told: without privilege the kernel shows only the start of config space."""
    guest = VgpuGuest(present=False)
    for device in _nvidia_devices(sysfs):
        try:
            with (device / "config").open("rb", buffering=0) as file:
                config = file.read(_CONFIG_BYTES)
        except OSError:
            return None
        if len(config) < _CONFIG_BYTES:
            return None
        if (capability := _vendor_capability(config))[3:5] == b"VF":
            guest = VgpuGuest(True, *_host_driver(capability[5:]))
    return guest


def _nvidia_devices(sysfs: Path) -> Iterator[Path]:
    return (path for path in sorted(sysfs.glob("bus/pci/devices/*")) if _text(path / "vendor") == _NVIDIA)


def _driver(device: Path) -> str:
    return (device / "driver").resolve().name


def _is_for_passthrough(device: Path) -> bool:
    # The override is set first, so it covers the moment in which the GPU has no driver.
    drivers = (_driver(device), _text(device / "driver_override"))
    return any("vfio" in driver or driver in ("pci-stub", "pciback") for driver in drivers)


def _vendor_capability(config: bytes) -> bytes:
    has_capabilities = config[0x06] & 0x10
    offset = config[0x34] if has_capabilities else 0
    seen = set()
    while 0 < offset < len(config) - 2 and offset not in seen:
        seen.add(offset)
        kind, following, length = config[offset : offset + 3]
        if kind == 0x09:
            return config[offset : offset + length]
        offset = following
    return b""


def _host_driver(records: bytes) -> tuple[str, str]:
    """Records begin with their kind and length. Kind 0 holds two texts of ten bytes."""
    while len(records) > 1 and records[0] and records[1]:
        records = records[records[1] :]
    if len(records) < 22 or records[0]:
        return "", ""
    version, branch = (records[at : at + 10].strip(b"\0").decode("ascii", "ignore") for at in (2, 12))
    return version, branch


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
