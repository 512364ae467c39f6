"""Sparse tensors, read as dense ones."""

from math import prod

import numpy as np

from ckptscope.core.errors import UndecodableError
from ckptscope.core.shapes import Shape, row_major
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, Bits, is_native, rounded, to_numbers


class Scattered(Values):
    """Holds the stored entries in memory, and makes zeros for the rest."""

    def __init__(self, layout: str, shape: Shape, parts: list[Values]) -> None:
        *indexes, entries = parts
        super().__init__(entries.dtype, shape)
        try:
            tables = [
                part.read(0, part.size).astype(np.int64).reshape(part.shape) for part in indexes
            ]
            places = _places(layout, shape, tables, entries.shape).ravel()
            if len(places) != entries.size or not ((places >= 0) & (places < self.size)).all():
                raise ValueError
        except (ValueError, IndexError, TypeError):
            raise UndecodableError("its sparse indexes don't fit its shape") from None
        order = np.argsort(places, kind="stable")
        bits = entries.read(0, entries.size)[order]
        self._places, starts = np.unique(places[order], return_index=True)
        if len(starts) < len(bits):  # repeated coordinates add up
            native = is_native(self.dtype)
            summed = np.add.reduceat(bits if native else to_numbers(bits, self.dtype), starts)
            bits = summed.astype(bits.dtype) if native else rounded(summed, self.dtype)
        self._bits = bits

    def read(self, start: int, stop: int) -> Bits:
        out = np.zeros(stop - start, self._bits.dtype)
        within = slice(*np.searchsorted(self._places, [start, stop]))
        out[self._places[within] - start] = self._bits[within]
        return out


def _places(layout: str, shape: Shape, tables: list[Array], entries: Shape) -> Array:
    """The flat position of each stored element."""
    if layout == "rows" and tables[0].ndim == 1:
        return tables[0]
    if layout in ("rows", "coo"):
        coordinates = tables[0] if layout == "rows" else tables[0].T
        strides = np.array(row_major(shape)[: coordinates.shape[1]], np.int64)
        return np.asarray(np.add.outer(coordinates @ strides, np.arange(prod(entries[1:]))))

    compressed, plain = tables
    batch_rank = plain.ndim - 1
    rows, columns, *dense = shape[batch_rank:]
    block = entries[batch_rank + 1 : batch_rank + 3] if layout in ("bsr", "bsc") else (1, 1)
    counts = np.diff(compressed).reshape(-1, compressed.shape[-1] - 1)
    if counts.min(initial=0) < 0 or counts.sum() != plain.size:
        raise ValueError
    batch, major = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape[1])
    row, column = (major, plain.ravel()) if layout in ("csr", "bsr") else (plain.ravel(), major)
    corners = (batch * rows + row * block[0]) * columns + column * block[1]
    cells = np.add.outer(corners, np.add.outer(np.arange(block[0]) * columns, np.arange(block[1])))
    return np.asarray(np.add.outer(cells * prod(dense), np.arange(prod(dense))))
