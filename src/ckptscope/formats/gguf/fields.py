"""Reads the typed values of a GGUF header: numbers, strings and arrays."""

from array import array
from struct import Struct, calcsize
from struct import error as StructError
from typing import Any

from ckptscope.core.documents import ITEMS_SHOWN, LONGEST_LIST
from ckptscope.core.errors import malformed, nested_too_deep, over_limit
from ckptscope.core.limits import MAX_DEPTH
from ckptscope.core.manifest import LongArray
from ckptscope.sources.base import Source
from ckptscope.sources.cursor import Cursor

FLOAT32, STRING, ARRAY = 6, 8, 9
# By a type's id: its name, and its code for `struct` if it is a number.
TYPES = {
    0: ("uint8", "B"), 1: ("int8", "b"), 2: ("uint16", "H"), 3: ("int16", "h"),
    4: ("uint32", "I"), 5: ("int32", "i"), FLOAT32: ("float32", "f"), 7: ("bool", "?"),
    STRING: ("string", ""), ARRAY: ("array", ""),
    10: ("uint64", "Q"), 11: ("int64", "q"), 12: ("float64", "d"),
}  # fmt: skip
_MOST_ITEMS = 10_000_000  # of those that must be walked one by one


class Fields:
    """Reads values one after another, in the file's byte order and with its width of counts."""

    def __init__(self, source: Source, position: int, big_endian: bool, version: int) -> None:
        self.cursor = Cursor(source, position, header_only=True)
        self._big_endian = big_endian
        self._version = version
        self._order = ">" if big_endian else "<"
        self._uint32 = Struct(self._order + "I")
        self._uint64 = Struct(self._order + "Q")
        self._count = self._uint64
        if version == 1:
            self._count = self._uint32

    def at(self, position: int) -> "Fields":
        """Return a reader of the same file that starts at another byte."""
        return Fields(self.cursor.source, position, self._big_endian, self._version)

    def uint32(self) -> int:
        """Read a 32-bit number."""
        return int(self.cursor.unpack(self._uint32)[0])

    def uint64(self) -> int:
        """Read a 64-bit number."""
        return int(self.cursor.unpack(self._uint64)[0])

    def count(self) -> int:
        """Read a length or a dimension."""
        return int(self.cursor.unpack(self._count)[0])

    def string(self) -> str:
        """Read a length, and a string of so many bytes."""
        return self.cursor.take(self.count()).decode(errors="backslashreplace")

    def next_type(self) -> str:
        """Return the name of the next value's type, such as `int32[]`, and stay before it."""
        start = self.cursor.position
        self.cursor.fill(start, 2 * self._uint32.size)  # so that going back reads nothing again
        type_id, suffix = self.uint32(), ""
        if type_id == ARRAY:
            type_id, suffix = self.uint32(), "[]"
        self.cursor.position = start
        name, _ = TYPES.get(type_id, ("unknown", ""))
        return name + suffix

    def value(self, whole: bool = False) -> Any:
        """Read a type, and a value of that type. Unless `whole`, a long array is a `LongArray`."""
        (value,) = self._items(self.uint32(), count=1, whole=whole, depth=0)
        return value

    def _items(self, type_id: int, count: int, whole: bool, depth: int) -> list[Any]:
        if type_id == STRING:
            return [self.string() for _ in range(count)]
        if type_id == ARRAY:
            return [self._array(whole, depth + 1) for _ in range(count)]
        data = self.cursor.take(count * self._least_bytes(type_id))
        _, code = TYPES[type_id]
        numbers = Struct(f"{self._order}{count}{code}").unpack(data)
        if type_id == FLOAT32:
            return [_with_fewest_digits(number) for number in numbers]
        return list(numbers)

    def _array(self, whole: bool, depth: int) -> list[Any] | LongArray:
        if depth > MAX_DEPTH:
            raise nested_too_deep(self.cursor.source, "arrays")
        type_id, count = self.uint32(), self.count()
        self.cursor.require(self.cursor.position + count * self._least_bytes(type_id))
        if type_id in (STRING, ARRAY) and count > _MOST_ITEMS:
            raise over_limit(self.cursor.source, f"an array of {count:,} strings or arrays")
        if whole or count <= LONGEST_LIST:
            return self._items(type_id, count, whole, depth)

        first_items = self._items(type_id, ITEMS_SHOWN, whole, depth)
        self.skip_items(type_id, count - ITEMS_SHOWN, depth)
        type_name, _ = TYPES[type_id]
        return LongArray(type_name, count, first_items)

    def skip_items(self, type_id: int, count: int, depth: int = 0) -> None:
        """Move past this many items of an array."""
        if type_id == STRING:
            self._skip_strings(count)
        elif type_id == ARRAY:
            for _ in range(count):
                self._array(whole=False, depth=depth + 1)
        else:
            self.cursor.skip(count * self._least_bytes(type_id))

    def _skip_strings(self, count: int) -> None:
        """Hop from length to length in the cursor's buffer. A vocabulary is most of a header."""
        cursor = self.cursor
        width, unpack = self._count.size, self._count.unpack_from
        while count:
            cursor.require(cursor.position + width)
            at = cursor.fill(cursor.position, width)
            buffer = cursor.buffer
            for hopped in range(count):
                try:
                    at += width + unpack(buffer, at)[0]
                except (StructError, OverflowError):  # the next length lies beyond the buffer
                    count -= hopped
                    break
            else:
                count = 0
            cursor.skip(cursor.start + at - cursor.position)

    def _least_bytes(self, type_id: int) -> int:
        """Return the size of a number, or of the length that a string or an array has at least."""
        if type_id not in TYPES:
            where = f"near byte {self.cursor.position:,}"
            raise malformed(self.cursor.source, f"a value of unknown type {type_id} {where}")
        if type_id in (STRING, ARRAY):
            return self._count.size
        _, code = TYPES[type_id]
        return calcsize(self._order + code)


def array_length(value: object) -> int:
    """Return how many items a value has, whether or not all were kept; 0 for a non-array."""
    if isinstance(value, LongArray):
        return value.length
    if isinstance(value, list):
        return len(value)
    return 0


def _with_fewest_digits(number: float) -> float:
    """Return 1e-05 for the float32 that Python would print as 9.999999747378752e-06."""
    for digits in (6, 7, 8, 9):
        short = float(f"{number:.{digits}g}")
        if array("f", [short])[0] == number:
            return short
    return number
