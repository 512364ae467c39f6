"""Reads and writes protobuf's wire format. It reads by position, so weights are skipped."""

from collections.abc import Iterator

from ckptscope.core.errors import DamageError, malformed, truncated
from ckptscope.sources.base import Source
from ckptscope.sources.cursor import Cursor

# The wire types. A field's tag is its number, shifted left by 3 bits, with one of these.
VARINT = 0
FIXED64 = 1
DELIMITED = 2
FIXED32 = 5

_FIXED_BYTES = {FIXED32: 4, FIXED64: 8}
_LOWEST_TAG = 1 << 3  # no field has the number 0
_ALL_64_BITS = (1 << 64) - 1
_UNBOUNDED = 1 << 65
_LONGEST_PREFIX = 20  # a tag and a length
_SHORT_DELIMITED = frozenset(number << 3 | DELIMITED for number in range(1, 16))  # one-byte tags

# A field's number, its wire type, and where its bytes start and end. For a varint, the last two
# are its value and 0. It is a plain tuple, since a model may have millions of fields.
Field = tuple[int, int, int, int]


class Wire:
    """A file of protobuf messages, each of which is known by where it starts and ends."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._cursor = Cursor(source)

    def fields(self, position: int, end: int | None) -> Iterator[Field]:
        """Yield a message's fields. The outermost message has no `end` but the file's.

        Most of the time that a listing takes is spent here, so common cases are decoded in line.

        Raises:
            DamageError: The bytes make no sense, or the file is cut. The field that the cut falls
                in is yielded first.
        """
        cursor = self._cursor
        size = self.source.size
        if end is None:
            end = size
            bound = _UNBOUNDED  # a field that runs past the file's end is cut, not malformed
        else:
            bound = end
        while position < end:
            at = position - cursor.start
            if not 0 <= at <= len(cursor.buffer) - _LONGEST_PREFIX:
                if position >= size:
                    break
                at = cursor.fill(position, _LONGEST_PREFIX)
            data = cursor.buffer
            try:
                tag = data[at]
                at += 1
                if tag in _SHORT_DELIMITED and (value := data[at]) < 0x80:  # most fields are names
                    start = position + 2
                    if start + value > bound:
                        raise self._nonsense(position)
                    position = start + value
                    yield tag >> 3, DELIMITED, start, position
                    continue
                if tag > 0x7F:
                    tag, at = self._varint(data, at - 1)
                kind = tag & 7
                if kind in (DELIMITED, VARINT):
                    value = data[at]
                    at += 1
                    if value > 0x7F:
                        value, at = self._varint(data, at - 1)
                elif kind in _FIXED_BYTES:
                    value = _FIXED_BYTES[kind]
                else:
                    raise self._nonsense(position)
            except IndexError:  # the file ends inside the tag or the length
                break
            start = cursor.start + at
            if kind == VARINT:
                following = start
                field = (tag >> 3, kind, value, 0)
            else:
                following = start + value
                field = (tag >> 3, kind, start, following)
            if following > bound or tag < _LOWEST_TAG:
                raise self._nonsense(position)
            position = following
            yield field
        if position != end or end > size:
            raise truncated(self.source, max(end, position, size + 1), size)

    def data(self, start: int, end: int) -> bytes:
        """Return a field's bytes. A varint has none."""
        if end <= start:
            return b""
        return self._cursor.bytes_at(start, end - start)

    def text(self, start: int, end: int) -> str:
        """Return a field's text, with escapes for any bytes that are not UTF-8."""
        if end <= start:
            return ""
        return self._cursor.bytes_at(start, end - start).decode("utf-8", "backslashreplace")

    def integers(self, kind: int, start: int, end: int) -> list[int]:
        """Return the signed integers in one field of a repeated one, packed or not."""
        if kind == VARINT:
            return [signed(start)]
        data = self.data(start, end)
        numbers = []
        at = 0
        try:
            while at < len(data):
                number, at = self._varint(data, at)
                numbers.append(signed(number))
        except IndexError:
            raise self._nonsense(start) from None
        return numbers

    def pair(self, start: int, end: int) -> tuple[str, str]:
        """Return the texts of a message that is a key and a value."""
        texts = {}
        for number, _, first, last in self.fields(start, end):
            texts[number] = self.text(first, last)
        return texts.get(1, ""), texts.get(2, "")

    def _varint(self, data: bytes, at: int) -> tuple[int, int]:
        """Return the varint at an index, and the index after it."""
        try:
            return varint_at(data, at)
        except ValueError:
            raise self._nonsense(self._cursor.start + at) from None

    def _nonsense(self, position: int) -> DamageError:
        return malformed(self.source, f"its protobuf makes no sense at byte {position:,}")


def varint_at(data: bytes, at: int) -> tuple[int, int]:
    """Return the varint at an index, and the index after it.

    Raises:
        IndexError: The data ends inside it.
        ValueError: It is too long.
    """
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value & _ALL_64_BITS, at
    raise ValueError("a varint has at most ten bytes")


def signed(value: int) -> int:
    """Return a varint's 64 bits as an integer in two's complement."""
    if value >> 63:
        return value - (1 << 64)
    return value


def varint(value: int) -> bytes:
    """Encode an integer as a varint."""
    value &= _ALL_64_BITS
    data = bytearray()
    while value > 0x7F:
        data.append((value & 0x7F) | 0x80)
        value >>= 7
    data.append(value)
    return bytes(data)


def encoded_tag(number: int, kind: int) -> bytes:
    """Encode the tag that a field of this number and wire type starts with."""
    return varint(number << 3 | kind)


def delimited(number: int, data: bytes) -> bytes:
    """Encode a field that holds a message, a text or bytes."""
    return encoded_tag(number, DELIMITED) + varint(len(data)) + data


def encoded_value(wire: Wire, field: Field) -> bytes:
    """Return a field's value as it is encoded, without its tag or its length."""
    _, kind, first, last = field
    if kind == VARINT:
        return varint(first)
    return wire.data(first, last)
