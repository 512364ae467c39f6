"""A grid of errors, as shades."""

from collections.abc import Mapping, Sequence
from math import inf

from ckptscope.model.heat import EQUAL, HeatScale
from ckptscope.views.document import Document, Grid
from ckptscope.views.text.screen import Screen, Span, Styled, bold, dim, width_of

_SHADES = (Styled("░", "blue"), Styled("▒", "cyan"), Styled("▓", "yellow"), Styled("█", "red"))


def print_grid(
    screen: Screen,
    title: str,
    columns: Sequence[int],
    rows: Mapping[str, Mapping[int, float]],
    scale: HeatScale,
    labels: Sequence[str] = (),
) -> None:
    """`labels` are for the columns, in place of their numbers."""
    names = dict(zip(columns, labels or map(str, columns), strict=True))

    def cell(error: float | None) -> Span:
        if error is None or error == EQUAL:
            return " " if error is None else dim("·")
        return Styled("!", "bold red") if error == inf else _SHADES[scale.level(error)]

    if isinstance(screen, Document):
        cells_by_row = {
            screen.censor(label): [cell(row.get(column)) for column in columns]
            for label, row in rows.items()
        }
        screen.blocks.append(
            Grid(screen.censor(title), list(names.values()), cells_by_row, _legend(scale, rows))
        )
        return
    margin = min(max(map(width_of, (title, *rows))), screen.width // 2 if screen.width else 1000)
    room = max(8, (screen.width or 1000) - margin - 2)
    digits = max(map(len, names.values()))
    size = next((size for size in (max(3, digits + 1), 3, 2) if size * len(columns) <= room), 1)
    every = 1 if size > digits else max(5, -(-(digits + 1) // size))
    for start in range(0, len(columns), room):
        shown = columns[start : start + room]
        ticks = "".join(names[column].ljust(every * size) for column in shown[::every])
        screen.line(bold(screen.fit(title, margin).ljust(margin + 2)), dim(ticks[:room].rstrip()))
        for label, row in rows.items():
            cells = (
                span
                for column in shown
                for span in (*[cell(row.get(column))] * max(1, size - 1), " " * (size > 1))
            )
            screen.line(screen.fit(label, margin, rows).ljust(margin + 2), *cells)
    screen.text(dim(_legend(scale, rows)))


def _legend(scale: HeatScale, rows: Mapping[str, Mapping[int, float]]) -> str:
    unknown = "   ! not measurable" * any(inf in row.values() for row in rows.values())
    used = "".join(shade.text for shade in _SHADES[: scale.level(scale.high) + 1])
    extent = (
        f"from {scale.low:.3g} to {scale.high:.3g}"
        if f"{scale.low:.3g}" != f"{scale.high:.3g}"
        else f"{scale.high:.3g}"
    )
    steps = f", each shade {scale.step:.2g}× the last" if len(used) > 1 else ""
    return f"· equal   {used} rel. L2 {extent}{steps}{unknown}"
