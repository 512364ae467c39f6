"""Reads a LevelDB table, which is what a checkpoint's index is: sorted keys, in blocks."""

from collections.abc import Iterator

import google_crc32c

from ckptscope.core.errors import DamageError, damage, malformed, over_limit
from ckptscope.core.limits import MAX_HEADER_BYTES
from ckptscope.formats.protobuf import varint_at
from ckptscope.sources.base import Source

_FOOTER_BYTES = 48
_WORD_BYTES = 4
_UNCOMPRESSED = 0
_CRC_MASK = 0xA282EAD8
_ALL_32_BITS = (1 << 32) - 1


def unmasked(crc: int) -> int:
    """Return a CRC-32C that was stored rotated and shifted, as LevelDB and TensorFlow do."""
    rotated = (crc - _CRC_MASK) & _ALL_32_BITS
    return (rotated >> 17 | rotated << 15) & _ALL_32_BITS


class Table:
    """One such file, which is held in memory."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._data = source.read_all()
        self._key_bytes = 0

    def entries(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield each key with its value.

        Raises:
            DamageError: A block has a wrong CRC, or makes no sense.
        """
        try:
            footer = self._data[-_FOOTER_BYTES:]
            _, _, after_first_handle = _handle_at(footer, 0)
            index_start, index_size, _ = _handle_at(footer, after_first_handle)
            end_of_last = 0
            for _, handle in self._block_entries(index_start, index_size):
                start, size, _ = _handle_at(handle, 0)
                if start < end_of_last:
                    raise self._nonsense()
                end_of_last = start + size
                yield from self._block_entries(start, size)
        except (IndexError, ValueError):
            raise self._nonsense() from None

    def _block_entries(self, start: int, size: int) -> Iterator[tuple[bytes, bytes]]:
        block = self._block(start, size)
        restarts = int.from_bytes(block[-_WORD_BYTES:], "little")
        end = size - _WORD_BYTES * (restarts + 1)
        if end < 0:
            raise self._nonsense()
        at = 0
        key = b""
        while at < end:
            shared, at = varint_at(block, at)  # with the key before
            unshared, at = varint_at(block, at)
            value_size, at = varint_at(block, at)
            value_start = at + unshared
            if shared > len(key) or value_start + value_size > end:
                raise self._nonsense()
            key = key[:shared] + block[at:value_start]
            at = value_start + value_size
            self._key_bytes += len(key)
            if self._key_bytes > MAX_HEADER_BYTES:
                raise over_limit(self._source, "its keys are too large once expanded")
            yield key, block[value_start:at]

    def _block(self, start: int, size: int) -> bytes:
        """Return a block's bytes. Its kind of compression and its CRC follow them."""
        crc_start = start + size + 1
        if crc_start + _WORD_BYTES > len(self._data):
            raise self._nonsense()
        recorded = int.from_bytes(self._data[crc_start : crc_start + _WORD_BYTES], "little")
        if google_crc32c.value(self._data[start:crc_start]) != unmasked(recorded):
            raise damage("checksum-mismatch", f"checksum mismatch in {self._source}")
        if self._data[start + size] != _UNCOMPRESSED:
            raise malformed(self._source, "it is compressed, which a checkpoint's index never is")
        return self._data[start : start + size]

    def _nonsense(self) -> DamageError:
        return malformed(self._source, "its table makes no sense")


def _handle_at(data: bytes, at: int) -> tuple[int, int, int]:
    """Return where a block starts, its size, and the index after those two numbers."""
    start, at = varint_at(data, at)
    size, at = varint_at(data, at)
    return start, size, at
