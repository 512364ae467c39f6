"""Prints `history`'s heat map: how far each layer moved from one save to the next."""

from collections.abc import Mapping, Sequence
from itertools import chain, groupby
from math import ceil

from ckptscope.commands.history.run import History, Stage
from ckptscope.model.collapsing import Pattern, collapse_names
from ckptscope.model.heat import HeatScale, are_alike
from ckptscope.model.name_lists import names_text
from ckptscope.views.text import cells
from ckptscope.views.text.heat import print_grid, shade
from ckptscope.views.text.screen import Screen, Span

_MOST_ROWS = 24

Drifts = Mapping[int, float]  # by the position of each save


def print_drift(screen: Screen, history: History) -> None:
    """Print the map, unless all of it would have one shade."""
    by_layer = history.heat
    errors = [error for drifts in by_layer.values() for error in drifts.values()]
    if not errors or are_alike(errors):
        return
    scale = HeatScale.over(errors)
    rows = {}
    for layers in _layers_by_row(by_layer, scale):
        rows[names_text(layers, 1)] = _largest([by_layer[layer] for layer in layers])
    positions = sorted(set(chain.from_iterable(rows.values())))
    labels = [_tick(history.checkpoints[position], position) for position in positions]
    screen.line()
    print_grid(screen, "Drift by step", positions, rows, scale, labels)


def _layers_by_row(by_layer: Mapping[str, Drifts], scale: HeatScale) -> list[list[str]]:
    """Give a row to a stack's neighbours that look alike, and to others too if rows run out."""

    def looks(layer: str) -> tuple[Pattern, dict[int, Span]]:
        (family,) = collapse_names([layer])
        shades = {position: shade(drift, scale) for position, drift in by_layer[layer].items()}
        return family.pattern, shades

    runs = [list(alike) for _, alike in groupby(by_layer, looks)]
    runs_in_row = ceil(len(runs) / _MOST_ROWS)
    starts = range(0, len(runs), runs_in_row)
    return [list(chain.from_iterable(runs[start : start + runs_in_row])) for start in starts]


def _largest(rows: Sequence[Drifts]) -> Drifts:
    """Return the largest of these drifts at each position."""
    largest: dict[int, float] = {}
    for drifts in rows:
        for position, drift in drifts.items():
            largest[position] = max(drift, largest.get(position, drift))
    return largest


def _tick(save: Stage, position: int) -> str:
    if save.step is None:
        return f"#{position + 1}"
    return cells.figure(save.step).replace(",", "")
