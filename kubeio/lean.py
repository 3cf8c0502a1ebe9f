"""Decodes a long list one object at a time, and skips the parts of each that nothing reads.

A whole page decoded at once takes far more memory, and longer to decode and free.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

import msgspec

from kubeio.answers import json_object
from kubeio.objects import Json


class _Envelope(TypedDict, total=False):
    metadata: Any
    items: list[msgspec.Raw]


_ENVELOPE = msgspec.json.Decoder(_Envelope)


class _LazyItems:
    def __init__(self, texts: Sequence[msgspec.Raw], decoder: msgspec.json.Decoder[Json]) -> None:
        self._texts, self._decoder = texts, decoder

    def __len__(self) -> int:
        return len(self._texts)

    def __iter__(self) -> Iterator[Json | None]:
        for text in self._texts:
            try:
                yield self._decoder.decode(text)
            except (ValueError, RecursionError):
                yield json_object(bytes(text))


class LeanDecoder:
    def __init__(self, kept: type) -> None:
        """`kept` is a TypedDict of the fields to decode. What does not fit it is decoded whole."""
        self._decoder: msgspec.json.Decoder[Json] = msgspec.json.Decoder(kept)

    def __call__(self, data: bytes | bytearray) -> Json | None:
        try:
            page = _ENVELOPE.decode(data)
        except (ValueError, RecursionError):
            return json_object(data)
        return {**page, "items": _LazyItems(page["items"], self._decoder)} if "items" in page else {**page}
