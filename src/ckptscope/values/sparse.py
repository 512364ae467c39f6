"""Reads sparse tensors as dense ones."""

from math import prod

import numpy as np

from ckptscope.core.dtypes import DType
from ckptscope.core.errors import UndecodableError
from ckptscope.core.shapes import Shape, row_major
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, Bits, is_native, rounded, to_numbers


class SparseValues(Values):
    """A sparse tensor, whose stored entries are held in memory. The rest are zeros.

    `parts` are the layout's tables of indexes, and then the entries.
    """

    def __init__(self, layout: str, shape: Shape, parts: list[Values]) -> None:
        *indexes, entries = parts
        super().__init__(entries.dtype, shape)
        places = _read_places(layout, shape, indexes, entries)
        order = np.argsort(places, kind="stable")
        self._bits = entries.read(0, entries.size)[order]
        self._places, starts = np.unique(places[order], return_index=True)
        if len(starts) < len(self._bits):  # repeated coordinates add up
            self._bits = _sum_runs(self._bits, starts, self.dtype)

    def read(self, start: int, stop: int) -> Bits:
        """Return a range of zeros, with the stored entries that lie in it."""
        out = np.zeros(stop - start, self._bits.dtype)
        first, last = np.searchsorted(self._places, [start, stop])
        out[self._places[first:last] - start] = self._bits[first:last]
        return out


def _sum_runs(bits: Bits, starts: Array, dtype: DType) -> Bits:
    """Add up the elements from each start to the next."""
    if is_native(dtype):
        return np.add.reduceat(bits, starts).astype(bits.dtype)
    return rounded(np.add.reduceat(to_numbers(bits, dtype), starts), dtype)


def _read_places(layout: str, shape: Shape, indexes: list[Values], entries: Values) -> Array:
    """Return the flat position of each stored element, having checked that they fit."""
    try:
        tables = [part.read(0, part.size).astype(np.int64).reshape(part.shape) for part in indexes]
        if layout in ("rows", "coo"):
            places = _coordinate_places(layout, shape, tables[0], entries.shape).ravel()
        else:
            places = _compressed_places(layout, shape, tables, entries.shape).ravel()
        _require_within(places, prod(shape))
        if len(places) != entries.size:
            raise ValueError
    except (ValueError, IndexError, TypeError):
        raise UndecodableError("its sparse indexes don't fit its shape") from None
    return places


def _require_within(indexes: Array, lengths: int | Shape) -> None:
    """Raise ValueError unless each index lies within the length of its axis."""
    if ((indexes < 0) | (indexes >= lengths)).any():
        raise ValueError


def _coordinate_places(layout: str, shape: Shape, table: Array, entries_shape: Shape) -> Array:
    """Return the flat positions for a table with a row (`rows`) or a column (`coo`) per entry."""
    if layout == "rows" and table.ndim == 1:  # they are flat already
        return table
    coordinates = table.T if layout == "coo" else table
    _require_within(coordinates, shape[: coordinates.shape[1]])
    strides = np.array(row_major(shape)[: coordinates.shape[1]], np.int64)
    entry_size = prod(entries_shape[1:])  # an entry may itself be a dense tensor
    return np.asarray(np.add.outer(coordinates @ strides, np.arange(entry_size)))


def _compressed_places(
    layout: str, shape: Shape, tables: list[Array], entries_shape: Shape
) -> Array:
    """Return the flat positions for torch's `csr`, `csc`, `bsr` and `bsc` layouts.

    The shape is that of a batch, then of a matrix, and then of a dense tensor in each cell.
    """
    compressed, plain = tables
    batch_rank = plain.ndim - 1
    rows, columns, *cell_shape = shape[batch_rank:]
    block_rows = block_columns = 1
    if layout in ("bsr", "bsc"):
        block_rows, block_columns = entries_shape[batch_rank + 1 : batch_rank + 3]

    counts = np.diff(compressed).reshape(-1, compressed.shape[-1] - 1)
    if counts.min(initial=0) < 0 or counts.sum() != plain.size:
        raise ValueError
    lines = np.repeat(np.arange(counts.size), counts.ravel())  # counted through the whole batch
    batch, line = np.divmod(lines, counts.shape[1])
    if layout in ("csr", "bsr"):
        row, column = line, plain.ravel()
    else:
        row, column = plain.ravel(), line
    _require_within(row, rows // max(1, block_rows))
    _require_within(column, columns // max(1, block_columns))

    corners = (batch * rows + row * block_rows) * columns + column * block_columns
    within_block = np.add.outer(np.arange(block_rows) * columns, np.arange(block_columns))
    cells = np.add.outer(corners, within_block)
    cell_size = prod(cell_shape)
    return np.asarray(np.add.outer(cells * cell_size, np.arange(cell_size)))
