"""Serves small reads from here and there in a source, out of the blocks that were read last."""

from functools import lru_cache

from ckptscope.sources.base import Source

_BLOCK_BYTES = 16 << 10
_BLOCKS_HELD = 512


class Blocks(Source):
    """Another source's bytes, for a header whose parts point to each other across the file."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.address, source.size, source.remote)
        self._source = source
        self._block = lru_cache(_BLOCKS_HELD)(self._read_block)

    def _read(self, offset: int, length: int) -> bytes:
        if length > _BLOCK_BYTES:
            return self._source.read_at(offset, length)
        number, start = divmod(offset, _BLOCK_BYTES)
        data = self._block(number)[start : start + length]
        if len(data) < length:
            data += self._block(number + 1)[: length - len(data)]
        return data

    def _read_block(self, number: int) -> bytes:
        return self._source.read_some(number * _BLOCK_BYTES, _BLOCK_BYTES)
