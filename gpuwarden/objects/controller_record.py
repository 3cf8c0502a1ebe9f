"""What the controller has done to a node. It is one annotation, written in the same patch as each act."""

from datetime import datetime
from functools import lru_cache
from typing import Annotated, Literal

import msgspec

from gpulabels.controller import RECORD_ANNOTATION
from gpuwarden.objects.node import Node
from kubeio.logs import shorten
from kubeio.objects import Json
from kubeio.stored import UnreadableError, read_stored

_VERSION = 1

Moment = Annotated[datetime, msgspec.Meta(tz=True)]
Method = Literal["taint", "cordon"]


class _Entry(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    pass


class Closure(_Entry, frozen=True):
    at: Moment
    method: Method
    why: str
    is_repeat: bool = False
    """The node had been reopened less than a week before, so only a person reopens it."""


class Opening(_Entry, frozen=True):
    """The removal of the start-up taint."""

    at: Moment
    missing: str = ""


class Lift(_Entry, frozen=True):
    at: Moment
    pause: str


class ControllerRecord(_Entry, frozen=True):
    version: int
    closed: Closure | None = None
    reopened_at: Moment | None = None
    overruled: Moment | None = None
    """The heartbeat of a dead agent's `False`, against which a person has reopened the node."""
    opened: Opening | None = None
    lifts: tuple[Lift, ...] = ()
    """Those of the last day."""

    def patch(self, **changes: object) -> Json:
        """The part of a node's merge patch that stores this record, with these fields changed."""
        text = msgspec.json.encode(msgspec.structs.replace(self, **changes)).decode()
        return {"metadata": {"annotations": {RECORD_ANNOTATION: text}}}


EMPTY = ControllerRecord(_VERSION)


def record_on(node: Node) -> ControllerRecord:
    """Empty too where it cannot be read, so ask `why_unreadable` before you write one."""
    return _read(node.annotations.get(RECORD_ANNOTATION))[0]


def why_unreadable(node: Node) -> str:
    return _read(node.annotations.get(RECORD_ANNOTATION))[1]


@lru_cache(maxsize=8192)
def _read(text: str | None) -> tuple[ControllerRecord, str]:
    if text is None:
        return EMPTY, ""
    try:
        return read_stored(text, ControllerRecord, _VERSION), ""
    except UnreadableError as error:
        return EMPTY, f"the annotation {RECORD_ANNOTATION} cannot be read: {shorten(str(error), 120)}"
