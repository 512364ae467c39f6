"""Pairs folded for reading: by layer, by role and by quantization type."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ckptscope.commands.diff.pairs import Pair
from ckptscope.model.dtypes import Kind
from ckptscope.model.tensors import Affine
from ckptscope.scan.distance import Distance
from ckptscope.semantics.folding import fold

_LAYER = re.compile(r"((?:.*?\.)??)(\d{1,4})\.(.+)")
_EXPERT = re.compile(r"(?<=experts\.)\d+")


class Folded(NamedTuple):
    label: str
    pairs: list[Pair]
    worst: Pair


class QuantizationCost(NamedTuple):
    dtype: str
    tensors: int
    rel_l2: float | None  # of all these tensors as one
    worst: float | None


class HeatGrid(NamedTuple):
    stack: str  # what comes before the layer's number
    layers: list[int]
    cells: dict[str, dict[int, float]]  # each role's worst badness in each layer


def folded(pairs: Sequence[Pair]) -> list[Folded]:
    """Worst first."""
    rows = []
    for found in fold(pair.match.a.key for pair in pairs):
        members = [pairs[at] for at in found.members]
        label = found.label if len(members) > 1 else members[0].match.a.key
        rows.append(Folded(label, members, max(members, key=lambda pair: pair.badness)))
    return sorted(rows, key=lambda row: -row.worst.badness)


def quantization_costs(pairs: Sequence[Pair]) -> list[QuantizationCost]:
    by_dtype: dict[str, list[Distance]] = defaultdict(list)
    for pair in pairs:
        tensors = (pair.match.a.tensor, pair.match.b.tensor)
        blocks = dict.fromkeys(
            t.dtype for t in tensors if t.dtype.kind is Kind.BLOCK or isinstance(t.assembly, Affine)
        )
        if blocks and pair.distance and pair.distance.differing:
            by_dtype[" to ".join(blocks)].append(pair.distance)
    costs = []
    for dtype, distances in by_dtype.items():
        known = [distance.rel_l2 for distance in distances if distance.rel_l2 is not None]
        overall = reduce(Distance.merged, distances).rel_l2
        costs.append(QuantizationCost(dtype, len(distances), overall, max(known, default=None)))
    return sorted(costs, key=lambda cost: -(cost.worst or 0))


def heat_grids(pairs: Sequence[Pair]) -> list[HeatGrid]:
    """One for each stack of layers in which something changed."""
    stacks: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for pair in pairs:
        if pair.distance and (found := _LAYER.fullmatch(pair.match.a.key)):
            row = stacks[found[1]][_EXPERT.sub("*", found[3])]
            row[int(found[2])] = max(pair.badness, row.get(int(found[2]), -1.0))
    grids = [
        HeatGrid(stack, sorted({layer for row in cells.values() for layer in row}), dict(cells))
        for stack, cells in stacks.items()
        if any(badness >= 0 for row in cells.values() for badness in row.values())
    ]
    return sorted(
        (grid for grid in grids if len(grid.layers) > 1), key=lambda grid: -len(grid.layers)
    )
