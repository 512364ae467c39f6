"""Shrinks a matrix's magnitudes to a grid of tiles, for a picture of it."""

from dataclasses import dataclass

import numpy as np

from ckptscope.core.shapes import Shape
from ckptscope.values.boxes import Box, boxes_within
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, to_numbers

_MOST_ROWS = 96
_MOST_COLUMNS = 192


@dataclass(frozen=True)
class Tiles:
    """A grid that has, for each tile, the sum of its values' squares, and their number."""

    squares: Array
    counts: Array

    def merged(self, other: "Tiles") -> "Tiles":
        """Return the tiles of both pieces together."""
        return Tiles(self.squares + other.squares, self.counts + other.counts)

    def picture(self, rows: int, columns: int) -> Array:
        """Return root mean squares, at this size. A tile with NaN or Inf is not finite."""

        def pooled(sums: Array) -> Array:
            for axis, size in enumerate((rows, columns)):
                starts = np.arange(size) * sums.shape[axis] // size
                sums = np.add.reduceat(sums, starts, axis)
            return sums

        with np.errstate(all="ignore"):
            return np.asarray(np.sqrt(pooled(self.squares) / pooled(self.counts)))


def no_tiles(shape: Shape) -> Tiles:
    """Return the empty grid for a matrix of this shape."""
    size = min(shape[0], _MOST_ROWS), min(shape[1], _MOST_COLUMNS)
    return Tiles(np.zeros(size), np.zeros(size))


def tiles(matrix: Values, piece: range) -> Tiles:
    """Add up one piece of a matrix, tile by tile."""
    grid = no_tiles(matrix.shape)
    start = piece.start
    for bits in matrix.chunks(piece):
        with np.errstate(all="ignore"):
            squares = np.square(np.abs(to_numbers(bits, matrix.dtype)), dtype=np.float64)
        for box, part in boxes_within(squares, matrix.shape, start):
            _add_box(grid, box, part, matrix.shape)
        start += len(bits)
    return grid


def _add_box(grid: Tiles, box: Box, squares: Array, matrix_shape: Shape) -> None:
    """Add the squares of one box of the matrix to the tiles that it touches."""
    touched = []  # along each axis, the indexes of those tiles
    widths = []  # and how much of the box lies in each
    for axis, side in enumerate(box):
        tile_of = np.arange(side.start, side.stop) * grid.counts.shape[axis] // matrix_shape[axis]
        indexes, starts, sizes = np.unique(tile_of, return_index=True, return_counts=True)
        squares = np.add.reduceat(squares, starts, axis)
        touched.append(indexes)
        widths.append(sizes)
    grid.squares[np.ix_(*touched)] += squares
    grid.counts[np.ix_(*touched)] += np.outer(*widths)
