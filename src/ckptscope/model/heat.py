"""Errors laid out by layer and role, on a scale that noise can't stretch."""

from collections import defaultdict
from collections.abc import Iterable
from math import exp, inf, log
from typing import NamedTuple

from ckptscope.model.names import layer_of

LEVELS = 4
EQUAL = -1.0  # in place of an error; one that can't be measured is infinite
_LEAST_STEP = 2  # a level is at least this many times the one before


class HeatScale(NamedTuple):
    low: float
    high: float

    @classmethod
    def over(cls, errors: Iterable[float]) -> "HeatScale":
        measured = [error for error in errors if 0 < error < inf] or [1.0]
        return cls(min(measured), max(measured))

    @property
    def step(self) -> float:
        return max(_LEAST_STEP, exp((log(self.high) - log(self.low)) / LEVELS))

    def level(self, error: float) -> int:
        return min(LEVELS - 1, int((log(max(error, self.low)) - log(self.low)) / log(self.step)))


class HeatGrid(NamedTuple):
    stack: str  # what comes before the layer's number
    layers: list[int]
    cells: dict[
        str, dict[int, float]
    ]  # each role's worst error in each layer; the worst role first

    @property
    def scale(self) -> HeatScale:
        return HeatScale.over(error for row in self.cells.values() for error in row.values())


def heat_grids(errors: Iterable[tuple[str, float]]) -> list[HeatGrid]:
    """From each tensor's name and error: a grid for each stack in which something changed."""
    stacks: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for name, error in errors:
        if layer := layer_of(name):
            row = stacks[layer.stack][layer.role]
            row[layer.number] = max(error, row.get(layer.number, EQUAL))
    grids = [
        HeatGrid(
            stack,
            sorted({layer for row in cells.values() for layer in row}),
            dict(sorted(cells.items(), key=lambda item: -max(item[1].values()))),
        )
        for stack, cells in stacks.items()
        if any(error > EQUAL for row in cells.values() for error in row.values())
    ]
    return sorted(
        (grid for grid in grids if len(grid.layers) > 1), key=lambda grid: -len(grid.layers)
    )
