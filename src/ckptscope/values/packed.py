"""Codes of a few bits each, packed into bytes."""

from collections.abc import Callable
from functools import partial
from math import gcd

import numpy as np

from ckptscope.core.dtypes import DTYPES, FLOAT32
from ckptscope.core.errors import UndecodableError
from ckptscope.core.shapes import Shape
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, Bits
from ckptscope.values.once import Once


class Codes(Values):
    """The codes as bytes; or with a table, the float32 entry for each."""

    def __init__(
        self,
        data: Values,
        shape: Shape,
        bits: int,
        high_first: bool,
        table: Callable[[], Array] | None,
    ) -> None:
        super().__init__(
            FLOAT32 if table else DTYPES["uint8"], shape, data.step // 4 if table else data.step
        )
        self._data, self._bits = data, bits
        self._entries = Once(partial(_entries, table, bits))
        self._by_byte = Once(partial(_entries_by_byte, self._entries, bits, high_first))
        # The shortest run of bytes that can be unpacked alone, and the codes in it.
        self._unit = (bits // gcd(8, bits), 8 // gcd(8, bits))
        has_padded_rows = 8 * data.shape[-1] != bits * shape[-1] and data.size > data.shape[-1]
        if has_padded_rows:
            self._unit = (data.shape[-1], shape[-1])

    def read(self, start: int, stop: int) -> Bits:
        if start == stop:
            return self._empty(0)
        unit_bytes, unit_codes = self._unit
        first, last = start // unit_codes, -(-stop // unit_codes)
        data = self._data.read(first * unit_bytes, min(last * unit_bytes, self._data.size))
        if short := (last - first) * unit_bytes - len(data):
            data = np.pad(data, (0, short))
        if 8 % self._bits:
            numbers = self._entries().take(
                _split(data.reshape(-1, unit_bytes), self._bits, unit_codes)
            )
        else:
            by_byte, entries = self._by_byte(), self._entries()
            numbers = (
                by_byte.take(data).view(entries.dtype).reshape(last - first, -1)[:, :unit_codes]
            )
        return numbers.reshape(-1)[start % unit_codes :][: stop - start]


def _entries(table: Callable[[], Array] | None, bits: int) -> Array:
    entries = table() if table else np.arange(256, dtype=np.uint8)
    if entries.size < 1 << bits:
        raise UndecodableError(f"its table has {entries.size} entries, for {bits}-bit codes")
    return entries.ravel()


def _entries_by_byte(entries: Callable[[], Array], bits: int, high_first: bool) -> Array:
    """For each byte, the entries of all its codes as one item, to look up at once."""
    codes = _split(np.arange(256, dtype=np.uint8)[:, None], bits, 8 // bits)
    found = entries().take(codes[:, ::-1] if high_first else codes)
    return found.view(f"V{found[0].nbytes}").ravel()


def _split(rows: Array, bits: int, count: int) -> Array:
    planes = np.unpackbits(rows, axis=1, count=count * bits, bitorder="little")
    return np.packbits(planes.reshape(len(rows), count, bits), 2, bitorder="little")[..., 0]
