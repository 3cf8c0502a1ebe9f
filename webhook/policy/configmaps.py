"""A ConfigMap cut down to the config names that it offers."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from kubeio.documents import DocumentError, load_documents
from kubeio.objects import Json

_MANAGER_FILE = "config.yaml"


class Layout(Enum):
    NONE = auto()
    """It turns MIG off on every GPU."""
    UNIFORM = auto()
    MIXED = auto()
    """Several profiles, whichever GPU model the node has."""


@dataclass(frozen=True)
class Offer:
    keys: tuple[str, ...]
    """The device plugin has one config for each key."""
    mig: tuple[str, ...] | None
    """None if there is no readable list."""
    vgpu: tuple[str, ...] | None
    layouts: Mapping[str, Layout]


# Nodes of one model have equal generated ConfigMaps, so thousands are parsed once and share one `Offer`.
_SHARED: WeakValueDictionary[bytes, Offer] = WeakValueDictionary()


def offer_of(config_map: Json) -> Offer:
    data = _mapping(config_map.get("data"))
    keys = tuple(sorted(map(str, [*data, *_mapping(config_map.get("binaryData"))])))
    text = str(data.get(_MANAGER_FILE) or "").encode(errors="replace")
    digest = hashlib.sha256(msgspec.json.encode(list(map(ascii, keys))) + text).digest()
    if (offer := _SHARED.get(digest)) is None:
        offer = _SHARED[digest] = _parse(keys, text)
    return offer


def _parse(keys: tuple[str, ...], text: bytes) -> Offer:
    try:
        document = _mapping(next(iter(load_documents(text)), None))
    except DocumentError:
        document = {}
    mig, vgpu = (_mapping(document.get(section)) for section in ("mig-configs", "vgpu-configs"))
    layouts = {str(name): _layout(entries) for name, entries in mig.items()}
    return Offer(keys, tuple(layouts) or None, tuple(map(str, vgpu)) or None, layouts)


def _layout(entries: Any) -> Layout:
    """Entries with different device filters are for different GPU models, so they do not add up."""
    profiles_by_filter: dict[str, set[str]] = {}
    for entry in map(_mapping, entries if isinstance(entries, list) else ()):
        if entry.get("mig-enabled"):
            profiles = {name for name, count in _mapping(entry.get("mig-devices")).items() if count}
            profiles_by_filter.setdefault(str(entry.get("device-filter") or ""), set()).update(profiles)
    if not profiles_by_filter:
        return Layout.NONE
    on_every_model = profiles_by_filter.get("", set())
    mixed = all(len(profiles | on_every_model) > 1 for profiles in profiles_by_filter.values())
    return Layout.MIXED if mixed else Layout.UNIFORM


def _mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
