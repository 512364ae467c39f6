"""Reads from a batch norm's running statistics which layer comes before it.

Straight after a layer, a channel's variance grows with the length of the weights that make that
channel, and its mean follows their sum.
"""

from dataclasses import dataclass
from math import atanh, prod, sqrt

import numpy as np

from ckptscope.core.tensors import Tensor
from ckptscope.model.weights import Weight
from ckptscope.transforms.batch_norms.norms import BatchNorm
from ckptscope.values.decode import open_values
from ckptscope.values.numbers import Array, to_numbers
from ckptscope.values.store import Store

# The lead of one fit over another that chance gives once in 4,000 times. A fit is a standard score
# plus the size of another, so the difference of two fits has a standard deviation of 1.65.
CLEAR_LEAD = 6.0

_FEWEST_TO_CORRELATE = 4
_STRONGEST_CORRELATION = 0.9999  # keeps a score finite
_CHUNK_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class _Slices:
    """The sum, and the sum of squares, of each slice of a weight along one axis."""

    sums: Array
    squares: Array


class RunningStatistics:
    """Compares norms' running statistics with layers' weights. Each tensor is read once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._vectors: dict[Tensor, Array] = {}
        self._slices: dict[Weight, tuple[_Slices, _Slices]] = {}

    def fit(self, norm: BatchNorm, weight: Weight, bias: Weight | None, axis: int) -> float:
        """Return how well a layer explains a norm's statistics, if its outputs lie along `axis`.

        The result is small for a layer that has nothing to do with the norm. Compare two with
        `CLEAR_LEAD`.
        """
        means = self.read(norm.mean.values)
        if bias and bias.shape == means.shape:
            means = means - self.read(bias.values)
        if weight not in self._slices:
            self._slices[weight] = self._measure_slices(weight)
        slices = self._slices[weight][axis]
        with np.errstate(all="ignore"):
            variances = np.log(self.read(norm.variance.values))
            by_variance = _correlation_score(variances, np.log(slices.squares))
            by_mean = _correlation_score(means, slices.sums)
        # The means fall as the sums rise where the layer's inputs are negative on average.
        return by_variance + abs(by_mean)

    def read(self, vector: Tensor) -> Array:
        """Return a vector's values as float64."""
        if vector not in self._vectors:
            values = open_values(vector, self._store)
            numbers = to_numbers(values.read(0, values.size), values.dtype)
            self._vectors[vector] = numbers.astype(np.float64)
        return self._vectors[vector]

    def _measure_slices(self, weight: Weight) -> tuple[_Slices, _Slices]:
        """Return the slices along the first axis and along the second, reading in chunks."""
        values = open_values(weight.values, self._store)
        rows, columns, *kernel = weight.shape
        row_size = columns * prod(kernel)
        rows_at_once = max(1, _CHUNK_ELEMENTS // max(1, row_size))

        by_row = _Slices(np.zeros(rows), np.zeros(rows))
        by_column = _Slices(np.zeros(columns), np.zeros(columns))
        for start in range(0, rows, rows_at_once):
            stop = min(rows, start + rows_at_once)
            numbers = to_numbers(values.read(start * row_size, stop * row_size), values.dtype)
            chunk = numbers.astype(np.float64).reshape(stop - start, columns, prod(kernel))
            with np.errstate(all="ignore"):
                by_row.sums[start:stop] = chunk.sum(axis=(1, 2))
                by_row.squares[start:stop] = np.square(chunk).sum(axis=(1, 2))
                by_column.sums[:] += chunk.sum(axis=(0, 2))
                by_column.squares[:] += np.square(chunk).sum(axis=(0, 2))
        return by_row, by_column


def _correlation_score(x: Array, y: Array) -> float:
    """Return the correlation of two vectors as a standard score, by Fisher's transformation."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    count = int(is_finite.sum())
    if count < _FEWEST_TO_CORRELATE:
        return 0.0
    correlation = np.corrcoef(x[is_finite], y[is_finite])[0, 1]
    if not np.isfinite(correlation):  # one of them is constant
        return 0.0
    bounded = np.clip(correlation, -_STRONGEST_CORRELATION, _STRONGEST_CORRELATION)
    return atanh(bounded) * sqrt(count - 3)
