"""Unpacks codes of a few bits each from bytes, and looks them up in a table."""

from collections.abc import Callable
from functools import partial
from math import gcd

import numpy as np

from ckptscope.core.dtypes import DTYPES, FLOAT32
from ckptscope.core.errors import UndecodableError
from ckptscope.core.shapes import Shape
from ckptscope.sources.threads import Once
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, Bits


class UnpackedCodes(Values):
    """Packed codes as one byte each; or with a table, the float32 entry for each.

    Each row of codes starts at a new byte of `data`.
    """

    def __init__(
        self,
        data: Values,
        shape: Shape,
        bits: int,
        high_first: bool,
        table: Callable[[], Array] | None,
    ) -> None:
        if table:
            super().__init__(FLOAT32, shape, data.step // 4)
        else:
            super().__init__(DTYPES["uint8"], shape, data.step)
        self._data = data
        self._bits = bits
        self._entries = Once(partial(_entries, table, bits))
        self._entries_by_byte = Once(partial(_entries_by_byte, self._entries, bits, high_first))
        # A unit is the shortest run of bytes that can be unpacked alone.
        row_bytes = data.shape[-1]
        row_codes = shape[-1]
        has_padded_rows = 8 * row_bytes != bits * row_codes and data.size > row_bytes
        if has_padded_rows:
            self._unit_bytes = row_bytes
            self._unit_codes = row_codes
        else:
            self._unit_bytes = bits // gcd(8, bits)
            self._unit_codes = 8 // gcd(8, bits)

    def read(self, start: int, stop: int) -> Bits:
        """Read the units that hold a range of codes, and unpack them."""
        if start == stop:
            return self._empty(0)
        first, skipped = divmod(start, self._unit_codes)
        last = (stop + self._unit_codes - 1) // self._unit_codes
        numbers = self._unpack(self._read_units(first, last))
        return numbers.reshape(-1)[skipped : skipped + stop - start]

    def _read_units(self, first: int, last: int) -> Array:
        """Read a row of bytes for each unit. The tensor's last may be short, and is padded."""
        start = first * self._unit_bytes
        stop = last * self._unit_bytes
        data = self._data.read(start, min(stop, self._data.size))
        missing = stop - start - len(data)
        if missing:
            data = np.pad(data, (0, missing))
        return data.reshape(-1, self._unit_bytes)

    def _unpack(self, units: Array) -> Array:
        entries = self._entries()
        if 8 % self._bits:  # some codes lie across two bytes
            return entries.take(_split(units, self._bits, self._unit_codes))
        numbers = self._entries_by_byte().take(units.reshape(-1)).view(entries.dtype)
        return numbers.reshape(len(units), -1)[:, : self._unit_codes]


def _entries(table: Callable[[], Array] | None, bits: int) -> Array:
    """Return the number for each code, which without a table is the code itself."""
    entries: Array = np.arange(256, dtype=np.uint8)
    if table:
        entries = table()
    if entries.size < 1 << bits:
        raise UndecodableError(f"its table has {entries.size} entries, for {bits}-bit codes")
    return entries.ravel()


def _entries_by_byte(entries: Callable[[], Array], bits: int, high_first: bool) -> Array:
    """Return, for each byte, the entries of all its codes as one item, to look up at once."""
    every_byte = np.arange(256, dtype=np.uint8)[:, None]
    codes = _split(every_byte, bits, 8 // bits)
    if high_first:
        codes = codes[:, ::-1]
    rows = entries().take(codes)
    return rows.view(f"V{rows[0].nbytes}").ravel()


def _split(rows: Array, bits: int, count: int) -> Array:
    """Split each row of bytes into `count` codes, lowest bits first."""
    planes = np.unpackbits(rows, axis=1, count=count * bits, bitorder="little")
    return np.packbits(planes.reshape(len(rows), count, bits), 2, bitorder="little")[..., 0]
