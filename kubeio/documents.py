"""Reads a user's JSON or YAML file, however it was saved."""

import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import yaml
from yaml.composer import Composer

from kubeio.logs import shorten

# Room for 5,000 nodes. YAML takes about ten times as long as JSON, and more memory.
MAX_YAML_BYTES = 128 * 2**20

# Anchors can make a few lines expand without bound.
_MOST_ALIASED_BYTES = 2**20
_BYTES_OF_A_VALUE = 16
# A CRD, the deepest of Kubernetes' objects, needs less than half. So our code may recurse over any document.
_DEEPEST = 100
# Python refuses to print a very long number, and takes quadratic time over one in base 60.
_LONGEST_NUMBER = 100
_TAG = "tag:yaml.org,2002:"
_PIECE_BYTES = 2**20
# Up to this size, trying YAML on what is not JSON takes no time worth saving.
_QUICK_YAML_BYTES = 64 * 2**10
_JSON_START = re.compile(r"[ \t\r\n\ufeff]*[{\[]")
# The start of a number, a literal or an escape, and then nothing. `---` and `...` end a YAML document.
_LAST_FRAGMENT = re.compile(r"(?!--|\.\.)[\w.+\\-]{0,12}\s*")
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
# JSON up to its next comment. The second group keeps the rest of a text that has no more.
_UP_TO_COMMENT = re.compile(
    r'((?:[^"#/]++|"(?:[^"\\\n]++|\\.)*+")*+)(?:(?:#|//)[^\r\n]*|/\*(?s:.*?)\*/|((?s:.*)))'
)


class DocumentError(ValueError):
    """The message names the cause and the place, but not the file."""


@dataclass(frozen=True)
class _Reading:
    unwanted: Collection[str]
    last_key_wins: bool
    most_aliased: int


class _Loader(Composer, yaml.CSafeLoader):
    """libyaml's parser under Python's composer, because the one in C overflows the stack on deep nesting."""

    def _number(self, node: yaml.ScalarNode) -> Any:
        if len(node.value) > _LONGEST_NUMBER:
            return self.construct_yaml_str(node)
        return yaml.CSafeLoader.yaml_constructors[node.tag](self, node)

    # Only what JSON can hold. Kubernetes reads a time and a bare `=` as text.
    yaml_constructors = {  # noqa: RUF012
        **yaml.CSafeLoader.yaml_constructors,
        **dict.fromkeys((f"{_TAG}timestamp", f"{_TAG}value"), yaml.CSafeLoader.construct_yaml_str),
        **dict.fromkeys((f"{_TAG}int", f"{_TAG}float"), _number),
        **dict.fromkeys((f"{_TAG}omap", f"{_TAG}pairs"), yaml.CSafeLoader.construct_yaml_seq),
        f"{_TAG}set": yaml.CSafeLoader.construct_yaml_map,
    }

    def __init__(self, stream: bytes, reading: _Reading) -> None:
        yaml.CSafeLoader.__init__(self, stream)
        Composer.__init__(self)
        self._reading, self._room = reading, reading.most_aliased

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias and node.end_mark is None:
            raise DocumentError(f"line {node.start_mark.line + 1}: an anchor holds one of its own aliases")
        pending: list[Any] = [node] if is_alias else []
        while pending:
            value = pending.pop().value
            self._room -= _BYTES_OF_A_VALUE + (len(value) if isinstance(value, str) else 0)
            if self._room < 0:
                limit = self._reading.most_aliased // 2**20
                raise DocumentError(f"its aliases expand to more than the limit of {limit} MiB")
            for each in () if isinstance(value, str) else value:
                pending += each if isinstance(each, tuple) else [each]
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Repeated keys are looked for here, before a merge brings in those that the mapping overrides."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in () if self._reading.last_key_wins else node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                if key.value in seen:
                    raise DocumentError(f"line {key.start_mark.line + 1}: {_repeated(key.value)}")
                seen.add(key.value)
        node.value = [
            (key, value)
            for key, value in node.value
            if not (value.id == "sequence" and key.id == "scalar" and key.value in self._reading.unwanted)
        ]
        return node


def read_limited(file: IO[bytes], limit: int) -> bytes:
    data = io.BytesIO()
    # In pieces, because one read would reserve the whole limit, however small the file.
    while piece := file.read(min(_PIECE_BYTES, limit + 1 - data.tell())):
        data.write(piece)
        if data.tell() > limit:
            raise DocumentError(f"larger than the limit of {limit // 2**20} MiB")
    return data.getvalue()


def load_document(data: bytes) -> Any:
    """The file's one document, or None for a file without any."""
    documents = load_documents(data)
    if len(documents) > 1:
        raise DocumentError(f"holds {len(documents)} documents; expected one")
    return documents[0] if documents else None


def load_documents(
    data: bytes,
    *,
    unwanted: Collection[str] = (),
    last_key_wins: bool = False,
    most_aliased: int = _MOST_ALIASED_BYTES,
) -> list[Any]:
    """Every document: YAML ones between `---`, or JSON ones end to end, with or without comments.

    A list under one of the keys `unwanted` is dropped as soon as it is read, to save memory.
    """
    with _explained():
        documents = _documents(data, _Reading(unwanted, last_key_wins, most_aliased))
        _refuse_depth(documents)
        return documents


def _documents(data: bytes, reading: _Reading) -> list[Any]:
    try:
        return _json_documents(data.decode(json.detect_encoding(data)), reading)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        cause = str(error)
        if len(data) > _QUICK_YAML_BYTES and _is_cut_short(error):
            raise DocumentError(f"cut short, and so not JSON: {cause}") from error
    if len(data) > MAX_YAML_BYTES:
        limit = f"{MAX_YAML_BYTES // 2**20} MiB"
        raise DocumentError(f"not JSON ({cause}), and larger than the limit of {limit} for YAML")
    loaded = yaml.load_all(data, partial(_Loader, reading=reading))  # type: ignore[arg-type]
    return [document for document in loaded if document is not None]


def _is_cut_short(error: json.JSONDecodeError | UnicodeDecodeError) -> bool:
    """Whether the text was JSON until it ran out. YAML would only take long to fail there too."""
    if isinstance(error, UnicodeDecodeError):
        return error.end == len(error.object) and error.object[:64].lstrip(
            b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"
        ).startswith((b"{", b"["))
    ran_out = error.msg.startswith("Unterminated string") or _LAST_FRAGMENT.fullmatch(error.doc, error.pos)
    return bool(ran_out and _JSON_START.match(error.doc))


def _json_documents(text: str, reading: _Reading) -> list[Any]:
    try:
        return list(_end_to_end(text, reading))
    except json.JSONDecodeError as error:
        if not text.startswith(("#", "//", "/*"), error.pos):
            raise
    text = _UP_TO_COMMENT.sub(r"\1 \2", text)
    return list(_end_to_end(text, reading))


def _end_to_end(text: str, reading: _Reading) -> Iterator[Any]:
    def trimmed(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs) if reading.last_key_wins else _unique(pairs)
        for key in reading.unwanted:
            if key in mapping and isinstance(mapping[key], list):
                del mapping[key]
        return mapping

    decoder = json.JSONDecoder(object_pairs_hook=trimmed)
    end = 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        document, end = decoder.raw_decode(text, space.end())
        yield document


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise DocumentError(f"neither JSON nor YAML: {place}{error.problem}") from error
    except yaml.reader.ReaderError as error:
        raise DocumentError(f"not UTF-8 text: {error.reason} at byte {error.position}") from error
    except RecursionError as error:
        raise DocumentError("nested too deeply") from error
    except ValueError as error:
        raise DocumentError(str(error)) from error
    except (LookupError, AttributeError, TypeError) as error:  # What PyYAML makes of `!!bool maybe`.
        raise DocumentError("a value does not fit its YAML tag") from error


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise DocumentError(_repeated(key))
            seen.add(key)
    return mapping


def _repeated(key: str) -> str:
    return f'the key "{shorten(key)}" appears twice'


def _refuse_depth(documents: list[Any]) -> None:
    level: Collection[Any] = [documents]
    for _ in range(_DEEPEST + 1):
        # By identity, as aliases share what they name.
        level = {
            id(child): child
            for each in level
            for child in (each.values() if isinstance(each, dict) else each)
            if isinstance(child, dict | list)
        }.values()
        if not level:
            return
    raise DocumentError(f"nested too deeply: the limit is {_DEEPEST} levels")
