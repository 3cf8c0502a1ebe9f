"""A ConfigMap cut down to the configs that it offers."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakValueDictionary

from gpuconfig.mig_layouts import Entries, LayoutEntry
from kubeio.documents import DocumentError, load_documents
from kubeio.objects import Json, listed, mapping

_MANAGER_FILE = "config.yaml"
_MANAGER_LISTS = ("mig-configs", "vgpu-configs")
# Any ConfigMap may become the device plugin's, so the text of each is kept, unless it is large.
_MOST_KEPT_CHARACTERS = 16 * 2**10
# One for each node of the largest cluster. Short keys take eight times their length in memory.
_MOST_KEPT_KEYS = 5000


@dataclass(frozen=True)
class Offer:
    keys: tuple[str, ...]
    """The device plugin has one config for each key."""
    mig: tuple[str, ...] | None
    """None if there is no readable list."""
    vgpu: tuple[str, ...] | None
    entries: Mapping[str, Entries]
    texts: Mapping[str, str]
    has_too_many_keys: bool = False
    """Then `keys` is empty, and says nothing."""


# Nodes of one model have equal generated ConfigMaps, so thousands are parsed once and share one `Offer`.
_SHARED: WeakValueDictionary[bytes, Offer] = WeakValueDictionary()


def offer_of(config_map: Json) -> Offer:
    data = {str(key): str(text or "") for key, text in mapping(config_map, "data").items()}
    keys = tuple(sorted([*data, *map(str, mapping(config_map, "binaryData"))]))
    is_small = len(keys) <= _MOST_KEPT_KEYS and sum(map(len, data.values())) <= _MOST_KEPT_CHARACTERS
    texts = data if is_small else {}
    lists = data.get(_MANAGER_FILE, "")
    lists = lists if any(name in lists for name in _MANAGER_LISTS) else ""
    digest = hashlib.sha256(ascii((keys, texts, lists)).encode()).digest()
    if (offer := _SHARED.get(digest)) is None:
        offer = _SHARED[digest] = _parse(keys, lists, texts)
    return offer


def _parse(keys: tuple[str, ...], lists: str, texts: Mapping[str, str]) -> Offer:
    try:
        # As NVIDIA's managers read it.
        document = next(iter(load_documents(lists.encode(errors="replace"), last_key_wins=True)), None)
    except DocumentError:
        document = None
    mig, vgpu = (mapping(document, name) for name in _MANAGER_LISTS)
    entries = {str(name): tuple(map(LayoutEntry.of, listed(each))) for name, each in mig.items()}
    too_many = len(keys) > _MOST_KEPT_KEYS
    mig_names, vgpu_names = tuple(entries) or None, tuple(map(str, vgpu)) or None
    return Offer(() if too_many else keys, mig_names, vgpu_names, entries, texts, too_many)
