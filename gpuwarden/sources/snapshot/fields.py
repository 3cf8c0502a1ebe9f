"""How an allow-list is written: as functions that each copy only the fields that they name."""

from collections.abc import Callable
from typing import Any

from gpuwarden.evidence.masking import masked
from kubeio.objects import Json, mapping

Keep = Callable[[Any], Any]
"""Gives what stays of a value, or None."""


def only(names: str = "", /, **parts: Keep) -> Keep:
    """For a mapping or a list of them. `names` are plain values, or lists of those."""
    keeps = dict.fromkeys(names.split(), _plain) | parts

    def keep(value: Any) -> Any:
        if isinstance(value, list):
            return [keep(each) for each in value]
        if not isinstance(value, dict):
            return None
        return present({name: keeps[name](each) for name, each in value.items() if name in keeps})

    return keep


def entries(is_read: Callable[[str], object] = lambda _key: True, keep: Keep | None = None) -> Keep:
    """For a mapping whose keys are data, as labels and resources are."""
    return lambda value: {key: (keep or _plain)(each) for key, each in mapping(value).items() if is_read(key)}


def present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def message(text: Any) -> str | None:
    """Another program's."""
    return masked(text) if isinstance(text, str) else None


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(each) for each in value]
    return None if isinstance(value, dict) else value
