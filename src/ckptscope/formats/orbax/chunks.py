"""Decodes a Zarr array's chunks with tensorstore. A chunk can only be decoded whole.

tensorstore is never given a path, so no key can lead it out of the folder, and any URL works.
"""

from collections import OrderedDict
from math import prod
from threading import Lock

from ckptscope.core.errors import expands_too_far, malformed
from ckptscope.core.formatting import clip
from ckptscope.core.limits import most_expanded_bytes
from ckptscope.core.tensors import Address
from ckptscope.formats.orbax.extra import import_extra
from ckptscope.formats.orbax.zarr import DESCRIPTIONS, Array, Chunk
from ckptscope.sources.base import Source

_DRIVERS = {2: "zarr", 3: "zarr3"}  # by Zarr's version
_BANDS_HELD = 2  # threads may be on both sides of the border between two


class RecentChunks:
    """The chunks that were decoded last.

    They are held by the band: the chunks that cover the same rows of one array, which a read in
    row-major order takes in turns.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._bands: OrderedDict[object, dict[Address, memoryview]] = OrderedDict()

    def band(self, key: object) -> dict[Address, memoryview]:
        """Return the decoded chunks of a band, to which the caller may add."""
        with self._lock:
            band = self._bands.setdefault(key, {})
            self._bands.move_to_end(key)
            if len(self._bands) > _BANDS_HELD:
                self._bands.popitem(last=False)
            return band


class DecodedChunk(Source):
    """A chunk's elements, in row-major order. With no `stored` bytes, each is the fill value."""

    def __init__(
        self,
        address: Address,
        array: Array,
        chunk: Chunk,
        stored: Source | None,
        recent: RecentChunks,
    ) -> None:
        assert array.dtype
        super().__init__(address, array.dtype.bytes_for(prod(chunk.shape)))
        self._padded_size = array.dtype.bytes_for(prod(array.chunk_shape))
        self._array = array
        self._chunk = chunk
        self._stored = stored
        self._recent = recent
        self._lock = Lock()

    def _read(self, offset: int, length: int) -> bytes:
        with self._lock:  # so that threads which share a chunk decode it once
            band = self._recent.band((id(self._array), self._chunk.origin[:1]))
            if self.address not in band:
                band[self.address] = self._decode()
        return bytes(band[self.address][offset : offset + length])

    def _decode(self) -> memoryview:
        array, chunk = self._array, self._chunk
        stored_size = self._stored.size if self._stored else 0
        if self._padded_size > most_expanded_bytes(stored_size):
            raise expands_too_far()

        tensorstore = import_extra("tensorstore", self.address.file)
        in_memory = tensorstore.KvStore.open("memory://").result()
        in_memory[DESCRIPTIONS[array.version]] = array.description
        if self._stored:
            in_memory[chunk.key] = self._stored.read_at(0, stored_size)
        sides = zip(chunk.origin, chunk.shape, strict=True)
        box = tuple(slice(start, start + length) for start, length in sides)
        try:
            opened = tensorstore.open({"driver": _DRIVERS[array.version]}, kvstore=in_memory)
            elements = opened.result()[box].read().result()
        except ValueError as error:
            causes, _, _ = str(error).partition(" [")  # before its source locations
            cause = clip(causes.rpartition(": ")[2], 120)
            raise malformed(self, f"tensorstore can't decode it ({cause})") from None
        return memoryview(elements.reshape(-1).view("uint8"))
