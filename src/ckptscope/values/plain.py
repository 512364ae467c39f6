"""Storages whose elements lie one after another."""

import numpy as np

from ckptscope.core.dtypes import DType
from ckptscope.core.errors import malformed
from ckptscope.core.shapes import Shape
from ckptscope.sources.base import Source
from ckptscope.sources.decoded import Decoder
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Bits, bits_dtype, unpack


class Plain(Values):
    def __init__(
        self, source: Source, dtype: DType, shape: Shape, big_endian: bool, packed: bool = True
    ):
        self._source = source
        self.remote = source.remote
        self._big_endian = big_endian
        self._packed = packed and dtype.block_elements > 1
        super().__init__(dtype, shape, source.chunk_bytes // bits_dtype(dtype).itemsize)

    def read(self, start: int, stop: int) -> Bits:
        dtype = self.dtype
        if self._packed:
            skipped = start % dtype.block_elements
            first = dtype.bytes_for(start - skipped)
            data = self._source.read_at(first, dtype.bytes_for(stop) - first)
            return unpack(data, dtype)[skipped : skipped + stop - start]
        native = bits_dtype(dtype)
        data = self._source.read_at(start * native.itemsize, (stop - start) * native.itemsize)
        if self._big_endian:
            unit = np.dtype(np.uint16) if dtype == "complex32" else native
            return np.frombuffer(data, unit).byteswap().view(native)
        return np.frombuffer(data, native)


class VarintDecoder(Decoder):
    """Protobuf integers as fixed-width ones. onnx's own decoder needs them all in memory."""

    def __init__(self, source: Source, width: int) -> None:
        super().__init__(source)
        self._dtype = np.dtype(f"<u{width}")

    def next_piece(self) -> bytes:
        data = np.frombuffer(self.source.read_some(self.consumed, 1 << 17), np.uint8)
        ends = np.flatnonzero(data < 0x80) + 1
        if not len(ends):
            return b""
        starts = np.concatenate(([0], ends[:-1]))
        places = np.arange(ends[-1]) - np.repeat(starts, ends - starts)
        if places.max() >= 10:
            raise malformed(self.source, "an integer in a tensor is too long")
        self.consumed += int(ends[-1])
        digits = (data[: ends[-1]] & 0x7F).astype(np.uint64) << (7 * places).astype(np.uint64)
        return bytes(np.bitwise_or.reduceat(digits, starts).astype(self._dtype).data)
