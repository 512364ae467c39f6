"""Kernels that recognise a tensor's rows, or its slices along another axis, wherever they lie."""

from dataclasses import dataclass
from math import prod

import numpy as np

from ckptscope.core.dtypes import DType
from ckptscope.scan.fingerprints import as_cast, mixed
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, to_numbers

_NEAR = 0.3  # of a row's length; unrelated rows are about 1.4 apart


@dataclass(frozen=True)
class SliceDigests:
    """A hash of each slice along one axis, which doesn't depend on the slice's place."""

    totals: Array

    def merged(self, other: "SliceDigests") -> "SliceDigests":
        """Return the digests of both pieces together."""
        return SliceDigests(self.totals + other.totals)


def no_slices(length: int) -> SliceDigests:
    """Return the digests of an axis of this length, before any value is read."""
    return SliceDigests(np.zeros(length, np.uint64))


def slice_digests(values: Values, piece: range, axis: int, dtype: DType | None) -> SliceDigests:
    """Hash one piece of a tensor into its slices, as it would be after a cast to `dtype`."""
    length, inner = values.shape[axis], prod(values.shape[axis + 1 :])
    digests = no_slices(length)
    start = piece.start
    for bits in values.chunks(piece):
        positions = np.arange(start, start + len(bits))
        start += len(bits)
        slices = positions // inner % length
        places_in_slice = (positions - slices * inner).view(np.uint64)
        words = as_cast(to_numbers(bits, values.dtype), dtype).view(np.uint64)
        np.add.at(digests.totals, slices, mixed(mixed(words) + places_in_slice))
    return digests


@dataclass(frozen=True)
class NearRows:
    """Pairs of a sample's number and the number of a row that is near that sample."""

    pairs: tuple[tuple[int, int], ...] = ()

    def merged(self, other: "NearRows") -> "NearRows":
        """Return the pairs of both pieces."""
        return NearRows(self.pairs + other.pairs)


def read_rows(values: Values, rows: range, dtype: type = np.float32) -> Array:
    """Return some neighbouring rows of a matrix, as numbers of a NumPy dtype."""
    _, width = values.shape
    numbers = to_numbers(values.read(rows.start * width, rows.stop * width), values.dtype)
    with np.errstate(all="ignore"):
        return numbers.astype(dtype, copy=False).reshape(-1, width)


def near_rows(values: Values, piece: range, samples: Array) -> NearRows:
    """Find the rows that start in one piece of a matrix, and are near one of the samples."""
    _, width = values.shape
    first_row = (piece.start + width - 1) // width
    last_row = (piece.stop + width - 1) // width
    starting = range(first_row, last_row)
    if not starting:
        return NearRows()
    rows = read_rows(values, starting)
    with np.errstate(all="ignore"):
        sample_squares = np.square(samples).sum(axis=1, keepdims=True)
        squares_apart = sample_squares + np.square(rows).sum(axis=1) - 2 * samples @ rows.T
        is_near = squares_apart < _NEAR**2 * sample_squares
    pairs = []
    for sample, marks in enumerate(is_near):
        # Two are enough to show that a sample has no one place.
        pairs += [(sample, starting[row]) for row in np.flatnonzero(marks)[:2]]
    return NearRows(tuple(pairs))
