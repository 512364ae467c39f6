"""A histogram and a heat map, in characters."""

from collections.abc import Sequence
from math import isfinite, sqrt
from typing import TYPE_CHECKING

from rich.text import Text
from textual.color import Color
from textual.widget import Widget

if TYPE_CHECKING:
    from ckptscope.scan.tiles import Tiles

_LEVELS = " ▁▂▃▄▅▆▇█"
_SHADES = " ░▒▓█"
_RAMP = [Color.parse(name) for name in ("#1a1b36", "#3b528b", "#21918c", "#5ec962", "#fde725")]
_BROKEN = "#ff3355"


def histogram(counts: Sequence[int], width: int, height: int) -> Text:
    """Square roots keep the tails visible beside the peak."""
    eighths = [count and max(1, round(8 * height * sqrt(count / max(counts)))) for count in counts]
    repeat = max(1, width // len(counts))
    rows = (
        "".join(_LEVELS[min(8, max(0, bar - 8 * row))] * repeat for bar in eighths)
        for row in reversed(range(height))
    )
    return Text("\n".join(rows), "#7aa2f7")


class HeatMap(Widget):
    """Magnitudes, from the smallest tile to the largest. With colour, a cell shows two tiles."""

    tiles: "Tiles | None" = None

    def show(self, tiles: "Tiles | None") -> None:
        self.tiles = tiles
        self.refresh()

    def render(self) -> Text:
        width, height = self.size.width, self.size.height - 1
        if self.tiles is None or height < 1 or not width:
            return Text()
        in_colour = not self.app.no_color
        picture = self.tiles.picture(height * (1 + in_colour), width).tolist()
        known = sorted(value for row in picture for value in row if isfinite(value)) or [0.0]
        low, high = (
            known[0],
            known[len(known) * 199 // 200],
        )  # one outlier must not flatten the rest
        levels = [
            [
                min(1, (value - low) / (high - low or 1)) if isfinite(value) else None
                for value in row
            ]
            for row in picture
        ]
        text = Text(no_wrap=True, overflow="crop")
        for upper, lower in zip(levels[::2], levels[1::2], strict=True) if in_colour else ():
            for top, bottom in zip(upper, lower, strict=True):
                text.append("▀", f"{_colour(top)} on {_colour(bottom)}")
            text.append("\n")
        for row in () if in_colour else levels:
            text.append(
                "".join("!" if level is None else _SHADES[round(4 * level)] for level in row) + "\n"
            )
        return text.append(f"RMS of each tile: {low:.3g} to {known[-1]:.3g}", "dim")


def _colour(level: float | None) -> str:
    if level is None:
        return _BROKEN
    place = round(level * 32) / 32 * (len(_RAMP) - 1)
    below = min(int(place), len(_RAMP) - 2)
    return _RAMP[below].blend(_RAMP[below + 1], place - below).hex
