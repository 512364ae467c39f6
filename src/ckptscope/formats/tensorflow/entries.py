"""Parses the protobuf messages of a checkpoint: its header, its entries and its object graph."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import google_crc32c

from ckptscope.core.errors import malformed
from ckptscope.core.shapes import Shape
from ckptscope.formats.contents import checked_shape
from ckptscope.formats.protobuf import VARINT, Wire, signed, varint_at
from ckptscope.formats.tensorflow.table import unmasked
from ckptscope.sources.base import Memory, Source

_BIG_ENDIAN = 1
_WORD_BYTES = 4
WHOLE_AXIS = -1  # the length of a slice that doesn't cut an axis

Slice = tuple[tuple[int, int], ...]  # a start and a length for each axis


class _Message:
    """A small message, whose fields are taken by number. An absent one has its default."""

    def __init__(self, data: bytes, file: Source) -> None:
        self._file = file
        self._numbers: dict[int, int] = {}
        self._bytes: dict[int, list[bytes]] = defaultdict(list)
        for field, kind, first, last in Wire(Memory(file.address, data)).fields(0, len(data)):
            if kind == VARINT:
                self._numbers[field] = signed(first)
            else:
                self._bytes[field].append(data[first:last])

    def number(self, field: int, default: int = 0) -> int:
        return self._numbers.get(field, default)

    def data(self, field: int) -> bytes:
        return b"".join(self._bytes[field][-1:])

    def text(self, field: int) -> str:
        return self.data(field).decode(errors="backslashreplace")

    def messages(self, field: int) -> "list[_Message]":
        return [_Message(data, self._file) for data in self._bytes[field]]


class Header(NamedTuple):
    """The entry under the empty key."""

    shards: int
    big_endian: bool


class Entry(NamedTuple):
    """Where a tensor lies. One that has slices lies nowhere itself: each slice has an entry."""

    type_code: int
    shape: Shape
    shard: int
    offset: int
    size: int
    crc32c: int
    slices: list[Slice]


def parse_header(data: bytes, index: Source) -> Header:
    """Parse a `BundleHeaderProto`."""
    message = _Message(data, index)
    return Header(shards=message.number(1), big_endian=message.number(2) == _BIG_ENDIAN)


def parse_entry(data: bytes, index: Source) -> Entry:
    """Parse a `BundleEntryProto`."""
    message = _Message(data, index)
    sizes = [axis.number(1) for shape in message.messages(2) for axis in shape.messages(2)]
    slices = [
        tuple((axis.number(1), axis.number(2, WHOLE_AXIS)) for axis in piece.messages(1))
        for piece in message.messages(7)
    ]
    entry = Entry(
        type_code=message.number(1),
        shape=checked_shape(sizes, index),
        shard=message.number(3),
        offset=message.number(4),
        size=message.number(5),
        crc32c=unmasked(int.from_bytes(message.data(6), "little")),
        slices=slices,
    )
    if min(entry.shard, entry.offset, entry.size) < 0:
        raise malformed(index, "a tensor has a negative place or size")
    return entry


def only_string(data: bytes, crc32c: int) -> bytes | None:
    """Return the string that a scalar holds, after its length and that length's own CRC.

    Return None if the tensor's CRC is wrong. That CRC covers the length as four bytes.
    """
    try:
        length, end_of_length = varint_at(data, 0)
        covered = length.to_bytes(_WORD_BYTES, "little") + data[end_of_length:]
    except (IndexError, ValueError, OverflowError):
        return None
    if google_crc32c.value(covered) != crc32c:
        return None
    return data[end_of_length + _WORD_BYTES :]


def variable_names(graph: bytes, file: Source) -> Iterator[tuple[str, str]]:
    """Yield each key in a `TrackableObjectGraph`, with the name that its variable had."""
    for node in _Message(graph, file).messages(1):
        for attribute in node.messages(2):
            yield attribute.text(3), attribute.text(2)


def key_of_slice(name: bytes, piece: Slice) -> bytes:
    """Return the key of a slice's entry: a zero, the name and the extents, in an ordered code."""
    escaped = b"".join({0x00: b"\x00\xff", 0xFF: b"\xff\x00"}.get(b, bytes([b])) for b in name)
    rank = bytes([1, len(piece)]) if piece else b"\0"
    extents = b"".join(_ordered(number) for extent in piece for number in extent)
    return b"\0" + escaped + b"\x00\x01" + rank + extents


def _ordered(number: int) -> bytes:
    """Encode a signed number so that its first bits give its length, and it sorts as bytes."""
    magnitude = ~number if number < 0 else number
    length = magnitude.bit_length() // 7 + 1
    leading_ones = ((1 << length) - 1) << (7 * length)
    return ((number ^ leading_ones) % (1 << 8 * length)).to_bytes(length, "big")
