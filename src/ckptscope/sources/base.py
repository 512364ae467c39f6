"""`Source`, the bytes that every reader is given, and its two simplest kinds."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from ckptscope.core.errors import over_limit, truncated
from ckptscope.core.formatting import size_text
from ckptscope.core.limits import MAX_HEADER_BYTES
from ckptscope.core.tensors import Address

CHUNK_BYTES = 1 << 20  # stays in a core's cache
REMOTE_CHUNK_BYTES = 8 << 20  # outweighs a round trip


class Source(ABC):
    """Bytes that any thread may read by position.

    Attributes:
        address: The file, or the member of an archive, that they are in.
        size: How many there are.
        remote: Whether each read may cost a round trip.
        version: A whole file's time of change or its ETag, where that is known.
    """

    version: str | None = None

    def __init__(self, address: Address, size: int, remote: bool = False) -> None:
        self.address = address
        self.size = size
        self.remote = remote

    def __str__(self) -> str:
        return str(self.address)

    @property
    def chunk_bytes(self) -> int:
        """The best number of bytes to read at once."""
        if self.remote:
            return REMOTE_CHUNK_BYTES
        return CHUNK_BYTES

    def read_at(self, offset: int, length: int) -> bytes:
        """Read exactly `length` bytes. The bounds are checked before anything is allocated.

        Raises:
            DamageError: They are not all there.
        """
        if offset < 0 or length < 0 or offset + length > self.size:
            raise truncated(self, offset + length, self.size)
        if length == 0:
            return b""
        return self._read(offset, length)

    def read_some(self, offset: int, most: int) -> bytes:
        """Read `most` bytes, or all that are left if those are fewer."""
        if offset >= self.size:
            return b""
        return self._read(offset, min(most, self.size - offset))

    def read_all(self) -> bytes:
        """Read the whole of a source that is no larger than a header may be."""
        if self.size > MAX_HEADER_BYTES:
            raise over_limit(self, f"it is larger than {size_text(MAX_HEADER_BYTES)}")
        return self.read_at(0, self.size)

    def chunks(self) -> Iterator[bytes]:
        """Yield all the bytes, a chunk at a time."""
        for offset in range(0, self.size, self.chunk_bytes):
            yield self.read_some(offset, self.chunk_bytes)

    def prefetch(self, offset: int, length: int) -> None:  # noqa: B027
        """Say that this range is about to be read in small pieces."""

    def expect(self, offset: int, length: int) -> None:  # noqa: B027
        """Say that this range will be read, so that it may share a request with its neighbours."""

    def close(self) -> None:  # noqa: B027
        """Let go of whatever is held open."""

    def member_address(self, name: str) -> Address:
        """Return the address of a member of this archive, which may itself be a member."""
        if self.address.member:
            name = f"{self.address.member}/{name}"
        return Address(self.address.file, name)

    @abstractmethod
    def _read(self, offset: int, length: int) -> bytes:
        """Read a range that lies within the bounds."""


class Slice(Source):
    """A range of another source, under that source's address unless it is given its own."""

    def __init__(
        self, whole: Source, start: int, size: int, address: Address | None = None
    ) -> None:
        super().__init__(address or whole.address, size, whole.remote)
        self._whole = whole
        self._start = start

    def prefetch(self, offset: int, length: int) -> None:
        """Pass the hint on to the whole."""
        self._whole.prefetch(self._start + offset, length)

    def expect(self, offset: int, length: int) -> None:
        """Pass the hint on to the whole."""
        self._whole.expect(self._start + offset, length)

    def _read(self, offset: int, length: int) -> bytes:
        return self._whole.read_at(self._start + offset, length)


class Memory(Source):
    """Bytes that are already in memory."""

    def __init__(self, address: Address, data: bytes) -> None:
        super().__init__(address, len(data))
        self._data = data

    def _read(self, offset: int, length: int) -> bytes:
        return self._data[offset : offset + length]
