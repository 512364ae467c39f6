"""Gives random access to data that can only be decoded from its start, such as deflate or gzip."""

import copy
import threading
import zlib
from abc import ABC, abstractmethod
from collections import deque
from typing import NamedTuple, Self

from ckptscope.core.errors import AccessError, malformed, over_limit
from ckptscope.core.limits import FREE_ARCHIVE_INFLATION_BYTES, MAX_INFLATION
from ckptscope.core.tensors import Address
from ckptscope.sources.base import CHUNK_BYTES, Source

GZIP_MAGIC = b"\x1f\x8b"
_GZIP_WBITS = 31  # how zlib is told to expect a gzip header
_DEFLATE_WBITS = -15  # or no header at all
_READS_PER_CHUNK = 16  # a decoder reads little at a time, since its output may be much larger
_LANDMARKS = 128
_RECENT_STOPS = 8
_LARGEST_REMOTE_GZIP = 16 << 20


class Decoder(ABC):
    """A decoder of a source, piece by piece. `consumed` counts the bytes that it has read."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.consumed = 0

    @abstractmethod
    def next_piece(self) -> bytes:
        """Return the next decoded bytes, which are empty at the end."""

    def copy(self) -> Self:
        """Return a decoder that goes on from the same place."""
        return copy.copy(self)


class Inflater(Decoder):
    """A decoder of a bare deflate stream, or with `gzip` of a gzip file."""

    def __init__(self, source: Source, gzip: bool = False) -> None:
        super().__init__(source)
        self._gzip = gzip
        self._zlib = zlib.decompressobj(_GZIP_WBITS if gzip else _DEFLATE_WBITS)

    def next_piece(self) -> bytes:
        """Inflate up to a chunk."""
        step = self.source.chunk_bytes // _READS_PER_CHUNK
        while not self._zlib.eof or self._start_next_member():
            data = self._zlib.unconsumed_tail
            if not data:
                data = self.source.read_some(self.consumed, step)
                self.consumed += len(data)
            try:
                piece = self._zlib.decompress(data, CHUNK_BYTES)
            except zlib.error as error:
                raise malformed(self.source, f"its compressed data is damaged ({error})") from None
            if piece or not data:
                return piece
        return b""

    def _start_next_member(self) -> bool:
        """Go on to a further gzip member, if there is one. Parallel compressors write several."""
        start = self.consumed - len(self._zlib.unused_data)
        if not self._gzip or self.source.read_some(start, 2) != GZIP_MAGIC:
            return False
        self.consumed = start
        self._zlib = zlib.decompressobj(_GZIP_WBITS)
        return True

    def copy(self) -> Self:
        """Return a decoder that goes on from the same place."""
        twin = super().copy()
        twin._zlib = self._zlib.copy()
        return twin


class Latin1Decoder(Decoder):
    """A decoder of bytes that pickle protocol 2 wrote as UTF-8 text, one code point each."""

    def next_piece(self) -> bytes:
        """Decode the whole characters in the next read."""
        data = self.source.read_some(self.consumed, CHUNK_BYTES // _READS_PER_CHUNK)
        if len(data) > 1 and data[-1] >= 0xC0:  # half of a character
            data = data[:-1]
        self.consumed += len(data)
        try:
            return data.decode().encode("latin-1")
        except UnicodeError:
            raise malformed(self.source, "an array's bytes are damaged") from None


class _Stop(NamedTuple):
    """A piece of the output, and a decoder that stands just after it."""

    start: int
    piece: bytes
    decoder: Decoder


class Decoded(Source):
    """A decoder's output, of a size that is known beforehand.

    Each read goes on from the nearest stop before it: where a recent read ended, or one of the
    landmarks that reads leave behind at even distances.
    """

    def __init__(self, address: Address, size: int, decoder: Decoder) -> None:
        super().__init__(address, size, decoder.source.remote)
        self._lock = threading.Lock()
        self._spacing = max(size // _LANDMARKS, 4 * CHUNK_BYTES)
        self._landmarks = {0: _Stop(0, b"", decoder)}
        self._recent: deque[_Stop] = deque(maxlen=_RECENT_STOPS)

    def _read(self, offset: int, length: int) -> bytes:
        start, piece, decoder = self._last_stop_before(offset)
        decoder = decoder.copy()
        end = offset + length
        parts = [piece[offset - start : end - start]]
        while start + len(piece) < end:
            start += len(piece)
            self._leave_landmark(start, decoder)
            piece = decoder.next_piece()
            if not piece:
                raise malformed(self, f"its data ends after {start:,} of {self.size:,} bytes")
            parts.append(piece[max(0, offset - start) : end - start])
        with self._lock:
            if end == self.size:  # many finished members may be waiting on threads at once
                self._recent.clear()
            else:
                self._recent.append(_Stop(start, piece, decoder))
        return b"".join(parts)

    def _last_stop_before(self, offset: int) -> _Stop:
        with self._lock:
            stops = [*self._recent, *self._landmarks.values()]
        earlier = [stop for stop in stops if stop.start <= offset]
        return max(earlier, key=lambda stop: stop.start)

    def _leave_landmark(self, position: int, decoder: Decoder) -> None:
        """Remember a decoder that stands at `position`, unless that stretch has a landmark."""
        stretch = position // self._spacing
        if stretch not in self._landmarks:
            with self._lock:
                self._landmarks[stretch] = _Stop(position, b"", decoder.copy())


def gunzip(source: Source) -> Source:
    """Open what a gzip file holds, as far as it goes. Finding the size takes one pass over it."""
    if source.remote and source.size > _LARGEST_REMOTE_GZIP:
        raise AccessError(f"{source} is gzipped, so it can't be read in parts", "download it first")
    inflater = Inflater(source, gzip=True)
    size = 0
    while piece := inflater.next_piece():
        size += len(piece)
        if size > max(FREE_ARCHIVE_INFLATION_BYTES, MAX_INFLATION * inflater.consumed):
            raise over_limit(source, f"it inflates to over {MAX_INFLATION} times its size")
    return Decoded(source.address, size, Inflater(source, gzip=True))
