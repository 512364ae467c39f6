"""Reads storages whose elements lie one after another, at a fixed width or as varints."""

import numpy as np

from ckptscope.core.dtypes import DType
from ckptscope.core.errors import malformed
from ckptscope.core.shapes import Shape
from ckptscope.sources.base import Source
from ckptscope.sources.decoded import Decoder
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Bits, bits_dtype, unpack

_VARINT_READ_BYTES = 1 << 17
_LONGEST_VARINT = 10  # bytes


class RawValues(Values):
    """The elements of a source. Those of under eight bits share bytes if they are `packed`."""

    def __init__(
        self, source: Source, dtype: DType, shape: Shape, big_endian: bool, packed: bool = True
    ) -> None:
        super().__init__(dtype, shape, source.chunk_bytes // bits_dtype(dtype).itemsize)
        self._source = source
        self.remote = source.remote
        self._big_endian = big_endian
        self._packed = packed and dtype.block_elements > 1

    def read(self, start: int, stop: int) -> Bits:
        """Read a range of elements, in this machine's byte order."""
        dtype = self.dtype
        if self._packed:
            skipped = start % dtype.block_elements
            first = dtype.bytes_for(start - skipped)
            data = self._source.read_at(first, dtype.bytes_for(stop) - first)
            return unpack(data, dtype)[skipped : skipped + stop - start]
        native = bits_dtype(dtype)
        data = self._source.read_at(start * native.itemsize, (stop - start) * native.itemsize)
        bits = np.frombuffer(data, native)
        if not self._big_endian:
            return bits
        if dtype == "complex32":  # its two halves keep their order
            return bits.view(np.uint16).byteswap().view(native)
        return bits.byteswap()


class VarintDecoder(Decoder):
    """A decoder of protobuf integers into ones of `width` bytes.

    onnx's decoder needs them all in memory at once.
    """

    def __init__(self, source: Source, width: int) -> None:
        super().__init__(source)
        self._dtype = np.dtype(f"<u{width}")

    def next_piece(self) -> bytes:
        """Decode the integers that end within the next read."""
        data = np.frombuffer(self.source.read_some(self.consumed, _VARINT_READ_BYTES), np.uint8)
        ends = np.flatnonzero(data < 0x80) + 1  # only an integer's last byte lacks the top bit
        if not len(ends):
            return b""
        used = int(ends[-1])
        starts = np.concatenate(([0], ends[:-1]))
        places = np.arange(used) - np.repeat(starts, ends - starts)  # of each byte in its integer
        if places.max() >= _LONGEST_VARINT:
            raise malformed(self.source, "an integer in a tensor is too long")
        self.consumed += used
        digits = (data[:used] & 0x7F).astype(np.uint64) << (7 * places).astype(np.uint64)
        integers = np.bitwise_or.reduceat(digits, starts)
        return bytes(integers.astype(self._dtype).data)
