"""A table in which no name breaks in two."""

from collections.abc import Iterator

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text

_BETWEEN_COLUMNS = 3
_LONGEST_RULE = 160


class WholeWordsTable(Table):
    """rich narrows the widest column, whatever is in it. Here none gets narrower than its longest word.

    Where those words do not fit side by side, each row becomes a paragraph. Cells are `Text` or `str`.
    """

    def __init__(self, *headings: str) -> None:
        columns = (Column(heading, overflow="fold") for heading in headings)
        super().__init__(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        texts = ["\n".join(map(str, (each.header, *each.cells))) for each in self.columns]
        widths = [max(map(cell_len, text.split("\n"))) for text in texts]
        least = [max(map(cell_len, text.split())) for text in texts]
        room = options.max_width - _BETWEEN_COLUMNS * (len(texts) - 1)
        if sum(least) > room:
            self.padding, room = (0, 1, 0, 0), room + len(texts) - 1
        if sum(least) > room:
            yield from self._paragraphs(console, options.max_width)
            return
        for _ in range(sum(widths) - room):
            yielding = (place for place, width in enumerate(widths) if width > least[place])
            widths[max(yielding, key=widths.__getitem__)] -= 1
        for column, width in zip(self.columns, widths, strict=True):
            column.width = width
        segments = (each for each in super().__rich_console__(console, options) if isinstance(each, Segment))
        for number, line in enumerate(Segment.split_lines(segments)):
            # One long cell in a pipe would pad every line to its length.
            length = cell_len("".join(each.text for each in line).rstrip())
            yield from Segment.adjust_line_length(line, min(length, _LONGEST_RULE) if number == 1 else length)
            yield Segment.line()

    def _paragraphs(self, console: Console, width: int) -> Iterator[Text]:
        for row in zip(*(each.cells for each in self.columns), strict=True):
            first, *rest = (
                Text.assemble((f"{column.header}: ", "bold"), cell if isinstance(cell, Text) else str(cell))
                for column, cell in zip(self.columns, row, strict=True)
                if str(cell) or column is self.columns[0]
            )
            yield first
            text = Text("; ").join(rest)
            indent = "  " * all(cell_len(word) <= width - 2 for word in text.plain.split())
            for line in text.wrap(console, max(width - len(indent), 1)):
                (indented := Text.assemble(indent, line)).rstrip()
                yield indented
