"""Finds and opens the members of a zip archive as torch writes it, even one that was cut short.

`zipfile` won't do: it refuses torch's unrecorded CRCs, needs the index at the end of the file,
and shares one seek position between threads.
"""

from collections.abc import Callable, Iterable, Iterator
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

# Magic, flags, method, CRC, stored size, size, and the lengths of the name and the extra field.
_LOCAL = Struct("<4s2xHH4xIIIHH")
# The same, and then the length of the comment and the offset of the local header.
_CENTRAL = Struct("<4s4xHH4xIIIHHH8xI")
_END = Struct("<12xIIH")  # the index's size and offset, and the length of the comment
_END64 = Struct("<4s36xQQ")  # magic, and the index's size and offset
_DESCRIPTOR = Struct("<4sIII")  # magic, CRC, stored size and size
_DESCRIPTOR64 = Struct("<4sIQQ")
_EXTRA = Struct("<HH")  # the id and the length of a record in an extra field
_WIDE_NUMBER = Struct("<Q")
_LOCATOR_BYTES = 20  # between the two end records
_ZIP64_ID = 1
_OVERFLOW = 0xFFFFFFFF  # stands for a number that is in the zip64 record

_STORED = 0
_DEFLATED = 8
_ENCRYPTED_FLAG = 1
_DESCRIPTOR_FLAG = 8

_MOST_PADDING = 128  # that torch puts after a local header
_TAIL_BYTES = 66_000  # the end records and the longest comment
_PREFETCH_MARGIN = 4096  # brings along the small members that torch writes after a pickle
_REMOTE_SCAN_BYTES = 32 << 20


class Entry(NamedTuple):
    """What the archive records of one member."""

    name: str
    header_offset: int
    size: int
    stored_size: int  # once it is compressed
    method: int
    crc: int
    missing: int = 0  # the bytes of `size` that a cut has taken


class Index(NamedTuple):
    """An archive's central directory."""

    entries: list[Entry]
    trailing: int  # bytes after the archive's end


class _EndRecord(NamedTuple):
    index_offset: int
    index_size: int
    archive_end: int


def read_index(source: Source, end: int | None = None) -> Index | None:
    """Read the central directory, or return None if the source doesn't end with one.

    `end` is where the archive ends, if that is before the source does.

    Raises:
        DamageError: The directory is damaged or too large, or a member is encrypted.
    """
    if end is None or end > source.size:
        end = source.size
    record = _find_end_record(source, end)
    if record is None:
        return None
    if record.index_size > MAX_HEADER_BYTES:
        raise over_limit(source, f"its zip index is larger than {size_text(MAX_HEADER_BYTES)}")
    table = source.read_at(record.index_offset, record.index_size)
    has_room_for_too_many = len(table) > MAX_TENSORS * _CENTRAL.size
    if has_room_for_too_many and table.count(_CENTRAL_MAGIC) > MAX_TENSORS:
        raise over_limit(source, f"more than {MAX_TENSORS:,} members")
    try:
        entries = list(_central_entries(source, table, record.index_offset))
    except StructError:
        raise malformed(source, "its zip index is damaged") from None
    return Index(entries, max(0, source.size - record.archive_end))


def _find_end_record(source: Source, end: int) -> _EndRecord | None:
    """Return the last end record before `end`, if it stands right after the index that it names."""
    tail_start = max(0, end - _TAIL_BYTES)
    tail = source.read_at(tail_start, end - tail_start)
    search_end = max(0, len(tail) - _END.size + len(_END_MAGIC))  # so the whole record is there
    position = tail.rfind(_END_MAGIC, 0, search_end)
    if position < 0:
        return None
    size, offset, comment_length = _END.unpack_from(tail, position)
    archive_end = tail_start + position + _END.size + comment_length
    zip64_position = position - _LOCATOR_BYTES - _END64.size
    if zip64_position >= 0 and tail.startswith(_END64_MAGIC, zip64_position):
        position = zip64_position
        _, size, offset = _END64.unpack_from(tail, position)
    if offset + size != tail_start + position:
        return None  # weights that look like an end record, or a zip inside this one
    return _EndRecord(offset, size, archive_end)


def _central_entries(source: Source, table: bytes, data_end: int) -> Iterator[Entry]:
    """Parse the central directory. Every member must lie before `data_end`."""
    position = 0
    while position < len(table):
        (
            magic, flags, method, crc, stored, size,
            name_length, extra_length, comment_length, offset,
        ) = _CENTRAL.unpack_from(table, position)  # fmt: skip
        if magic != _CENTRAL_MAGIC:
            raise StructError
        name_start = position + _CENTRAL.size
        name_end = name_start + name_length
        name = table[name_start:name_end].decode(errors="replace")
        if _OVERFLOW in (size, stored, offset):
            extra = table[name_end : name_end + extra_length]
            size, stored, offset = _from_zip64(extra, size, stored, offset)
        if flags & _ENCRYPTED_FLAG:
            raise malformed(source, f"its member {clip(name)} is encrypted")
        if offset + stored > data_end or (method == _STORED and size != stored):
            raise malformed(source, f"the size of its member {clip(name)} is wrong")
        yield Entry(name, offset, size, stored, method, crc)
        position = name_end + extra_length + comment_length


def _from_zip64(extra: bytes, *fields: int) -> list[int]:
    """Replace each field that has overflowed from the zip64 record, which holds only those."""
    position = 0
    while True:
        record_id, length = _EXTRA.unpack_from(extra, position)
        position += _EXTRA.size
        if record_id == _ZIP64_ID:
            break
        position += length
    numbers = list(fields)
    for place, field in enumerate(fields):
        if field == _OVERFLOW:
            (numbers[place],) = _WIDE_NUMBER.unpack_from(extra, position)
            position += _WIDE_NUMBER.size
    return numbers


class _StoredMember(Source):
    """A member's bytes as they are stored. Finding them costs a read, which is put off."""

    def __init__(self, archive: Source, entry: Entry) -> None:
        size = entry.stored_size
        if entry.method == _STORED:
            size -= entry.missing
        super().__init__(archive.member_address(entry.name), size, archive.remote)
        self._archive = archive
        self._entry = entry
        self._start: int | None = None

    def expect(self, offset: int, length: int) -> None:
        if offset == 0:  # else the range's place is not yet known
            longest_header = _LOCAL.size + len(self._entry.name) + _MOST_PADDING
            self._archive.expect(self._entry.header_offset, longest_header + length)

    def _read(self, offset: int, length: int) -> bytes:
        if self._start is None:
            self._start = self._find_start()
        return self._archive.read_at(self._start + offset, length)

    def _find_start(self) -> int:
        """Read the local header: torch pads it for alignment, so the index can't say its length."""
        offset = self._entry.header_offset
        header = self._archive.read_at(offset, _LOCAL.size)
        magic, *_, name_length, extra_length = _LOCAL.unpack(header)
        if magic != LOCAL_MAGIC:
            raise malformed(self, "its zip header is damaged")
        return int(offset + _LOCAL.size + name_length + extra_length)


def open_member(source: Source, entry: Entry) -> Source:
    """Open a member's bytes, inflating them if they are compressed."""
    stored = _StoredMember(source, entry)
    if entry.method == _STORED:
        return stored
    if entry.method != _DEFLATED:
        raise malformed(stored, f"its compression method, {entry.method}, is not supported")
    return Decoded(stored.address, entry.size - entry.missing, Inflater(stored))


def open_header(source: Source, entry: Entry) -> Source:
    """Open a member that will be parsed, and so must not be a compression bomb."""
    if entry.size > max(FREE_HEADER_INFLATION_BYTES, MAX_INFLATION * entry.stored_size):
        inflation = f"{size_text(entry.stored_size)} inflate to {size_text(entry.size)}"
        raise over_limit(source.member_address(entry.name), inflation)
    source.prefetch(entry.header_offset, entry.stored_size + _PREFETCH_MARGIN)
    return open_member(source, entry)


class _Descriptor(NamedTuple):
    """The record after a member's data, with what its local header leaves out."""

    crc: int
    stored_size: int
    size: int
    end: int  # of the record


class Salvage:
    """The entries of an archive that has no index, found by following the members' own headers.

    torch leaves the sizes out of those, so `size_of(name)` may supply one and save a search.
    """

    def __init__(
        self, source: Source, size_of: Callable[[str], int | None] = lambda name: None
    ) -> None:
        self._source = source
        self._cursor = Cursor(source)
        self._size_of = size_of
        self.end = 0  # of the last member found

    def __iter__(self) -> Iterator[Entry]:
        while self._comes_next(LOCAL_MAGIC):
            try:
                entry = self._next_entry()
            except (DamageError, StructError):
                return
            yield entry

    def index(self) -> Index | None:
        """Read an index that follows the last member after all, hidden by much other data."""
        if not self._comes_next(_CENTRAL_MAGIC):
            return None
        end_record = next(self._search(_END_MAGIC, self.end), None)
        if end_record is None:
            return None
        return read_index(self._source, end_record + _END.size)

    def _comes_next(self, magic: bytes) -> bool:
        return self._source.read_some(self.end, len(magic)) == magic

    def _next_entry(self) -> Entry:
        """Read the local header at `self.end`, and move that past the member."""
        offset = self.end
        cursor = self._cursor
        cursor.position = offset
        _, flags, method, crc, stored, size, name_length, extra_length = cursor.unpack(_LOCAL)
        name = cursor.take(name_length).decode(errors="replace")
        extra = cursor.take(extra_length)
        start = cursor.position
        if _OVERFLOW in (size, stored):
            size, stored = _from_zip64(extra, size, stored)
        self.end = start + stored
        if flags & _DESCRIPTOR_FLAG:
            known_size = None
            if method == _STORED:
                known_size = self._size_of(name)
            crc, stored, size, self.end = self._find_descriptor(start, known_size)

        left = self._source.size - start
        if method == _STORED:
            missing = max(0, size - left)
        elif stored < left:  # something always follows a whole member
            missing = 0
        else:  # how much of it still inflates is not known
            missing = size
        return Entry(name, offset, size, stored, method, crc, missing)

    def _find_descriptor(self, start: int, known_size: int | None) -> _Descriptor:
        """Return the descriptor of the data at `start`, or a stand-in if it has been cut off."""
        positions: Iterable[int]
        if known_size is None:
            positions = self._search(_DESCRIPTOR_MAGIC, start)
            assumed_size = self._source.size - start
        else:
            positions = [start + known_size]
            assumed_size = known_size
        for position in positions:
            descriptor = self._descriptor_at(position)
            if descriptor and descriptor.stored_size == position - start:
                return descriptor
        return _Descriptor(0, assumed_size, assumed_size, start + assumed_size)

    def _descriptor_at(self, position: int) -> _Descriptor | None:
        length = _DESCRIPTOR64.size + len(LOCAL_MAGIC)
        data = self._source.read_some(position, length).ljust(length, b"\0")
        # Only the place of the next record says whether this one has wide sizes.
        layout = _DESCRIPTOR
        ends_early = data.startswith(b"PK", _DESCRIPTOR.size)
        if not ends_early and data.startswith(b"PK", _DESCRIPTOR64.size):
            layout = _DESCRIPTOR64
        magic, crc, stored, size = layout.unpack_from(data)
        if magic != _DESCRIPTOR_MAGIC:
            return None
        return _Descriptor(crc, stored, size, position + layout.size)

    def _search(self, magic: bytes, start: int) -> Iterator[int]:
        """Yield each position of `magic` from `start` on. In a remote file, give up early."""
        cursor = self._cursor
        end = self._source.size
        if self._source.remote:
            end = min(end, start + _REMOTE_SCAN_BYTES)
        position = start
        while position + len(magic) <= end:
            index = cursor.fill(position, len(magic))
            found = cursor.buffer.find(magic, index)
            if found >= 0:
                match = cursor.start + found
                position = match + 1
                yield match
            else:  # the buffer's last bytes may be the first of a match
                position = cursor.start + len(cursor.buffer) - len(magic) + 1
