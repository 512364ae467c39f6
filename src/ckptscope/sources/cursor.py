"""Reads a source from front to back through a buffer, and skips over weights cheaply."""

from struct import Struct
from typing import Any

from ckptscope.core.errors import over_limit, truncated
from ckptscope.core.formatting import size_text
from ckptscope.core.limits import MAX_HEADER_BYTES
from ckptscope.sources.base import Source

_SHORTEST_READ = 16 << 10
_LONGEST_LOCAL_READ = 256 << 10
_LONGEST_REMOTE_READ = 64 << 20
_SHORT_SKIP = 512  # a skip this short, over one string, still counts as sequential
_USUAL_LINE = 256


class Cursor:
    """A position in a source, with a buffer that doubles while reading stays sequential.

    A header therefore takes few reads and at most twice its bytes, and a jump over weights takes
    one small read. With `header_only`, only parts of a header are skipped, so all reading counts
    as sequential.

    Attributes:
        position: Where the next `take` begins.
        buffer: The bytes that are held. Hot loops use it directly, after `fill`.
        start: Where in the source the buffer begins.
    """

    def __init__(self, source: Source, position: int = 0, header_only: bool = False) -> None:
        self.source = source
        self.position = position
        self.buffer = b""
        self.start = position
        self._header_only = header_only
        self._read_since_jump = 0
        self._longest_read = _LONGEST_LOCAL_READ
        if source.remote:
            self._longest_read = _LONGEST_REMOTE_READ

    def fill(self, position: int, length: int) -> int:
        """Buffer `length` bytes at `position`, or all that are left, and return their index."""
        index = position - self.start
        held = len(self.buffer)
        if 0 <= index <= held:
            if index + length <= held or self.start + held == self.source.size:
                return index
            kept = self.buffer[index:]
        else:
            kept = b""
            is_short_skip = 0 < index < held + _SHORT_SKIP
            if not (self._header_only or is_short_skip):
                self._read_since_jump = 0
        read_ahead = min(self._read_since_jump, self._longest_read)
        wanted = max(length - len(kept), read_ahead, _SHORTEST_READ)
        self.buffer = kept + self.source.read_some(position + len(kept), wanted)
        self.start = position
        self._read_since_jump += wanted
        return 0

    def bytes_at(self, position: int, length: int) -> bytes:
        """Return exactly `length` bytes at `position`, without moving."""
        index = position - self.start
        if index < 0 or index + length > len(self.buffer):
            self.require(position + length)
            if length > MAX_HEADER_BYTES:
                raise over_limit(self.source, f"a value of over {size_text(MAX_HEADER_BYTES)}")
            index = self.fill(position, length)
        return self.buffer[index : index + length]

    def take(self, length: int) -> bytes:
        """Return the next `length` bytes, and move past them."""
        data = self.bytes_at(self.position, length)
        self.position += length
        return data

    def unpack(self, layout: Struct) -> tuple[Any, ...]:
        """Return the fields of the next record, and move past it."""
        return layout.unpack(self.take(layout.size))

    def line(self) -> bytes:
        """Return the bytes before the next newline, and move past that."""
        wanted = _USUAL_LINE
        while True:
            index = self.fill(self.position, wanted)
            newline = self.buffer.find(b"\n", index)
            if newline >= 0:
                return self.take(newline - index + 1)[:-1]
            self.require(self.start + len(self.buffer) + 1)
            searched = len(self.buffer) - index
            wanted = 2 * searched
            if wanted > MAX_HEADER_BYTES:
                raise over_limit(self.source, f"a line of over {size_text(searched)}")

    def skip(self, length: int) -> None:
        """Move past `length` bytes without reading them."""
        self.require(self.position + length)
        self.position += length

    def require(self, end: int) -> None:
        """Raise DamageError unless the source reaches as far as `end`."""
        if end > self.source.size:
            raise truncated(self.source, end, self.source.size)
