"""Sums a quantized weight's codes as integers, group by group, and applies each scale once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ckptscope.values.numbers import Array
from ckptscope.values.scaled_rows import ScaledRows

_MOST_BITS = 4  # so that the square of a step from the zero point fits in a byte
_MOST_ROWS = 128  # so that a column's sum of those fits in 16 bits


class Sums(NamedTuple):
    """The count of zeros among some values, their extremes, their sum and that of their squares."""

    zeros: int
    low: float
    high: float
    total: float
    squares: float


def code_sums(values: ScaledRows, piece: range) -> Sums | None:
    """Return the sums of a piece's values; None for wider codes, or for part of a row."""
    _, width = values.shape
    if values.bits > _MOST_BITS or piece.start % width or piece.stop % width:
        return None
    zeros = len(piece)
    columns = []
    all_scales = []
    for steps, scales in _steps_from_zero(values, range(piece.start // width, piece.stop // width)):
        zeros -= int(np.count_nonzero(steps))
        all_scales.append(scales)
        columns.append(_column_sums(steps))

    scales = np.concatenate(all_scales)
    lows, highs, totals, squares = map(np.concatenate, zip(*columns, strict=True))
    with np.errstate(all="ignore"):
        extremes = np.concatenate([lows * scales, highs * scales])  # a scale may be negative
        wide = scales.astype(np.float64)
        total = float((wide * totals).sum())
        total_of_squares = float((wide * wide * squares).sum())
    return Sums(zeros, float(extremes.min()), float(extremes.max()), total, total_of_squares)


def _steps_from_zero(values: ScaledRows, rows: range) -> Iterator[tuple[Array, Array]]:
    """Yield some rows' codes less their zero points, with the scale of each column."""
    for codes, zero_points, scales in values.by_group(rows):
        for first in range(0, len(codes), _MOST_ROWS):
            steps = (codes[first : first + _MOST_ROWS] - zero_points).view(np.int8)
            if not scales.all():  # a scale of 0 makes a zero of any code
                steps[:, scales == 0] = 0
            yield steps, scales


def _column_sums(steps: Array) -> tuple[Array, Array, Array, Array]:
    """Return each column's least and greatest number, its sum and that of its squares."""
    squares = (steps * steps).view(np.uint8)
    return steps.min(0), steps.max(0), steps.sum(0, np.int16), squares.sum(0, np.uint16)
