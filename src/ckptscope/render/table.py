"""Tables that stream. rich's own measure every row first, and take seconds for 10,000."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

from ckptscope.render.screen import Screen, Span, Styled, bold, text_of, width_of

_MEASURED_ROWS = 2000
_GAP = "  "
_NAME_ROOM = 40  # optional columns give way before names get less than this

Row = Sequence[Span]


class Column(NamedTuple):
    title: str
    right: bool = False
    optional: int = 0  # on a narrow terminal, the highest goes first


def number(title: str, optional: int = 0) -> Column:
    return Column(title, True, optional)


def print_table(
    screen: Screen, columns: Sequence[Column], rows: Iterable[Row], cut: bool = False
) -> None:
    """The first column holds names. One too long gets a line of its own, or with `cut` is cut."""
    rows = iter(rows)
    first = list(islice(rows, _MEASURED_ROWS))
    if not first:
        return
    widths = {
        at: max(len(column.title), used)
        for at, column in enumerate(columns)
        if (used := max(width_of(text_of(row[at])) for row in first)) or at == 0
    }
    if screen.width:
        _narrow(widths, columns, screen.width)
    layout = [(at, width, columns[at].right) for at, width in widths.items()]
    for row in chain([[bold(column.title) for column in columns]], first, rows):
        name = row[0]
        if screen.width and width_of(text_of(name)) > widths[0]:
            if cut:
                style = name.style if isinstance(name, Styled) else ""
                row = [Styled(screen.fit(text_of(name), widths[0]), style), *row[1:]]
            else:
                screen.line(name)
                row = ["", *row[1:]]
        spans: list[Span] = []
        for at, width, right in layout:
            cell = row[at]
            padding = " " * (width - width_of(text_of(cell)))
            spans += (padding, cell, _GAP) if right else (cell, padding, _GAP)
        screen.line(*spans[: -1 if layout[-1][2] else -2])


def _narrow(widths: dict[int, int], columns: Sequence[Column], available: int) -> None:
    def room() -> int:
        return available - sum(width + len(_GAP) for at, width in widths.items() if at)

    for at in sorted(widths, key=lambda at: -columns[at].optional):
        if columns[at].optional and room() < min(widths[0], _NAME_ROOM):
            del widths[at]
    widths[0] = min(widths[0], max(room(), 12))
