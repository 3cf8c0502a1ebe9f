"""Who wrote a node's labels, and when, by its `managedFields`."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from gpulabels.keys import (
    CC_MODE,
    MIG_CONFIG,
    NVIDIA_PREFIX,
    PLUGIN_CONFIG,
    VGPU_CONFIG,
    WORKLOAD_CONFIG,
    is_deploy_key,
)
from gpulabels.managers import MANAGERS, OPERATORS_FIELD_MANAGER
from gpulabels.rollout import ROLLED_KEYS
from kubeio.objects import dig, mapping, moment

_NVIDIAS_PROGRAMS = {OPERATORS_FIELD_MANAGER, *(each.field_manager for each in MANAGERS.values())}
_REQUEST_KEYS = {MIG_CONFIG, PLUGIN_CONFIG, VGPU_CONFIG, CC_MODE, WORKLOAD_CONFIG}
_STATE_KEYS = {each.state_key for each in MANAGERS.values()}


class LabelWrites(NamedTuple):
    """`Node` says what each is."""

    by_nvidias_programs: Mapping[str, str]
    config_setters: Mapping[str, str]
    asked_at: datetime | None
    switched_at: datetime | None


class _Owned(NamedTuple):
    nvidias: tuple[tuple[str, str], ...]
    rolled: tuple[tuple[str, str], ...]
    asks: bool
    switches: bool


def label_writes_in(entries: Sequence[Any]) -> LabelWrites:
    nvidias: tuple[tuple[str, str], ...] = ()
    rolled: tuple[tuple[str, str], ...] = ()
    asked, switched = [], []
    for entry in entries:
        if fields := mapping(entry, "fieldsV1", "f:metadata", "f:labels"):
            owned = _owned(str(dig(entry, "manager")), tuple(fields))
            nvidias, rolled = nvidias + owned.nvidias, rolled + owned.rolled
            if not dig(entry, "subresource") and (time := moment(entry, "time")):
                asked += [time] * owned.asks
                switched += [time] * owned.switches
    return LabelWrites(
        _shared(nvidias), _shared(rolled), max(asked, default=None), max(switched, default=None)
    )


@lru_cache(maxsize=256)
def _owned(manager: str, fields: tuple[object, ...]) -> _Owned:
    """Most nodes have the same."""
    keys = [str(field)[2:] for field in fields]
    return _Owned(
        tuple(
            (key, manager) for key in keys if manager in _NVIDIAS_PROGRAMS and key.startswith(NVIDIA_PREFIX)
        ),
        tuple((key, manager) for key in ROLLED_KEYS if key in keys),
        not _REQUEST_KEYS.isdisjoint(keys),
        any(key in _STATE_KEYS or is_deploy_key(key) for key in keys),
    )


@lru_cache(maxsize=256)
def _shared(pairs: tuple[tuple[str, str], ...]) -> Mapping[str, str]:
    return dict(pairs)
