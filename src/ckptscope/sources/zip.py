"""Zip archives as torch writes them, and as they survive a cut.

`zipfile` won't do: it refuses torch's unrecorded CRCs, needs the index at the end of the file,
and shares one seek position between threads.
"""

from collections.abc import Callable, Iterator
from struct import Struct
from struct import error as StructError
from typing import NamedTuple

from ckptscope.core.errors import DamageError, malformed, over_limit
from ckptscope.core.formatting import clip, size_text
from ckptscope.core.limits import (
    FREE_HEADER_INFLATION_BYTES,
    MAX_HEADER_BYTES,
    MAX_INFLATION,
    MAX_TENSORS,
)
from ckptscope.sources.base import Source
from ckptscope.sources.cursor import Cursor
from ckptscope.sources.decoded import Decoded, Inflater

LOCAL_MAGIC = b"PK\x03\x04"
_CENTRAL_MAGIC = b"PK\x01\x02"
_END_MAGIC = b"PK\x05\x06"
_END64_MAGIC = b"PK\x06\x06"
_DESCRIPTOR_MAGIC = b"PK\x07\x08"

_LOCAL = Struct("<4s2xHH4xIIIHH")
_CENTRAL = Struct("<4s4xHH4xIIIHHH8xI")
_END = Struct("<12xIIH")
_END64 = Struct("<4s36xQQ")
_LOCATOR_BYTES = 20
_EXTRA = Struct("<HH")
_OVERFLOW = 0xFFFFFFFF
_STORED, _DEFLATED = 0, 8
_ENCRYPTED, _HAS_DESCRIPTOR = 1, 8
_MOST_PADDING = 128  # that torch puts after a local header
_TAIL_BYTES = 66_000  # the end records and the longest comment
_REMOTE_SCAN_BYTES = 32 << 20


class Entry(NamedTuple):
    name: str
    header_offset: int
    size: int
    stored_size: int
    method: int
    crc: int
    missing: int = 0


class Index(NamedTuple):
    entries: list[Entry]
    trailing: int  # bytes after the archive's end


def read_index(source: Source, end: int | None = None) -> Index | None:
    """The central directory; None where the source doesn't end with one."""
    end = source.size if end is None else min(end, source.size)
    tail_start = max(0, end - _TAIL_BYTES)
    tail = source.read_at(tail_start, end - tail_start)
    at = tail.rfind(_END_MAGIC, 0, max(0, len(tail) - _END.size + 4))
    if at < 0:
        return None
    size, offset, comment = _END.unpack_from(tail, at)
    records_start = at
    at64 = at - _LOCATOR_BYTES - _END64.size
    if at64 >= 0 and tail.startswith(_END64_MAGIC, at64):
        _, size, offset = _END64.unpack_from(tail, at64)
        records_start = at64
    if offset + size != tail_start + records_start:
        return None  # weights that look like an end record, or a zip inside this one
    if size > MAX_HEADER_BYTES:
        raise over_limit(source, f"its zip index is larger than {size_text(MAX_HEADER_BYTES)}")
    table = source.read_at(offset, size)
    if size > MAX_TENSORS * _CENTRAL.size and table.count(_CENTRAL_MAGIC) > MAX_TENSORS:
        raise over_limit(source, f"more than {MAX_TENSORS:,} members")
    try:
        entries = list(_central_entries(source, table, offset))
    except StructError:
        raise malformed(source, "its zip index is damaged") from None
    return Index(entries, max(0, source.size - (tail_start + at + _END.size + comment)))


def _central_entries(source: Source, table: bytes, data_end: int) -> Iterator[Entry]:
    at = 0
    while at < len(table):
        magic, flags, method, crc, stored, size, name_length, extra, comment, offset = (
            _CENTRAL.unpack_from(table, at)
        )
        if magic != _CENTRAL_MAGIC:
            raise StructError
        at += _CENTRAL.size + name_length
        name = table[at - name_length : at].decode(errors="replace")
        if _OVERFLOW in (size, stored, offset):
            size, stored, offset = _widened(table[at : at + extra], size, stored, offset)
        at += extra + comment
        if flags & _ENCRYPTED:
            raise malformed(source, f"its member {clip(name)} is encrypted")
        if offset + stored > data_end or (method == _STORED and size != stored):
            raise malformed(source, f"the size of its member {clip(name)} is wrong")
        yield Entry(name, offset, size, stored, method, crc)


def _widened(extra: bytes, *fields: int) -> list[int]:
    """Replaces each overflowed field from the zip64 record, which holds only those."""
    at = 0
    while (header := _EXTRA.unpack_from(extra, at))[0] != 1:
        at += _EXTRA.size + header[1]
    wide = iter(Struct(f"<{fields.count(_OVERFLOW)}Q").unpack_from(extra, at + _EXTRA.size))
    return [next(wide) if field == _OVERFLOW else field for field in fields]


class _Stored(Source):
    """A member's bytes. Finding them costs a read, which waits until they are wanted."""

    def __init__(self, archive: Source, entry: Entry) -> None:
        size = entry.stored_size - (entry.missing if entry.method == _STORED else 0)
        super().__init__(archive.member_address(entry.name), size, archive.remote)
        self._archive, self._entry = archive, entry
        self._start = 0

    def expect(self, offset: int, length: int) -> None:
        if not offset:  # else the range's place is not yet known
            header = _LOCAL.size + len(self._entry.name) + _MOST_PADDING
            self._archive.expect(self._entry.header_offset, header + length)

    def _read(self, offset: int, length: int) -> bytes:
        if not self._start:
            # torch pads the local header for alignment, so the index can't say where it ends.
            at = self._entry.header_offset
            magic, *_, name_length, extra = _LOCAL.unpack(self._archive.read_at(at, _LOCAL.size))
            if magic != LOCAL_MAGIC:
                raise malformed(self, "its zip header is damaged")
            self._start = at + _LOCAL.size + name_length + extra
        return self._archive.read_at(self._start + offset, length)


def open_member(source: Source, entry: Entry) -> Source:
    stored = _Stored(source, entry)
    if entry.method == _STORED:
        return stored
    if entry.method != _DEFLATED:
        raise malformed(stored, f"torch can't read its compression method, {entry.method}")
    return Decoded(stored.address, entry.size - entry.missing, Inflater(stored))


def open_header(source: Source, entry: Entry) -> Source:
    """A member that will be parsed, and so must not be a compression bomb."""
    if entry.size > max(FREE_HEADER_INFLATION_BYTES, MAX_INFLATION * entry.stored_size):
        inflation = f"{size_text(entry.stored_size)} inflate to {size_text(entry.size)}"
        raise over_limit(source.member_address(entry.name), inflation)
    # The margin brings along the small members that torch writes next.
    source.prefetch(entry.header_offset, entry.stored_size + 4096)
    return open_member(source, entry)


class Salvage:
    """Finds the members of an archive without its index, by following their own headers.

    torch leaves the sizes out of those, so `size_of` may supply them and save a search.
    """

    def __init__(self, source: Source, size_of: Callable[[str], int | None] = lambda _: None):
        self._source = source
        self._cursor = Cursor(source)
        self._size_of = size_of
        self.end = 0  # of the last member found

    def __iter__(self) -> Iterator[Entry]:
        while self._source.read_some(self.end, 4) == LOCAL_MAGIC:
            try:
                entry = self._next_entry()
            except (DamageError, StructError):
                return
            yield entry

    def index(self) -> Index | None:
        """The index after all, where much other data follows the archive."""
        if self._source.read_some(self.end, 4) != _CENTRAL_MAGIC:
            return None
        found = next(self._search(_END_MAGIC, self.end), None)
        return None if found is None else read_index(self._source, found + _END.size)

    def _next_entry(self) -> Entry:
        cursor, offset = self._cursor, self.end
        cursor.position = offset
        _, flags, method, crc, stored, size, name_length, extra_length = cursor.unpack(_LOCAL)
        name = cursor.take(name_length).decode(errors="replace")
        extra = cursor.take(extra_length)
        start = cursor.position
        left = self._source.size - start
        if _OVERFLOW in (size, stored):
            size, stored = _widened(extra, size, stored)
        self.end = start + stored
        if flags & _HAS_DESCRIPTOR:
            known = self._size_of(name) if method == _STORED else None
            crc, stored, size, self.end = self._described(start, known)
        is_whole = stored < left  # something always follows a member
        present = min(size, left) if method == _STORED else size * is_whole
        return Entry(name, offset, size, stored, method, crc, size - present)

    def _described(self, start: int, known: int | None) -> tuple[int, int, int, int]:
        """The CRC, both sizes and the end of a member that a data descriptor follows."""
        places = self._search(_DESCRIPTOR_MAGIC, start) if known is None else [start + known]
        for place in places:
            data = self._source.read_some(place, 28).ljust(28, b"\0")
            wide = data[16:18] != b"PK" and data[24:26] == b"PK"
            layout = Struct("<4sIQQ" if wide else "<4sIII")
            magic, crc, stored, size = layout.unpack_from(data)
            if magic == _DESCRIPTOR_MAGIC and stored == place - start:
                return crc, stored, size, place + layout.size
        size = self._source.size - start if known is None else known
        return 0, size, size, start + size

    def _search(self, magic: bytes, start: int) -> Iterator[int]:
        source, cursor = self._source, self._cursor
        end = min(source.size, start + _REMOTE_SCAN_BYTES) if source.remote else source.size
        while start + len(magic) <= end:
            index = cursor.fill(start, len(magic))
            found = cursor.buffer.find(magic, index)
            if found < 0:
                start = cursor.start + len(cursor.buffer) - len(magic) + 1
            else:
                start = cursor.start + found + 1
                yield start - 1
