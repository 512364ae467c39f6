"""A matrix's magnitudes, shrunk to a picture."""

from typing import NamedTuple

import numpy as np

from ckptscope.core.shapes import Shape
from ckptscope.values.boxes import boxes_within
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, to_numbers

MOST_ROWS, MOST_COLUMNS = 96, 192


class Tiles(NamedTuple):
    """For each tile, the sum of its values' squares, and their number."""

    squares: Array
    counts: Array

    def merged(self, other: "Tiles") -> "Tiles":
        return Tiles(self.squares + other.squares, self.counts + other.counts)

    def picture(self, rows: int, columns: int) -> Array:
        """Root mean squares, at this size. A tile with NaN or Inf is not finite."""

        def pooled(sums: Array) -> Array:
            for axis, size in enumerate((rows, columns)):
                sums = np.add.reduceat(sums, np.arange(size) * sums.shape[axis] // size, axis)
            return sums

        with np.errstate(all="ignore"):
            return np.asarray(np.sqrt(pooled(self.squares) / pooled(self.counts)))


def no_tiles(shape: Shape) -> Tiles:
    size = min(shape[0], MOST_ROWS), min(shape[1], MOST_COLUMNS)
    return Tiles(np.zeros(size), np.zeros(size))


def tiles(matrix: Values, piece: range) -> Tiles:
    found, start = no_tiles(matrix.shape), piece.start
    for bits in matrix.chunks(piece):
        with np.errstate(all="ignore"):
            squares = np.square(np.abs(to_numbers(bits, matrix.dtype)), dtype=np.float64)
        for box, part in boxes_within(squares, matrix.shape, start):
            places, lengths = [], []
            for axis, side in enumerate(box):
                tile = (
                    np.arange(side.start, side.stop)
                    * found.counts.shape[axis]
                    // matrix.shape[axis]
                )
                used, starts, sizes = np.unique(tile, return_index=True, return_counts=True)
                part = np.add.reduceat(part, starts, axis)
                places.append(used)
                lengths.append(sizes)
            found.squares[np.ix_(*places)] += part
            found.counts[np.ix_(*places)] += np.outer(*lengths)
        start += len(bits)
    return found
