"""The typed values of a GGUF header."""

from array import array
from struct import Struct
from typing import Any

from ckptscope.core.errors import malformed, over_limit
from ckptscope.core.limits import MAX_DEPTH
from ckptscope.core.manifest import LongArray
from ckptscope.sources.base import Source
from ckptscope.sources.cursor import Cursor

_STRING, _ARRAY = 8, 9
_TYPES = {
    0: ("uint8", "B"), 1: ("int8", "b"), 2: ("uint16", "H"), 3: ("int16", "h"),
    4: ("uint32", "I"), 5: ("int32", "i"), 6: ("float32", "f"), 7: ("bool", "?"),
    _STRING: ("string", ""), _ARRAY: ("array", ""),
    10: ("uint64", "Q"), 11: ("int64", "q"), 12: ("float64", "d"),
}  # fmt: skip
_LONGEST_KEPT = 32
_FIRST_ITEMS = 8
_MOST_ITEMS = 10_000_000  # of those that must be walked one by one


class Fields:
    """Reads values one after another, in the file's byte order and with its width of counts."""

    def __init__(self, source: Source, position: int, order: str, version: int) -> None:
        self.cursor = Cursor(source, position, header_only=True)
        self._order = order
        self._version = version
        self._count = Struct(order + ("I" if version == 1 else "Q"))

    def at(self, position: int) -> "Fields":
        return Fields(self.cursor.source, position, self._order, self._version)

    def number(self, code: str) -> Any:
        return self.cursor.unpack(Struct(self._order + code))[0]

    def count(self) -> int:
        return int(self.cursor.unpack(self._count)[0])

    def string(self) -> str:
        return self.cursor.take(self.count()).decode(errors="backslashreplace")

    def value(self, whole: bool = False) -> Any:
        """A type and then its value. Unless `whole`, a long array is passed over."""
        return self._items(self.number("I"), 1, whole, 0)[0]

    def _items(self, kind: int, count: int, whole: bool, depth: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind == _ARRAY:
            return [self._array(whole, depth + 1) for _ in range(count)]
        code = self._code(kind)
        data = self.cursor.take(count * Struct("<" + code).size)
        numbers = Struct(f"{self._order}{count}{code}").unpack(data)
        return [_shortest(number) for number in numbers] if code == "f" else list(numbers)

    def _array(self, whole: bool, depth: int) -> list[Any] | LongArray:
        if depth > MAX_DEPTH:
            raise over_limit(self.cursor.source, f"arrays nested more than {MAX_DEPTH} deep")
        kind, count = self.number("I"), self.count()
        code = self._code(kind)
        item_bytes = Struct("<" + code).size or self._count.size
        self.cursor.require(self.cursor.position + count * item_bytes)
        if not code and count > _MOST_ITEMS:
            raise over_limit(self.cursor.source, f"an array of {count:,} strings or arrays")
        if whole or count <= _LONGEST_KEPT:
            return self._items(kind, count, whole, depth)
        first = self._items(kind, _FIRST_ITEMS, whole, depth)
        rest = count - _FIRST_ITEMS
        if kind == _STRING:
            self._skip_strings(rest)
        elif kind == _ARRAY:
            for _ in range(rest):
                self._array(whole, depth + 1)
        else:
            self.cursor.skip(rest * item_bytes)
        return LongArray(_TYPES[kind][0], count, first)

    def _skip_strings(self, count: int) -> None:
        """Most of a header's time is spent here, on the vocabulary."""
        cursor, width, unpack = self.cursor, self._count.size, self._count.unpack_from
        while count:
            cursor.require(cursor.position + width)
            at = cursor.fill(cursor.position, width)
            buffer, last = cursor.buffer, len(cursor.buffer) - width
            while count and at <= last:
                at += width + unpack(buffer, at)[0]
                count -= 1
            cursor.skip(cursor.start + at - cursor.position)

    def _code(self, kind: int) -> str:
        if kind not in _TYPES:
            where = f"near byte {self.cursor.position:,}"
            raise malformed(self.cursor.source, f"a value of unknown type {kind} {where}")
        return _TYPES[kind][1]


def _shortest(number: float) -> float:
    """1e-05 for the float32 that Python would print as 9.999999747378752e-06."""
    for digits in (6, 7, 8, 9):
        short = float(f"{number:.{digits}g}")
        if array("f", [short])[0] == number:
            return short
    return number
