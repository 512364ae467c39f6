"""Pairs folded for reading: by layer, by role and by quantization type."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ckptscope.compare.matches import Operand
from ckptscope.compare.pairs import Pair
from ckptscope.core.dtypes import Kind
from ckptscope.core.shapes import Shape
from ckptscope.model.collapsing import collapse_names
from ckptscope.model.heat import HeatGrid, heat_grids
from ckptscope.scan.distance import Distance


class Folded(NamedTuple):
    label: str
    pairs: list[Pair]
    worst: Pair


class QuantizationCost(NamedTuple):
    dtype: str
    tensors: int
    rel_l2: float | None  # of all these tensors as one
    worst: float | None


class UnpairedRow(NamedTuple):
    label: str
    tensors: int
    shapes: list[Shape]


def folded(pairs: Sequence[Pair]) -> list[Folded]:
    """Worst first."""
    rows = []
    for found in collapse_names(pair.match.a.key for pair in pairs):
        members = [pairs[at] for at in found.members]
        label = found.label if len(members) > 1 else members[0].match.a.key
        rows.append(Folded(label, members, max(members, key=lambda pair: pair.badness)))
    return sorted(rows, key=lambda row: -row.worst.badness)


def quantization_costs(pairs: Sequence[Pair]) -> list[QuantizationCost]:
    by_dtype: dict[str, list[Distance]] = defaultdict(list)
    for pair in pairs:
        sides = (pair.match.a, pair.match.b)
        blocks = dict.fromkeys(filter(None, map(_quantization, sides)))
        if blocks and pair.distance and pair.distance.differing:
            by_dtype[" to ".join(blocks)].append(pair.distance)
    costs = []
    for dtype, distances in by_dtype.items():
        known = [distance.rel_l2 for distance in distances if distance.rel_l2 is not None]
        overall = reduce(Distance.merged, distances).rel_l2
        costs.append(QuantizationCost(dtype, len(distances), overall, max(known, default=None)))
    return sorted(costs, key=lambda cost: -(cost.worst or 0))


def _quantization(operand: Operand) -> str | None:
    is_quantized = operand.tensor.dtype.kind in (Kind.BLOCK, Kind.AFFINE)
    return operand.scheme or (operand.tensor.dtype if is_quantized else None)


def unpaired_rows(operands: Sequence[Operand]) -> list[UnpairedRow]:
    distinct = list({operand.name: operand for operand in operands}.values())
    labels = [
        operand.tensor.label if operand.derived is None else operand.key for operand in distinct
    ]
    return [
        UnpairedRow(
            found.label,
            len(found.members),
            list(
                dict.fromkeys(
                    (distinct[at].derived or distinct[at].tensor).shape for at in found.members
                )
            ),
        )
        for found in collapse_names(labels)
    ]


def changes_by_layer(pairs: Sequence[Pair]) -> list[HeatGrid]:
    return heat_grids((pair.match.a.key, pair.badness) for pair in pairs if pair.distance)
