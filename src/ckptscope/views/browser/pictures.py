"""Draws a histogram and a heat map of a tensor's values, in characters."""

from collections.abc import Sequence
from math import isfinite
from typing import TYPE_CHECKING

from rich.text import Text
from textual.color import Color
from textual.widget import Widget

from ckptscope.views.text.cells import RISING_BLOCKS, bar_heights

if TYPE_CHECKING:
    from ckptscope.scan.tiles import Tiles

BLUE = "#7aa2f7"
RED = "#ff757f"

_SHADES = " ░▒▓█"
_RAMP = [Color.parse(name) for name in ("#1a1b36", "#3b528b", "#21918c", "#5ec962", "#fde725")]
_RAMP_STEPS = 32
_NOT_FINITE_COLOUR = "#ff3355"

Level = float | None  # from 0 to 1, or None for a tile that is not finite


def histogram(counts: Sequence[int], width: int, height: int) -> Text:
    """Return a histogram of `height` lines, and of at most `width` cells."""
    heights = bar_heights(counts, tallest=8 * height)  # in eighths of a line
    bar_width = max(1, width // len(counts))
    lines = []
    for line in reversed(range(height)):
        eighths = [min(8, max(0, bar - 8 * line)) for bar in heights]
        lines.append("".join(RISING_BLOCKS[filled] * bar_width for filled in eighths))
    return Text("\n".join(lines), BLUE)


class HeatMap(Widget):
    """A picture of a tensor's magnitudes, from its smallest tile to its largest."""

    tiles: "Tiles | None" = None

    def show(self, tiles: "Tiles | None") -> None:
        """Draw these tiles, or nothing."""
        self.tiles = tiles
        self.refresh()

    def render(self) -> Text:
        """Return the picture, with a legend under it."""
        width = self.size.width
        height = self.size.height - 1
        if self.tiles is None or height < 1 or not width:
            return Text()
        draw = _in_shades
        if not self.app.no_color:
            draw = _in_colour
            height *= 2
        picture = self.tiles.picture(height, width).tolist()

        finite: list[float] = []
        for row in picture:
            finite += filter(isfinite, row)
        finite = sorted(finite) or [0.0]
        low = finite[0]
        high = finite[len(finite) * 199 // 200]  # one outlier must not flatten the rest
        text = draw([_levels(row, low, high) for row in picture])
        return text.append(f"RMS of each tile: {low:.3g} to {finite[-1]:.3g}", "dim")


def _levels(values: Sequence[float], low: float, high: float) -> list[Level]:
    span = (high - low) or 1
    return [min(1, (value - low) / span) if isfinite(value) else None for value in values]


def _in_colour(rows: Sequence[Sequence[Level]]) -> Text:
    """Draw two rows in each line, as the foreground and the background of half blocks."""
    text = Text(no_wrap=True, overflow="crop")
    for upper_row, lower_row in zip(rows[::2], rows[1::2], strict=True):
        for upper, lower in zip(upper_row, lower_row, strict=True):
            text.append("▀", f"{_colour(upper)} on {_colour(lower)}")
        text.append("\n")
    return text


def _in_shades(rows: Sequence[Sequence[Level]]) -> Text:
    text = Text(no_wrap=True, overflow="crop")
    for row in rows:
        text.append("".join(map(_shade, row)) + "\n")
    return text


def _shade(level: Level) -> str:
    if level is None:
        return "!"
    return _SHADES[round(level * (len(_SHADES) - 1))]


def _colour(level: Level) -> str:
    if level is None:
        return _NOT_FINITE_COLOUR
    stepped = round(level * _RAMP_STEPS) / _RAMP_STEPS
    place = stepped * (len(_RAMP) - 1)
    below = min(int(place), len(_RAMP) - 2)
    return _RAMP[below].blend(_RAMP[below + 1], place - below).hex
