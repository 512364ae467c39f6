"""Arranges the distances between weights by layer and role, for `diff`'s and `history`'s maps."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from math import exp, inf, log

from ckptscope.model.names import layer_of

LEVELS = 4
EQUAL = -1.0  # in place of an error; one that can't be measured is infinite
_LEAST_STEP = 2  # a level is at least this many times the one before


ErrorsByRole = dict[str, dict[int, float]]  # each role's worst error in each layer


@dataclass(frozen=True)
class HeatScale:
    """A logarithmic scale of `LEVELS` levels, wide enough that noise doesn't fill it."""

    low: float
    high: float

    @classmethod
    def over(cls, errors: Iterable[float]) -> "HeatScale":
        """Return the scale from the least to the greatest error that is finite and above 0."""
        measured = [error for error in errors if 0 < error < inf] or [1.0]
        return cls(min(measured), max(measured))

    @property
    def step(self) -> float:
        """The factor from one level to the next."""
        even_step = exp((log(self.high) - log(self.low)) / LEVELS)
        return max(_LEAST_STEP, even_step)

    def level(self, error: float) -> int:
        """Return the level that an error falls in, counted from 0."""
        above_low = log(max(error, self.low)) - log(self.low)
        return min(LEVELS - 1, int(above_low / log(self.step)))


@dataclass(frozen=True)
class HeatGrid:
    """The errors in one stack, with a row for each role and a column for each layer."""

    stack: str  # what comes before the layer's number
    layers: list[int]
    cells: ErrorsByRole  # the worst role first

    @property
    def errors(self) -> list[float]:
        """The errors in all of its cells."""
        return [error for row in self.cells.values() for error in row.values()]

    @property
    def changed_roles(self) -> ErrorsByRole:
        """Its rows, without those that are equal in every layer."""
        return {role: row for role, row in self.cells.items() if max(row.values()) > EQUAL}

    @property
    def scale(self) -> HeatScale:
        """The scale that spans its errors."""
        return HeatScale.over(self.errors)

    @property
    def varies_by_layer(self) -> bool:
        """Whether it shows more than each role's error does."""
        return not all(are_alike(row.values()) for row in self.cells.values())


def are_alike(errors: Collection[float]) -> bool:
    """Return whether errors are so close that a heat map of them would have one shade."""
    low, high = min(errors), max(errors)
    return low == high or (low > 0 and high < _LEAST_STEP * low)


def heat_grids(errors: Iterable[tuple[str, float]]) -> list[HeatGrid]:
    """Return a grid for each stack of layers in which something changed, the longest first.

    Args:
        errors: Each tensor's name, with its error or `EQUAL`.
    """
    stacks: dict[str, ErrorsByRole] = defaultdict(lambda: defaultdict(dict))
    for name, error in errors:
        if layer := layer_of(name):
            row = stacks[layer.stack][layer.role]
            row[layer.number] = max(error, row.get(layer.number, EQUAL))

    grids = []
    for stack, cells in stacks.items():
        grid = _grid(stack, cells)
        has_changed = any(error > EQUAL for error in grid.errors)
        if has_changed and len(grid.layers) > 1:
            grids.append(grid)
    return sorted(grids, key=lambda grid: -len(grid.layers))


def _grid(stack: str, cells: ErrorsByRole) -> HeatGrid:
    layers = sorted({layer for row in cells.values() for layer in row})
    worst_first = sorted(cells, key=lambda role: -max(cells[role].values()))
    return HeatGrid(stack, layers, {role: cells[role] for role in worst_first})
