"""Sums a quantized weight's codes as integers, group by group, and applies each scale once."""

from collections.abc import Iterator
from itertools import starmap
from typing import NamedTuple

import numpy as np

from ckptscope.values.numbers import Array
from ckptscope.values.scaled_rows import GroupedRows

_MOST_BITS = 4  # so that the square of a step from the zero point fits in a byte
_MOST_ROWS = 128  # so that a column's sum of those fits in 16 bits
_FEWEST_ROWS = 4  # for each group, where act-order has scattered them


class Sums(NamedTuple):
    """The count of zeros among some values, their extremes, their sum and that of their squares."""

    zeros: int
    low: float
    high: float
    total: float
    squares: float


def code_sums(values: GroupedRows, piece: range) -> Sums | None:
    """Return the sums of a piece's values; None where they should be decoded instead."""
    _, width = values.shape
    if values.bits > _MOST_BITS or piece.start % width or piece.stop % width:
        return None
    rows = range(piece.start // width, piece.stop // width)
    if len(rows) < _FEWEST_ROWS * values.groups_in(rows):
        return None
    with np.errstate(all="ignore"):
        blocks = list(starmap(_sums_of_block, _steps_from_zero(values, rows)))
    zeros, lows, highs, totals, squares = zip(*blocks, strict=True)
    return Sums(sum(zeros), min(lows), max(highs), sum(totals), sum(squares))


def _steps_from_zero(values: GroupedRows, rows: range) -> Iterator[tuple[Array, Array]]:
    """Yield some rows' codes less their zero points, with the scale of each column."""
    for codes, zero_points, scales in values.by_group(rows):
        for first in range(0, len(codes), _MOST_ROWS):
            steps = (codes[first : first + _MOST_ROWS] - zero_points).view(np.int8)
            if not scales.all():  # a scale of 0 makes a zero of any code
                steps[:, scales == 0] = 0
            yield steps, scales


def _sums_of_block(steps: Array, scales: Array) -> Sums:
    ends = np.stack([steps.min(0), steps.max(0)]) * scales  # a negative scale swaps the two
    wide = scales.astype(np.float64)
    totals = steps.sum(0, np.int16)
    squares = (steps * steps).view(np.uint8).sum(0, np.uint16)
    return Sums(
        zeros=steps.size - int(np.count_nonzero(steps)),
        low=float(ends.min()),
        high=float(ends.max()),
        total=float((wide * totals).sum()),
        squares=float((wide * wide * squares).sum()),
    )
