"""Walks a MessagePack document by position, so that the bytes of arrays are skipped."""

from collections.abc import Iterator
from struct import Struct
from typing import NamedTuple

from ckptscope.core.errors import DamageError, malformed, nested_too_deep
from ckptscope.core.limits import MAX_DEPTH
from ckptscope.formats.jax_trees import Path
from ckptscope.sources.base import Source
from ckptscope.sources.cursor import Cursor


class Map(NamedTuple):
    """The start of a map. Its keys and values follow."""

    length: int


class List(NamedTuple):
    """The start of an array. Its items follow."""

    length: int


class Blob(NamedTuple):
    """Bytes that were not read: a binary string, or an extension's, which has a code."""

    start: int
    size: int
    code: int | None = None


Scalar = int | float | bool | str | None
Token = Scalar | Map | List | Blob


def _layouts(first_tag: int, codes: str) -> dict[int, Struct]:
    return {tag: Struct(f">{code}") for tag, code in enumerate(codes, first_tag)}


# By a value's first byte.
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = _layouts(0xCA, "fdBHIQbhiq")
_FIXED_EXTENSION_BYTES = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}
# By the same, the length that follows it.
_BINARIES = _layouts(0xC4, "BHI")
_EXTENSIONS = _layouts(0xC7, "BHI")
_STRINGS = _layouts(0xD9, "BHI")
_LISTS = _layouts(0xDC, "HI")
_MAPS = _layouts(0xDE, "HI")


class Document:
    """A position in a MessagePack file."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.cursor = Cursor(source)

    def leaves(self, path: Path = ()) -> Iterator[tuple[Path, Scalar | Blob]]:
        """Yield each value that is not a container, with the keys that lead to it.

        Raises:
            DamageError: The bytes make no sense, or the file is cut. A blob that the cut falls in
                is yielded first.
        """
        if len(path) > MAX_DEPTH:
            raise nested_too_deep(self.source, "entries")
        token = self.next_token()
        if isinstance(token, Map):
            for _ in range(token.length):
                yield from self.leaves((*path, self._next_key()))
        elif isinstance(token, List):
            for index in range(token.length):
                yield from self.leaves((*path, str(index)))
        else:
            yield path, token
            if isinstance(token, Blob):  # into which the caller may have read
                self.cursor.position = token.start
                self.cursor.skip(token.size)

    def next_token(self) -> Token:
        """Read one scalar, or the start of a container or of a blob."""
        (tag,) = self.cursor.take(1)
        if tag < 0x80:
            return tag
        if tag < 0x90:
            return Map(tag - 0x80)
        if tag < 0xA0:
            return List(tag - 0x90)
        if tag < 0xC0:
            return self._text(tag - 0xA0)
        if tag >= 0xE0:
            return tag - 0x100
        return self._token_after(tag)

    def nonsense(self) -> DamageError:
        """Return the error for what was read last."""
        position = self.cursor.position
        return malformed(self.source, f"its MessagePack makes no sense before byte {position:,}")

    def _token_after(self, tag: int) -> Token:
        """Read a token whose first byte gives only its kind."""
        if tag in _CONSTANTS:
            return _CONSTANTS[tag]
        if tag in _NUMBERS:
            number: int | float = self.cursor.unpack(_NUMBERS[tag])[0]
            return number
        if tag in _STRINGS:
            return self._text(self._length(_STRINGS[tag]))
        if tag in _MAPS:
            return Map(self._length(_MAPS[tag]))
        if tag in _LISTS:
            return List(self._length(_LISTS[tag]))
        if tag in _BINARIES:
            size = self._length(_BINARIES[tag])
            return Blob(self.cursor.position, size)
        if tag in _EXTENSIONS:
            return self._extension(self._length(_EXTENSIONS[tag]))
        if tag in _FIXED_EXTENSION_BYTES:
            return self._extension(_FIXED_EXTENSION_BYTES[tag])
        raise self.nonsense()

    def _next_key(self) -> str:
        key = self.next_token()
        if not isinstance(key, str | int):
            raise self.nonsense()
        return str(key)

    def _length(self, layout: Struct) -> int:
        return int(self.cursor.unpack(layout)[0])

    def _text(self, size: int) -> str:
        try:
            return self.cursor.take(size).decode()
        except UnicodeDecodeError:
            raise self.nonsense() from None

    def _extension(self, size: int) -> Blob:
        (code,) = self.cursor.take(1)
        return Blob(self.cursor.position, size, code)
