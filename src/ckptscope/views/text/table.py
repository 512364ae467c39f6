"""Prints tables row by row, and makes them fit a narrow terminal.

rich's own tables measure every row first, and take seconds for 10,000.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from ckptscope.model.names import split_after_first_index
from ckptscope.views.text.screen import (
    LEAST_NAME_WIDTH,
    RecordingScreen,
    Screen,
    Span,
    bold,
    restyled,
    text_of,
    width_of,
)

_MEASURED_ROWS = 2000
_MOST_NAMES_COMPARED = 100  # when one is shortened
_GAP = "  "
_AMPLE_NAME_WIDTH = 34  # optional columns give way before names get less than this

Row = Sequence[Span]  # one of a single cell is a heading or a remark
Widths = dict[int, int]  # of the columns that are shown, by position


class Column(NamedTuple):
    """A table's column.

    Attributes:
        title: Its heading.
        right: Whether it is aligned to the right.
        optional: Above 0, it may be left out on a narrow terminal. The highest goes first.
        has_layers: For the first column, whether its names may go under their layers' headings.
    """

    title: str
    right: bool = False
    optional: int = 0
    has_layers: bool = True


def number(title: str, optional: int = 0) -> Column:
    """Return a column of numbers, which is aligned to the right."""
    return Column(title, right=True, optional=optional)


def print_table(
    screen: Screen, columns: Sequence[Column], rows: Iterable[Row], cut: bool = False
) -> None:
    """Print a table whose first column holds names. A column known to be empty is left out.

    Where the names are too wide for a terminal, each layer becomes a heading over its tensors. A
    name that still doesn't fit gets a line of its own, or with `cut` is shortened if it stays
    distinct.
    """
    if isinstance(screen, RecordingScreen):
        titles = [column.title for column in columns]
        screen.add_table(titles, [column.right for column in columns], rows)
        return

    later_rows = iter(rows)
    first_rows = list(islice(later_rows, _MEASURED_ROWS))
    if not first_rows:
        return
    keep_empty = len(first_rows) == _MEASURED_ROWS  # a later row may have a NaN or a remark
    widths = _measure(columns, first_rows, keep_empty)
    if screen.width and widths[0] > _room_for_names(widths, screen.width):
        if columns[0].has_layers and _are_headings_few(first_rows):
            first_rows = list(_under_headings(first_rows))
            later_rows = _under_headings(later_rows)
            widths = _measure(columns, first_rows, keep_empty)
        widths = _narrowed(widths, columns, screen.width)

    short_names = {}
    if cut and screen.width:
        names = [text_of(row[0]) for row in first_rows if len(row) > 1]
        short_names = _short_names(screen, names, widths[0])
    header = [bold(column.title) for column in columns]
    for row in chain([header], first_rows, later_rows):
        name = row[0]
        if len(row) == 1:
            screen.paragraph("", name, 6)
            continue
        if screen.width and width_of(text_of(name)) > widths[0]:
            if text_of(name) in short_names:
                name = restyled(name, short_names[text_of(name)])
            else:
                screen.line(name)
                name = ""
            row = [name, *row[1:]]
        screen.line(*_aligned(row, columns, widths))


def table_width(columns: Sequence[Column], rows: Sequence[Row]) -> int:
    """Return how wide a table is when nothing in it is cut."""
    widths = _measure(columns, rows)
    return sum(widths.values()) + len(_GAP) * (len(widths) - 1)


def _short_names(screen: Screen, names: Sequence[str], room: int) -> dict[str, str]:
    """Return each name as it fits in `room`, but for those that could then not be told apart."""
    compared = [name.lstrip() for name in names[:_MOST_NAMES_COMPARED]]
    short_names = {}
    for name in names:
        text = name.lstrip()
        indent = name.removesuffix(text)
        short_names[name] = indent + screen.fit(text, room - len(indent), compared)
    uses = Counter(short_names.values())
    return {name: short for name, short in short_names.items() if uses[short] == 1}


def _aligned(row: Row, columns: Sequence[Column], widths: Widths) -> list[Span]:
    """Return a row's cells with the spaces that put them in their columns."""
    spans: list[Span] = []
    gap = ""  # it is added only before another cell, so that no line ends in padding
    for position, width in widths.items():
        cell = row[position]
        if not (width or cell):
            continue
        padding = " " * (width - width_of(text_of(cell)))
        if columns[position].right:
            spans += (gap + padding, cell)
            gap = _GAP
        else:
            spans += (gap, cell)
            gap = padding + _GAP
    return spans


def _are_headings_few(rows: Sequence[Row]) -> bool:
    """Return whether headings would lengthen a table by no more than a third."""
    headings = len(list(_under_headings(rows))) - len(rows)
    return headings <= max(1, len(rows) // 3)


def _under_headings(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield the rows, with each layer's name taken out of them and made a heading."""
    heading = None
    for row in rows:
        name, *cells = row
        is_remark = not cells or text_of(name).startswith(" ")
        if is_remark or not name:
            yield row
            continue
        parts = split_after_first_index(text_of(name))
        if parts is None:
            heading = None
            yield row
            continue
        layer, rest = parts
        if layer != heading:
            heading = layer
            yield [heading]
        yield [restyled(name, f"  {rest}"), *cells]


def _measure(columns: Sequence[Column], rows: Sequence[Row], keep_empty: bool = False) -> Widths:
    """Return the width of the names, and of each other column that is shown."""
    full_rows = [row for row in rows if len(row) > 1]
    widths = {}
    for position, cells in enumerate(zip(*full_rows, strict=True)):
        widest = max(map(width_of, map(text_of, cells)))
        if widest or keep_empty or position == 0:
            widths[position] = max(widest, len(columns[position].title))
    return widths


def _room_for_names(widths: Widths, available: int) -> int:
    others = [width for position, width in widths.items() if position > 0]
    return available - sum(others) - len(_GAP) * len(others)


def _narrowed(widths: Widths, columns: Sequence[Column], available: int) -> Widths:
    """Return widths that fit: optional columns go first, and then the names lose room."""
    widths = dict(widths)
    wanted = min(widths[0], _AMPLE_NAME_WIDTH)
    optional = [position for position in widths if columns[position].optional]
    for position in sorted(optional, key=lambda position: -columns[position].optional):
        if _room_for_names(widths, available) < wanted:
            del widths[position]
    room = max(_room_for_names(widths, available), LEAST_NAME_WIDTH)
    widths[0] = min(widths[0], room)
    return widths
