"""Reads a user's JSON or YAML file, however it was saved."""

import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import yaml
from yaml.composer import Composer

from kubeio.logs import shorten

# Room for 5,000 nodes. YAML takes about ten times as long as JSON, and more memory.
MAX_YAML_BYTES = 128 * 2**20

# Anchors can make a few lines expand without bound.
_MOST_ALIASED_VALUES = 1_000_000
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


class _Loader(Composer, yaml.CSafeLoader):
    """libyaml's parser under Python's composer, because the one in C overflows the stack on deep nesting."""

    # Kubernetes reads a time and a bare `=` as text.
    yaml_constructors = {  # noqa: RUF012
        **yaml.CSafeLoader.yaml_constructors,
        "tag:yaml.org,2002:timestamp": yaml.CSafeLoader.construct_yaml_str,
        "tag:yaml.org,2002:value": yaml.CSafeLoader.construct_yaml_str,
    }

    def __init__(self, stream: bytes, unwanted: Collection[str]) -> None:
        yaml.CSafeLoader.__init__(self, stream)
        Composer.__init__(self)
        self._unwanted = unwanted

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        node.value = [
            (key, value)
            for key, value in node.value
            if not (value.id == "sequence" and key.id == "scalar" and key.value in self._unwanted)
        ]
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise DocumentError(f"line {key.start_mark.line + 1}: {_repeated(key.value)}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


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


def load_documents(data: bytes, *, unwanted: Collection[str] = ()) -> list[Any]:
    """Every document: YAML ones between `---`, or JSON ones end to end, with or without comments.

    A list under one of the keys `unwanted` is dropped as soon as it is read, to save memory.
    """
    with _explained():
        try:
            return _json_documents(data.decode(json.detect_encoding(data)), unwanted)
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            cause = str(error)
            if len(data) > _QUICK_YAML_BYTES and _is_cut_short(error):
                raise DocumentError(f"cut short, and so not JSON: {cause}") from error
        if len(data) > MAX_YAML_BYTES:
            limit = f"{MAX_YAML_BYTES // 2**20} MiB"
            raise DocumentError(f"not JSON ({cause}), and larger than the limit of {limit} for YAML")
        return _yaml_documents(data, unwanted)


def _is_cut_short(error: json.JSONDecodeError | UnicodeDecodeError) -> bool:
    """Whether the text was JSON until it ran out. YAML would only take long to fail there too."""
    if isinstance(error, UnicodeDecodeError):
        return error.end == len(error.object) and error.object[:64].lstrip(
            b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"
        ).startswith((b"{", b"["))
    ran_out = error.msg.startswith("Unterminated string") or _LAST_FRAGMENT.fullmatch(error.doc, error.pos)
    return bool(ran_out and _JSON_START.match(error.doc))


def _json_documents(text: str, unwanted: Collection[str]) -> list[Any]:
    try:
        return list(_end_to_end(text, unwanted))
    except json.JSONDecodeError as error:
        if not text.startswith(("#", "//", "/*"), error.pos):
            raise
    text = _UP_TO_COMMENT.sub(r"\1 \2", text)
    return list(_end_to_end(text, unwanted))


def _end_to_end(text: str, unwanted: Collection[str]) -> Iterator[Any]:
    def trimmed(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = _unique(pairs)
        for key in unwanted:
            if key in mapping and isinstance(mapping[key], list):
                del mapping[key]
        return mapping

    decoder = json.JSONDecoder(object_pairs_hook=trimmed)
    end = 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        document, end = decoder.raw_decode(text, space.end())
        yield document


def _yaml_documents(data: bytes, unwanted: Collection[str]) -> list[Any]:
    loaded = yaml.load_all(data, partial(_Loader, unwanted=unwanted))  # type: ignore[arg-type]
    documents = [document for document in loaded if document is not None]
    _refuse_expansion(documents, len(data) + _MOST_ALIASED_VALUES)
    return documents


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
    except (KeyError, AttributeError) as error:  # What PyYAML makes of `!!bool maybe`.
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


def _refuse_expansion(values: list[Any], budget: int) -> None:
    pending = [values]
    while pending:
        children = pending.pop()
        if (budget := budget - len(children) - 1) < 0:
            raise DocumentError("its aliases expand to too many values")
        pending += [
            list(child.values()) if isinstance(child, dict) else child
            for child in children
            if isinstance(child, dict | list)
        ]
