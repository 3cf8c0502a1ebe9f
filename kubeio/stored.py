"""The one way to read what a release has stored under a version number."""

from typing import TypeVar

import msgspec

from kubeio.logs import shorten

T = TypeVar("T")


class UnreadableError(ValueError):
    """It is damaged, so it may be replaced."""


class NewerFormatError(UnreadableError):
    """A later release wrote it, so it must be left alone."""

    def __init__(self, version: int, newest: int) -> None:
        super().__init__(f"it has version {version}, and this release reads {newest}")
        self.version = version


class _Versioned(msgspec.Struct):
    version: int


def read_stored(text: str | bytes, kind: type[T], newest: int, version: int | str | bytes | None = None) -> T:
    """The version is a field of the JSON. A ConfigMap or a Secret has a key for it, which is `version`."""
    try:
        number = msgspec.json.decode(text, type=_Versioned).version if version is None else int(version)
        if 1 <= number <= newest:
            return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"it is damaged: {shorten(str(error), 200)}") from error
    raise NewerFormatError(number, newest) if number > newest else UnreadableError(f"it has version {number}")
