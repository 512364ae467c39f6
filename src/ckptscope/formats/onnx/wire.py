"""Protobuf's wire format, read by position so that weights are passed over."""

from collections.abc import Iterator

from ckptscope.core.errors import DamageError, malformed, truncated
from ckptscope.sources.base import Source
from ckptscope.sources.cursor import Cursor

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
_LONGEST_PREFIX = 20  # a tag and a length
_SHORT_DELIMITED = frozenset(number << 3 | DELIMITED for number in range(1, 16))  # one-byte tags

# The field's number, its wire type, and either a varint's value and 0 or where its bytes start
# and end.
Field = tuple[int, int, int, int]


class Wire:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._cursor = Cursor(source)

    def fields(self, position: int, end: int | None) -> Iterator[Field]:
        """A message's fields; the outermost message has no `end` but the file's.

        In a cut file the field that runs past the end is given too, and then this raises.
        """
        cursor, size = self._cursor, self.source.size
        bound, end = (1 << 65, size) if end is None else (end, end)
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
                elif kind in (FIXED32, FIXED64):
                    value = 4 if kind == FIXED32 else 8
                else:
                    raise self._nonsense(position)
            except IndexError:
                break
            start = cursor.start + at
            following = start if kind == VARINT else start + value
            if following > bound or tag < 8:
                raise self._nonsense(position)
            position = following
            yield (
                (tag >> 3, kind, value, 0) if kind == VARINT else (tag >> 3, kind, start, following)
            )
        if position != end or end > size:
            raise truncated(self.source, max(end, position, size + 1), size)

    def data(self, start: int, end: int) -> bytes:
        return self._cursor.bytes_at(start, end - start) if end > start else b""

    def text(self, start: int, end: int) -> str:
        data = self._cursor.bytes_at(start, end - start) if end > start else b""
        return data.decode("utf-8", "backslashreplace")

    def integers(self, kind: int, start: int, end: int) -> list[int]:
        """One field of repeated signed integers, packed or not."""
        if kind == VARINT:
            return [signed(start)]
        data, at, numbers = self.data(start, end), 0, []
        try:
            while at < len(data):
                number, at = self._varint(data, at)
                numbers.append(signed(number))
        except IndexError:
            raise self._nonsense(start) from None
        return numbers

    def pair(self, start: int, end: int) -> tuple[str, str]:
        """A message of a key and a value."""
        texts = {
            number: self.text(first, last) for number, _, first, last in self.fields(start, end)
        }
        return texts.get(1, ""), texts.get(2, "")

    def _varint(self, data: bytes, at: int) -> tuple[int, int]:
        value = 0
        for shift in range(0, 70, 7):
            byte = data[at]
            at += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value & (1 << 64) - 1, at
        raise self._nonsense(self._cursor.start + at)

    def _nonsense(self, position: int) -> DamageError:
        return malformed(self.source, f"its protobuf makes no sense at byte {position:,}")


def signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


def varint(value: int) -> bytes:
    value &= (1 << 64) - 1
    data = bytearray()
    while value > 0x7F:
        data.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes(data) + bytes([value])


def delimited(number: int, data: bytes) -> bytes:
    return varint(number << 3 | DELIMITED) + varint(len(data)) + data
