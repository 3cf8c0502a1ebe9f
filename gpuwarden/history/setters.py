"""Which program last wrote each `nvidia.com/` label, from the record that the API server keeps on a node.

That record, `managedFields`, has one time for each program: that of its last change to any field. So it
gives a limit for when a label was written, and never the moment.
"""

from datetime import datetime
from typing import NamedTuple

from gpulabels.keys import NVIDIA_PREFIX
from kubeio.objects import Json, listed, mapping, moment
from webhook.recording.writes import is_setting

# The API server's own names for writers whom it has forgotten, or never knew.
_NOBODY_IN_PARTICULAR = ("ancient-changes", "before-first-apply")


class Setter(NamedTuple):
    manager: str
    no_later_than: datetime | None


class Label(NamedTuple):
    key: str
    value: str
    is_setting: bool
    setters: list[Setter]
    """Several if more have applied the same value with a server-side apply. None if there is no record."""


def labels_of(node: Json) -> list[Label]:
    """The settings come first."""
    setters: dict[str, list[Setter]] = {}
    for entry in listed(node, "metadata", "managedFields"):
        if (manager := entry.get("manager")) and manager not in _NOBODY_IN_PARTICULAR:
            for field in mapping(entry, "fieldsV1", "f:metadata", "f:labels"):
                setters.setdefault(field.removeprefix("f:"), []).append(
                    Setter(manager, moment(entry, "time"))
                )
    labels = [
        Label(key, value, is_setting(key), setters.get(key, []))
        for key, value in mapping(node, "metadata", "labels").items()
        if key.startswith(NVIDIA_PREFIX)
    ]
    return sorted(labels, key=lambda label: (not label.is_setting, label.key))
