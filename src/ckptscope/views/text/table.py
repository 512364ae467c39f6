"""Tables that stream. rich's own measure every row first, and take seconds for 10,000."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from ckptscope.model.names import split_after_first_index
from ckptscope.views.text.screen import Screen, Span, bold, restyled, text_of, width_of

_MEASURED_ROWS = 2000
_MOST_RIVALS = 100
_GAP = "  "
_NAME_ROOM = 34  # optional columns give way before names get less than this

Row = Sequence[Span]


class Column(NamedTuple):
    title: str
    right: bool = False
    optional: int = 0  # on a narrow terminal, the highest goes first
    has_layers: bool = True  # of the first column: its names may go under headings


def number(title: str, optional: int = 0) -> Column:
    return Column(title, True, optional)


def print_table(
    screen: Screen, columns: Sequence[Column], rows: Iterable[Row], cut: bool = False
) -> None:
    """The first column holds names.

    Where they are too wide for a terminal, each layer becomes a heading over its tensors. A name
    that still doesn't fit gets a line of its own, or with `cut` is shortened.
    """
    if screen.takes_table(
        [column.title for column in columns], [column.right for column in columns], rows
    ):
        return
    rows = iter(rows)
    first = list(islice(rows, _MEASURED_ROWS))
    if not first:
        return
    widths = _widths(columns, first)
    if screen.width and widths[0] > _room_for_names(widths, screen.width):
        headed = list(_under_headings(first))
        if columns[0].has_layers and len(headed) - len(first) <= max(1, len(first) // 3):
            first, rows, widths = headed, _under_headings(rows), _widths(columns, headed)
        _narrow(widths, columns, screen.width)

    rivals = [text_of(row[0]) for row in first[:_MOST_RIVALS]]
    layout = [(at, width, columns[at].right) for at, width in widths.items()]
    for row in chain([[bold(column.title) for column in columns]], first, rows):
        name = row[0]
        if len(row) == 1:
            screen.paragraph("", name, 6)
            continue
        if screen.width and width_of(text_of(name)) > widths[0]:
            if not cut:
                screen.line(name)
            row = [
                restyled(name, screen.fit(text_of(name), widths[0], rivals)) if cut else "",
                *row[1:],
            ]
        spans: list[Span] = []
        for at, width, right in layout:
            cell = row[at]
            padding = " " * (width - width_of(text_of(cell)))
            spans += (padding, cell, _GAP) if right else (cell, padding, _GAP)
        screen.line(*spans[: -1 if layout[-1][2] else -2])


def table_width(columns: Sequence[Column], rows: Sequence[Row]) -> int:
    return sum(width + len(_GAP) for width in _widths(columns, rows).values()) - len(_GAP)


def _under_headings(rows: Iterable[Row]) -> Iterator[Row]:
    """A heading is a row of one cell."""
    heading = None
    for name, *cells in rows:
        if not cells or text_of(name).startswith(" "):  # a remark on the row before
            pass
        elif parts := split_after_first_index(text_of(name)):
            layer, rest = parts
            if layer != heading:
                yield [heading := layer]
            name = restyled(name, f"  {rest}")
        elif name:
            heading = None
        yield [name, *cells]


def _widths(columns: Sequence[Column], rows: Sequence[Row]) -> dict[int, int]:
    """By position. A column with nothing in it is left out."""
    full = [row for row in rows if len(row) > 1]
    used = [max(map(width_of, map(text_of, cells))) for cells in zip(*full, strict=True)]
    return {
        at: max(len(columns[at].title), width) for at, width in enumerate(used) if width or not at
    }


def _room_for_names(widths: dict[int, int], available: int) -> int:
    return available - sum(width + len(_GAP) for at, width in widths.items() if at)


def _narrow(widths: dict[int, int], columns: Sequence[Column], available: int) -> None:
    for at in sorted(widths, key=lambda at: -columns[at].optional):
        if columns[at].optional and _room_for_names(widths, available) < min(widths[0], _NAME_ROOM):
            del widths[at]
    widths[0] = min(widths[0], max(_room_for_names(widths, available), 12))
