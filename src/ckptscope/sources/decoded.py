"""Random access to data that can only be decoded from its start: deflate, gzip, bytes as text."""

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
_LANDMARKS = 128
_RECENT_STOPS = 8
_LARGEST_REMOTE_GZIP = 16 << 20


class Decoder(ABC):
    """Decodes a source piece by piece. A copy goes on from the same place."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.consumed = 0

    @abstractmethod
    def next_piece(self) -> bytes:
        """The next bytes; none at the end."""

    def copy(self) -> Self:
        return copy.copy(self)


class Inflater(Decoder):
    def __init__(self, source: Source, gzip: bool = False) -> None:
        super().__init__(source)
        self._gzip = gzip
        self._zlib = zlib.decompressobj(31 if gzip else -15)

    def next_piece(self) -> bytes:
        step = self.source.chunk_bytes // 16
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
        """Parallel compressors write several gzip files, one after another."""
        start = self.consumed - len(self._zlib.unused_data)
        if not self._gzip or self.source.read_some(start, 2) != GZIP_MAGIC:
            return False
        self.consumed, self._zlib = start, zlib.decompressobj(31)
        return True

    def copy(self) -> Self:
        twin = super().copy()
        twin._zlib = self._zlib.copy()
        return twin


class Latin1Decoder(Decoder):
    """Bytes that pickle protocol 2 wrote as text, one code point each, in UTF-8."""

    def next_piece(self) -> bytes:
        data = self.source.read_some(self.consumed, CHUNK_BYTES // 16)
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

    Each read goes on from the nearest place where an earlier one stopped.
    """

    def __init__(self, address: Address, size: int, decoder: Decoder) -> None:
        super().__init__(address, size, decoder.source.remote)
        self._lock = threading.Lock()
        self._spacing = max(size // _LANDMARKS, 4 * CHUNK_BYTES)
        self._landmarks = {0: _Stop(0, b"", decoder)}
        self._recent: deque[_Stop] = deque(maxlen=_RECENT_STOPS)

    def _read(self, offset: int, length: int) -> bytes:
        with self._lock:
            stops = [
                stop for stop in (*self._recent, *self._landmarks.values()) if stop.start <= offset
            ]
        start, piece, decoder = max(stops, key=lambda stop: stop.start)
        decoder = decoder.copy()
        end = offset + length
        parts = [piece[offset - start : end - start]]
        while start + len(piece) < end:
            start += len(piece)
            if start // self._spacing not in self._landmarks:
                with self._lock:
                    self._landmarks[start // self._spacing] = _Stop(start, b"", decoder.copy())
            piece = decoder.next_piece()
            if not piece:
                raise malformed(self, f"its data ends after {start:,} of {self.size:,} bytes")
            parts.append(piece[max(0, offset - start) : end - start])
        with self._lock:
            self._recent.append(_Stop(start, piece, decoder))
            if end == self.size:  # many finished members may be waiting on threads at once
                self._recent.clear()
        return b"".join(parts)


def gunzip(source: Source) -> Source:
    """What a gzip file holds, as far as it goes. Finding the size takes one pass over it."""
    if source.remote and source.size > _LARGEST_REMOTE_GZIP:
        raise AccessError(f"{source} is gzipped, so it can't be read in parts", "download it first")
    inflater = Inflater(source, gzip=True)
    size = 0
    while piece := inflater.next_piece():
        size += len(piece)
        if size > max(FREE_ARCHIVE_INFLATION_BYTES, MAX_INFLATION * inflater.consumed):
            raise over_limit(source, f"it inflates to over {MAX_INFLATION} times its size")
    return Decoded(source.address, size, Inflater(source, gzip=True))
