"""Sequential reading that skips cheaply."""

from struct import Struct
from typing import Any

from ckptscope.core.errors import over_limit, truncated
from ckptscope.core.formatting import size_text
from ckptscope.core.limits import MAX_HEADER_BYTES
from ckptscope.sources.base import Source

_FIRST_WINDOW = 16 << 10
_NEARBY = 512  # a skip this short, over one string, still counts as sequential
_LOCAL_WINDOW = 256 << 10
_REMOTE_WINDOW = 64 << 20


class Cursor:
    """A position in a source, with a buffer that doubles while reading stays sequential.

    A header therefore takes few reads and at most twice its bytes, and a jump over weights takes
    one small read. Hot loops use `buffer` and `start` directly, after `fill`.

    With `header_only`, what is skipped is no weights, and reading counts as sequential throughout.
    """

    def __init__(self, source: Source, position: int = 0, header_only: bool = False) -> None:
        self.source = source
        self.position = position
        self.buffer = b""
        self.start = position
        self._header_only = header_only
        self._run = 0  # bytes read since the last jump

    def fill(self, position: int, length: int) -> int:
        """Buffers `length` bytes at `position`, or all that are left; gives their index."""
        index = position - self.start
        held = len(self.buffer)
        end = self.start + held
        if 0 <= index <= held:
            if index + length <= held or end == self.source.size:
                return index
            kept = self.buffer[index:]
        else:
            kept, end = b"", position
            if not (self._header_only or 0 < index < held + _NEARBY):
                self._run = 0
        widest = _REMOTE_WINDOW if self.source.remote else _LOCAL_WINDOW
        wanted = max(length - len(kept), min(self._run, widest), _FIRST_WINDOW)
        self.buffer, self.start = kept + self.source.read_some(end, wanted), position
        self._run += wanted
        return 0

    def bytes_at(self, position: int, length: int) -> bytes:
        index = position - self.start
        if index < 0 or index + length > len(self.buffer):
            self.require(position + length)
            if length > MAX_HEADER_BYTES:
                raise over_limit(self.source, f"a value of over {size_text(MAX_HEADER_BYTES)}")
            index = self.fill(position, length)
        return self.buffer[index : index + length]

    def take(self, length: int) -> bytes:
        data = self.bytes_at(self.position, length)
        self.position += length
        return data

    def unpack(self, layout: Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))

    def line(self) -> bytes:
        """The bytes up to the next newline, which is passed."""
        wanted = 256
        while True:
            index = self.fill(self.position, wanted)
            found = self.buffer.find(b"\n", index)
            if found >= 0:
                return self.take(found - index + 1)[:-1]
            self.require(self.start + len(self.buffer) + 1)
            wanted = 2 * (len(self.buffer) - index)
            if wanted > MAX_HEADER_BYTES:
                raise over_limit(self.source, f"a line of over {size_text(wanted / 2)}")

    def skip(self, length: int) -> None:
        self.require(self.position + length)
        self.position += length

    def require(self, end: int) -> None:
        if end > self.source.size:
            raise truncated(self.source, end, self.source.size)
