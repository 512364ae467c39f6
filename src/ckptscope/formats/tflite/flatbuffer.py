"""Reads a FlatBuffer by position, so that its weights are skipped."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ckptscope.core.errors import malformed, over_limit
from ckptscope.core.limits import MAX_HEADER_BYTES
from ckptscope.sources.base import Source
from ckptscope.sources.blocks import Blocks

_OFFSET_BYTES = 4
_FIRST_SLOT = 4  # in a vtable, after its own size and its table's
_SLOT_BYTES = 2
_MOST_REREADS = 16  # of each byte: tables may share their parts, and so multiply


class Vector(NamedTuple):
    """Where a vector's items start, and how many there are."""

    start: int = 0
    length: int = 0


class FlatBuffer:
    """One such file. Reading raises DamageError where an offset leads outside it."""

    def __init__(self, source: Source) -> None:
        self.source = Blocks(source)
        self._budget = min(_MOST_REREADS * source.size, MAX_HEADER_BYTES)

    @property
    def root(self) -> "Table":
        """The table from which all others are reached."""
        return Table(self, self.target_of(0))

    def target_of(self, position: int) -> int:
        """Return where the offset at a position leads."""
        return position + self.number_at(position, "I")

    def number_at(self, position: int, code: str) -> int:
        """Return the integer at a position. `code` is its type, as `struct` has it."""
        data = self.bytes_at(position, struct.calcsize(code))
        return int(struct.unpack(f"<{code}", data)[0])

    def bytes_at(self, position: int, length: int) -> bytes:
        """Return some of its bytes."""
        if position < 0:
            raise malformed(self.source, "an offset leads before its start")
        if position + length <= self.source.size:  # else reading says that it is cut
            self._budget -= length
        if self._budget < 0:
            raise over_limit(self.source, "its tables are too large, or are referred to too often")
        return self.source.read_at(position, length)


class Table:
    """A record whose fields are taken by number. An absent one is zero or empty."""

    def __init__(self, file: FlatBuffer, position: int) -> None:
        self._file = file
        self._position = position
        self._vtable = position - file.number_at(position, "i")
        self._vtable_size = file.number_at(self._vtable, "H")

    def number(self, field: int, code: str) -> int:
        """Return an integer, whose type `code` gives as `struct` has it."""
        position = self._position_of(field)
        return self._file.number_at(position, code) if position else 0

    def table(self, field: int) -> "Table | None":
        """Return the table that a field leads to."""
        position = self._position_of(field)
        return Table(self._file, self._file.target_of(position)) if position else None

    def vector(self, field: int) -> Vector:
        """Return where a vector lies, without reading its items."""
        position = self._position_of(field)
        if not position:
            return Vector()
        start = self._file.target_of(position)
        return Vector(start + _OFFSET_BYTES, self._file.number_at(start, "I"))

    def tables(self, field: int) -> "Iterator[Table]":
        """Yield each table of a vector."""
        start, length = self.vector(field)
        for position in range(start, start + _OFFSET_BYTES * length, _OFFSET_BYTES):
            yield Table(self._file, self._file.target_of(position))

    def integers(self, field: int) -> tuple[int, ...]:
        """Return a vector of 32-bit integers."""
        start, length = self.vector(field)
        data = self._file.bytes_at(start, struct.calcsize("i") * length)
        return struct.unpack(f"<{length}i", data)

    def text(self, field: int) -> str:
        """Return a string, with escapes for any bytes that are not UTF-8."""
        start, length = self.vector(field)
        with_terminator = self._file.bytes_at(start, length + 1)
        return with_terminator[:-1].decode(errors="backslashreplace")

    def _position_of(self, field: int) -> int:
        """Return where a field lies, or 0 if it is absent."""
        slot = _FIRST_SLOT + _SLOT_BYTES * field
        if slot + _SLOT_BYTES > self._vtable_size:
            return 0
        offset = self._file.number_at(self._vtable + slot, "H")
        return self._position + offset if offset else 0
