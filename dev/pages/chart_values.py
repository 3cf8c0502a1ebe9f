"""The page of the chart's values, from values.yaml.

A mapping in block style is a section, and anything else is a value. The comment right above a value
describes it. A section with a comment gets a heading and a table of its own.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile

import yaml

from dev.chart import CHART
from dev.pages.markdown import code, page, prose, table

_OPENING = """
[Install](../guides/install.md) shows how to use the chart, and [rights](rights.md) lists what it grants. A
mistyped key, type, rule id or writer stops the render, with its name. So does a whole section that is left
blank, such as `webhook:` with nothing under it, because Helm then drops its defaults. Objects are named as
for the release `gpuwarden`.
"""


def chart_values_page() -> str:
    blocks = blocks_of((CHART / "values.yaml").read_text())
    return page("Chart values", "`charts/gpuwarden/values.yaml` and its comments", _OPENING, *blocks)


def blocks_of(values: str) -> list[str]:
    root = yaml.compose(values)
    assert root is not None
    return list(_section(root, "", values.splitlines()))


def _section(section: yaml.Node, prefix: str, lines: Sequence[str]) -> Iterator[str]:
    entries, rows = list(_entries(section, prefix, lines)), []
    for path, comment, value in entries:
        if not comment:
            raise ValueError(f"{path} has no comment in values.yaml")
        if not _is_section(value):
            default = lines[value.start_mark.line][value.start_mark.column :]
            rows.append((code(path), code(default), comment))
    yield table(("Value", "Default", "Meaning"), rows)
    for path, comment, value in entries:
        if _is_section(value):
            yield from (f"{'###' if prefix else '##'} {path}", comment)
            yield from _section(value, f"{path}.", lines)


def _entries(section: yaml.Node, prefix: str, lines: Sequence[str]) -> Iterator[tuple[str, str, yaml.Node]]:
    for key, value in section.value:
        path = prefix + key.value
        above = takewhile(lambda line: line.lstrip().startswith("#"), reversed(lines[: key.start_mark.line]))
        comment = prose(" ".join(line.lstrip().removeprefix("#") for line in reversed(list(above))))
        if _is_section(value) and not comment:
            yield from _entries(value, f"{path}.", lines)
        elif _is_section(value) or value.end_mark.line == key.start_mark.line:
            yield path, comment, value
        else:
            raise ValueError(f"the default of {path} in values.yaml must fit on its key's line")


def _is_section(node: yaml.Node) -> bool:
    return isinstance(node, yaml.MappingNode) and not node.flow_style
