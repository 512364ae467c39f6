"""Reads tensors of ggml's block types as float32.

The commonest types are decoded here, several times as fast as the gguf package does it, and to
the same values bit for bit. That package decodes the rest.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import numpy as np

from ckptscope.core.dtypes import FLOAT32, DType
from ckptscope.core.errors import UndecodableError
from ckptscope.core.shapes import Shape
from ckptscope.sources.base import Source
from ckptscope.values.lazy import CHUNK_ELEMENTS, Values, split_range
from ckptscope.values.numbers import Array, Bits

# Where each block keeps its float16 scales. All else in a block is a small integer.
_SCALES_AT = {
    **dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "IQ1_S"], (0,)),
    **dict.fromkeys(["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
}
_OTHER_SCALES = ("IQ1_M", "MXFP4", "NVFP4")
# In these the scales are the only fields wider than a byte, so swapping them is all it takes.
_SWAPPABLE = ("Q4_0", "Q4_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "MXFP4", "NVFP4")
_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)
_EACH_BYTE = 0x0101010101010101
# A remote scan has many threads. If all decode at once, they mostly pass the GIL around.
_remote_turn = threading.Lock()
_first_use = threading.Lock()
_used_types: set[str] = set()


class Dequantized(Values):
    """The float32 values of a tensor that is stored in ggml's blocks."""

    def __init__(self, source: Source, dtype: DType, shape: Shape, big_endian: bool) -> None:
        if dtype not in _SCALES_AT and dtype not in _OTHER_SCALES:
            raise UndecodableError(f"the gguf package can't dequantize {dtype}")
        if big_endian and dtype not in _SWAPPABLE:
            raise UndecodableError(f"the layout of big-endian {dtype} is not defined")
        step = CHUNK_ELEMENTS
        if source.remote:
            step = source.chunk_bytes // 4
        super().__init__(FLOAT32, shape, step)
        self.remote = source.remote
        self._source = source
        self._block_type = dtype
        self._big_endian = big_endian

    def read(self, start: int, stop: int) -> Bits:
        """Read the blocks that hold a range, and dequantize them a chunk at a time."""
        count = stop - start
        if 0 < count <= CHUNK_ELEMENTS:
            skipped = start % self._block_type.block_elements
            return self._dequantize(self._read_blocks(start, stop))[skipped : skipped + count]
        out = np.empty(count, np.float32)
        filled = 0
        for numbers in self._chunks_of_one_read(start, stop):
            out[filled : filled + len(numbers)] = numbers
            filled += len(numbers)
        return out

    def chunks(self, piece: range) -> Iterator[Bits]:
        """Yield a range in chunks. A long read is dequantized one chunk at a time."""
        for part in split_range(piece, self.step):
            yield from self._chunks_of_one_read(part.start, part.stop)

    def _chunks_of_one_read(self, start: int, stop: int) -> Iterator[Array]:
        blocks = self._read_blocks(start, stop)
        block_elements = self._block_type.block_elements
        blocks_per_chunk = CHUNK_ELEMENTS // block_elements
        position = start - start % block_elements
        for first in range(0, len(blocks), blocks_per_chunk):
            with _remote_turn if self.remote else nullcontext():
                numbers = self._dequantize(blocks[first : first + blocks_per_chunk])
            yield numbers[max(0, start - position) : stop - position]
            position += len(numbers)

    def scales(self, piece: range) -> Array:
        """Return the scales of the blocks that hold a range, without decoding the blocks.

        If every scale is finite, so is every value. If every scale is zero, so is every value.
        """
        blocks = self._read_blocks(piece.start, piece.stop)
        if self._block_type == "MXFP4":
            overflows = blocks[:, 0] > 250  # the largest exponents overflow float32
            has_nonzero_code = (blocks[:, 1:] & 0x77).any(axis=1)
            return np.where(overflows, np.inf, has_nonzero_code)
        if self._block_type == "NVFP4":
            return blocks[:, :4].astype(np.float32)
        words = blocks.view("<u2")
        if self._block_type == "IQ1_M":  # its scale is spread over the top bits of four words
            nibbles = (words[:, 24:28] >> 12) << np.array([0, 4, 8, 12], np.uint16)
            return np.asarray(np.bitwise_or.reduce(nibbles, axis=1)).view(np.float16)
        columns = [offset // 2 for offset in _SCALES_AT[self._block_type]]
        return words[:, columns].view(np.float16)

    def _read_blocks(self, start: int, stop: int) -> Array:
        """Read the blocks that hold a range of values, as rows of little-endian bytes."""
        dtype = self._block_type
        first = start // dtype.block_elements
        last = (stop + dtype.block_elements - 1) // dtype.block_elements
        data = self._source.read_at(first * dtype.block_bytes, (last - first) * dtype.block_bytes)
        blocks = np.frombuffer(data, np.uint8).reshape(-1, dtype.block_bytes)
        if self._big_endian:
            blocks = blocks.copy()
            for offset in _SCALES_AT.get(dtype, ()):
                blocks[:, [offset, offset + 1]] = blocks[:, [offset + 1, offset]]
        return blocks

    def _dequantize(self, blocks: Array) -> Array:
        with np.errstate(all="ignore"):
            if self._block_type in DECODERS:
                return DECODERS[self._block_type](blocks)
            return _dequantize_with_gguf(blocks, self._block_type)


def _dequantize_with_gguf(blocks: Array, dtype: DType) -> Array:
    from gguf.constants import GGMLQuantizationType
    from gguf.quants import dequantize

    ggml_type = GGMLQuantizationType[dtype]
    with _first_use:  # gguf builds a type's lookup grid on first use
        if dtype not in _used_types:
            dequantize(blocks[:1], ggml_type)
            _used_types.add(dtype)
    # As one long row: gguf loops in Python over groups of rows.
    return np.asarray(dequantize(blocks.reshape(1, -1), ggml_type)).ravel()


# Each decoder takes blocks as rows of bytes. NumPy is slow over short rows, so fields are moved as
# wide items, and all arithmetic runs over whole arrays.


def _field(blocks: Array, start: int, length: int) -> Array:
    """Return some bytes of each block, made contiguous."""
    items = blocks[:, start : start + length].view(f"V{length}")
    return np.ascontiguousarray(items).view(np.uint8)


def _float16_field(blocks: Array, start: int) -> Array:
    """Return the float16 at this offset in each block, as float32."""
    return blocks[:, start : start + 2].view("<f2").astype(np.float32)


def _interleaved(parts: Sequence[Array], run: int) -> Array:
    """Return `run` bytes of each part in turn."""
    out = np.empty((parts[0].nbytes // run, len(parts)), f"V{run}")
    for column, part in enumerate(parts):
        out[:, column] = part.reshape(-1).view(out.dtype)
    return out.reshape(-1).view(np.uint8)


def _nibbles(data: Array, run: int) -> Array:
    """Return, for each `run` bytes, their low nibbles and then their high ones."""
    words = data.reshape(-1).view(np.uint64)
    low = words & _LOW_NIBBLES
    high = (words >> np.uint64(4)) & _LOW_NIBBLES
    return _interleaved([low, high], run)


def _high_bits(data: Array, width: int) -> Array:
    """Return, for each 32 bytes, one field of `width` bits after another, placed above a nibble."""
    words = data.reshape(-1).view(np.uint64)
    mask = np.uint64(_EACH_BYTE * ((1 << width) - 1))
    fields = [((words >> np.uint64(shift)) & mask) << np.uint64(4) for shift in range(0, 8, width)]
    return _interleaved(fields, 32)


def _scaled(codes: Array, scales: Array, minima: Array | None = None) -> Array:
    """Multiply each run of codes by its scale, and subtract its minimum if it has one."""
    run = codes.size // scales.size
    numbers = codes.reshape(-1).astype(np.float32)
    numbers *= scales.repeat(run)
    if minima is not None:
        numbers -= minima.repeat(run)
    return numbers


def _k_scales(blocks: Array) -> tuple[Array, Array]:
    """Return the eight scales and the eight minima of each block of Q4_K or Q5_K.

    They take six bits each, twelve bytes in all, and have two float16 scales of their own.
    """
    scales, minima, rest = np.ascontiguousarray(_field(blocks, 4, 12).view("<u4").T)
    words = np.empty((2, len(blocks), 2), "<u4")
    # The first four of each are the low six bits of a byte.
    words[0, :, 0] = scales & 0x3F3F3F3F
    words[1, :, 0] = minima & 0x3F3F3F3F
    # The last four are a nibble of the rest, under the two bits that those bytes have left.
    words[0, :, 1] = (rest & 0x0F0F0F0F) | ((scales >> 2) & 0x30303030)
    words[1, :, 1] = ((rest >> 4) & 0x0F0F0F0F) | ((minima >> 2) & 0x30303030)
    scale_codes, minimum_codes = words.view(np.uint8)
    return (
        _scaled(scale_codes, _float16_field(blocks, 0)),
        _scaled(minimum_codes, _float16_field(blocks, 2)),
    )


def _q4_0(blocks: Array) -> Array:
    codes = _nibbles(_field(blocks, 2, 16), 16).view(np.int8) - 8
    return _scaled(codes, _float16_field(blocks, 0))


def _q8_0(blocks: Array) -> Array:
    codes = _field(blocks, 2, 32).view(np.int8)
    return _scaled(codes, _float16_field(blocks, 0))


def _q4_k(blocks: Array) -> Array:
    codes = _nibbles(_field(blocks, 16, 128), 32)
    return _scaled(codes, *_k_scales(blocks))


def _q5_k(blocks: Array) -> Array:
    codes = _nibbles(_field(blocks, 48, 128), 32) | _high_bits(_field(blocks, 16, 32), 1)
    return _scaled(codes, *_k_scales(blocks))


def _q6_k(blocks: Array) -> Array:
    codes = _nibbles(_field(blocks, 0, 128), 64) | _high_bits(_field(blocks, 128, 64), 2)
    scales = _scaled(_field(blocks, 192, 16).view(np.int8), _float16_field(blocks, 208))
    return _scaled(codes.view(np.int8) - 32, scales)


DECODERS = {"Q4_0": _q4_0, "Q8_0": _q8_0, "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k}
