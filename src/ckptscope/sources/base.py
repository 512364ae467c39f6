"""The byte source that every reader is given."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from ckptscope.core.errors import over_limit, truncated
from ckptscope.core.formatting import size_text
from ckptscope.core.limits import MAX_HEADER_BYTES
from ckptscope.core.tensors import Address

CHUNK_BYTES = 1 << 20  # stays in a core's cache
REMOTE_CHUNK_BYTES = 8 << 20  # outweighs a round trip


class Source(ABC):
    """Bytes that any thread may read by position."""

    version: str | None = None  # of a whole file: its time of change or its ETag, where known

    def __init__(self, address: Address, size: int, remote: bool = False) -> None:
        self.address = address
        self.size = size
        self.remote = remote

    def __str__(self) -> str:
        return str(self.address)

    @property
    def chunk_bytes(self) -> int:
        return REMOTE_CHUNK_BYTES if self.remote else CHUNK_BYTES

    def read_at(self, offset: int, length: int) -> bytes:
        """Exactly `length` bytes. The bounds are checked before anything is allocated."""
        if offset < 0 or length < 0 or offset + length > self.size:
            raise truncated(self, offset + length, self.size)
        return self._read(offset, length) if length else b""

    def read_some(self, offset: int, most: int) -> bytes:
        return self._read(offset, min(most, self.size - offset)) if offset < self.size else b""

    def read_all(self) -> bytes:
        if self.size > MAX_HEADER_BYTES:
            raise over_limit(self, f"it is larger than {size_text(MAX_HEADER_BYTES)}")
        return self.read_at(0, self.size)

    def chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, self.chunk_bytes):
            yield self.read_some(offset, self.chunk_bytes)

    def prefetch(self, offset: int, length: int) -> None:  # noqa: B027
        """Says that this range is about to be read in small pieces."""

    def expect(self, offset: int, length: int) -> None:  # noqa: B027
        """Says that this range will be read, so that it may share a request with its neighbours."""

    def close(self) -> None:  # noqa: B027
        """Lets go of what it holds open."""

    def member_address(self, name: str) -> Address:
        outer = self.address.member
        return Address(self.address.file, f"{outer}/{name}" if outer else name)

    @abstractmethod
    def _read(self, offset: int, length: int) -> bytes: ...


class Slice(Source):
    def __init__(self, whole: Source, start: int, size: int, address: Address | None = None):
        super().__init__(address or whole.address, size, whole.remote)
        self._whole = whole
        self._start = start

    def prefetch(self, offset: int, length: int) -> None:
        self._whole.prefetch(self._start + offset, length)

    def expect(self, offset: int, length: int) -> None:
        self._whole.expect(self._start + offset, length)

    def _read(self, offset: int, length: int) -> bytes:
        return self._whole.read_at(self._start + offset, length)


class Memory(Source):
    def __init__(self, address: Address, data: bytes) -> None:
        super().__init__(address, len(data))
        self._data = data

    def _read(self, offset: int, length: int) -> bytes:
        return self._data[offset : offset + length]
