"""A MIG layout, as the MIG manager's config lists it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Self

from gpulabels.mig import Model
from kubeio.objects import mapping

_MOST_GPUS = 64


class Layout(Enum):
    NONE = auto()
    """It turns MIG off on every GPU."""
    UNIFORM = auto()
    MIXED = auto()
    """Several profiles, whichever GPU model the node has."""


@dataclass(frozen=True)
class LayoutEntry:
    models: str
    """Its `device-filter`, or "" for every model."""
    indexes: frozenset[int] | None
    """None for all of the GPUs."""
    is_enabled: bool
    profiles: Mapping[str, int]
    """The instances that each of those GPUs gets."""

    @classmethod
    def of(cls, entry: Any) -> Self:
        entry = mapping(entry)
        devices, is_enabled = entry.get("devices"), bool(entry.get("mig-enabled"))
        counts = mapping(entry, "mig-devices") if is_enabled else {}
        return cls(
            str(entry.get("device-filter") or ""),
            frozenset(each for each in devices if isinstance(each, int))
            if isinstance(devices, list)
            else None,
            is_enabled,
            {str(name): count for name, count in counts.items() if isinstance(count, int) and count > 0},
        )


Entries = tuple[LayoutEntry, ...]


def profiles_of(entries: Entries) -> set[str]:
    return {profile for entry in entries for profile in entry.profiles}


def variants_of(entries: Entries) -> list[Entries]:
    """The entries that apply together, once for each filter. No label tells which filter a node meets."""
    filters = dict.fromkeys(entry.models for entry in entries if entry.models)
    return [tuple(each for each in entries if each.models in ("", name)) for name in filters] or [entries]


def variants_for(model: Model | None, entries: Entries) -> list[Entries]:
    """Those whose profiles this model has."""
    return [each for each in variants_of(entries) if model is None or all(map(model.has, profiles_of(each)))]


def kind_of(entries: Entries) -> Layout:
    enabled = tuple(entry for entry in entries if entry.is_enabled)
    if not enabled:
        return Layout.NONE
    return (
        Layout.MIXED if all(len(profiles_of(each)) > 1 for each in variants_of(enabled)) else Layout.UNIFORM
    )


def splits_only_some(variant: Entries, gpus: int) -> bool:
    """`gpus` is 0 if it is unknown, and then only the GPUs that the entries name are considered."""
    indexes = (
        range(min(gpus, _MOST_GPUS))
        if gpus
        else {index for entry in variant for index in entry.indexes or ()}
    )
    modes = {
        next(
            (each.is_enabled for each in reversed(variant) if each.indexes is None or index in each.indexes),
            False,
        )
        for index in indexes
    }
    return len(modes) > 1
