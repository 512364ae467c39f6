"""Prints a heat map of how far weights differ: a row for each role, a column for each layer."""

from collections.abc import Mapping, Sequence
from math import ceil, inf

from ckptscope.model.heat import EQUAL, HeatScale
from ckptscope.views.text.screen import (
    PIPE_WIDTH,
    RecordingScreen,
    Screen,
    Span,
    Styled,
    bold,
    dim,
    width_of,
)

_SHADES = (Styled("░", "blue"), Styled("▒", "cyan"), Styled("▓", "yellow"), Styled("█", "red"))
_LEAST_TICK_SPACING = 5  # in columns, where there is no room to label each


def print_grid(
    screen: Screen,
    title: str,
    columns: Sequence[int],
    rows: Mapping[str, Mapping[int, float]],
    scale: HeatScale,
    labels: Sequence[str] = (),
) -> None:
    """Print errors as a grid of shades, with a legend.

    Args:
        screen: Where to print.
        title: What stands over the rows' names.
        columns: The columns' numbers, in order.
        rows: Each row's errors by column, under its name.
        scale: Which errors get which shade.
        labels: What stands over the columns, in place of their numbers.
    """
    labels = labels or [str(column) for column in columns]
    shades = {}
    for name, errors in rows.items():
        shades[name] = [shade(errors.get(column), scale) for column in columns]
    entries = _legend(scale, [error for errors in rows.values() for error in errors.values()])
    legend = "   ".join(entries)
    if isinstance(screen, RecordingScreen):
        screen.add_grid(title, labels, shades, legend)
        return
    _print_shades(screen, title, labels, shades)
    if screen.width and width_of(legend) > screen.width:
        for entry in entries:
            screen.text(dim(entry))
    else:
        screen.text(dim(legend))


def _print_shades(
    screen: Screen, title: str, labels: Sequence[str], rows: Mapping[str, Sequence[Span]]
) -> None:
    """Print the grid, in several bands if it has more columns than the terminal has."""
    longest_name = max(map(width_of, (title, *rows)))
    name_width = min(longest_name, PIPE_WIDTH)
    if screen.width:
        name_width = min(longest_name, screen.width // 2)
    margin = name_width + 2
    room = max(8, (screen.width or PIPE_WIDTH) - margin)

    tick_width = max(map(len, labels)) + 1
    cell_width = _cell_width(tick_width, len(labels), room)
    tick_spacing = 1
    if cell_width < tick_width:
        tick_spacing = max(_LEAST_TICK_SPACING, ceil(tick_width / cell_width))

    for start in range(0, len(labels), room):
        band = slice(start, start + room)
        ticks = labels[band][::tick_spacing]
        axis = "".join(tick.ljust(tick_spacing * cell_width) for tick in ticks)
        screen.line(bold(screen.fit(title, name_width).ljust(margin)), dim(axis[:room].rstrip()))
        for name, shades in rows.items():
            short_name = screen.fit(name, name_width, rows)
            screen.line(short_name.ljust(margin), *_widened(shades[band], cell_width))


def _cell_width(tick_width: int, columns: int, room: int) -> int:
    """Return the widest cell with which all columns fit, at best one as wide as its label."""
    for width in (max(3, tick_width), 3, 2):
        if width * columns <= room:
            return width
    return 1


def _widened(shades: Sequence[Span], cell_width: int) -> list[Span]:
    """Return each shade repeated to fill its cell, but for a space before the next."""
    if cell_width == 1:
        return list(shades)
    spans: list[Span] = []
    for symbol in shades:
        spans += [symbol] * (cell_width - 1)
        spans.append(" ")
    return spans


def shade(error: float | None, scale: HeatScale) -> Span:
    """Return the symbol that stands for an error in a heat map, or a space for none."""
    if error is None:
        return " "
    if error == EQUAL:
        return dim("·")
    if error == inf:
        return Styled("!", "bold red")
    return _SHADES[scale.level(error)]


def _legend(scale: HeatScale, errors: Sequence[float]) -> list[str]:
    """Return what the symbols mean, leaving out the kinds that these errors don't get."""
    entries = ["· equal"]
    if any(EQUAL < error < inf for error in errors):
        entries.append(_scale_text(scale))
    if inf in errors:
        entries.append("! not measurable")
    return entries


def _scale_text(scale: HeatScale) -> str:
    shades = "".join(symbol.text for symbol in _SHADES[: scale.level(scale.high) + 1])
    low = f"{scale.low:.3g}"
    high = f"{scale.high:.3g}"
    legend = f"{shades} rel. L2 "
    if low == high:
        legend += high
    else:
        legend += f"from {low} to {high}"
    if len(shades) > 1:
        legend += f", each shade {scale.step:.2g}× the last"
    return legend
