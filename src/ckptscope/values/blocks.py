"""ggml's block types, as float32."""

import threading

import numpy as np

from ckptscope.core.dtypes import FLOAT32, DType
from ckptscope.core.errors import UndecodableError
from ckptscope.core.shapes import Shape
from ckptscope.sources.base import Source
from ckptscope.values.ggml import DECODERS
from ckptscope.values.lazy import CHUNK_ELEMENTS, Values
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
_first_use = threading.Lock()
_ready: set[str] = set()


class Dequantized(Values):
    def __init__(self, source: Source, dtype: DType, shape: Shape, big_endian: bool) -> None:
        if dtype not in _SCALES_AT and dtype not in _OTHER_SCALES:
            raise UndecodableError(f"the gguf package can't dequantize {dtype}")
        if big_endian and dtype not in _SWAPPABLE:
            raise UndecodableError(f"the layout of big-endian {dtype} is not defined")
        super().__init__(
            FLOAT32, shape, source.chunk_bytes // 4 if source.remote else CHUNK_ELEMENTS
        )
        self.remote = source.remote
        self._source, self._type, self._big_endian = source, dtype, big_endian

    def read(self, start: int, stop: int) -> Bits:
        per_block = self._type.block_elements
        blocks, at = self._blocks(start, stop), -(start % per_block)
        if 0 < stop - start <= CHUNK_ELEMENTS:
            return self._dequantize(blocks)[-at:][: stop - start]
        out = np.empty(stop - start, np.float32)
        for first in range(0, len(blocks), CHUNK_ELEMENTS // per_block):
            numbers = self._dequantize(blocks[first : first + CHUNK_ELEMENTS // per_block])
            out[max(at, 0) : at + len(numbers)] = numbers[max(-at, 0) : len(out) - at]
            at += len(numbers)
        return out

    def scales(self, piece: range) -> Array:
        """Numbers that are finite wherever the values are, and zero where they all are."""
        blocks = self._blocks(piece.start, piece.stop)
        if self._type == "MXFP4":  # the largest exponents overflow float32
            return np.where(blocks[:, 0] > 250, np.inf, (blocks[:, 1:] & 0x77).any(axis=1))
        if self._type == "NVFP4":
            return blocks[:, :4].astype(np.float32)
        words = blocks.view("<u2")
        if self._type == "IQ1_M":  # its scale is spread over the top bits of four words
            nibbles = words[:, 24:28] >> 12 << np.array([0, 4, 8, 12], np.uint16)
            return np.asarray(np.bitwise_or.reduce(nibbles, axis=1)).view(np.float16)
        return words[:, [at // 2 for at in _SCALES_AT[self._type]]].view(np.float16)

    def _blocks(self, start: int, stop: int) -> Array:
        dtype = self._type
        first, last = start // dtype.block_elements, -(-stop // dtype.block_elements)
        data = self._source.read_at(first * dtype.block_bytes, (last - first) * dtype.block_bytes)
        blocks = np.frombuffer(data, np.uint8).reshape(-1, dtype.block_bytes)
        if self._big_endian:
            blocks = blocks.copy()
            for at in _SCALES_AT.get(dtype, ()):
                blocks[:, [at, at + 1]] = blocks[:, [at + 1, at]]
        return blocks

    def _dequantize(self, blocks: Array) -> Array:
        if self._type in DECODERS:
            with np.errstate(all="ignore"):
                return DECODERS[self._type](blocks)
        from gguf.constants import GGMLQuantizationType
        from gguf.quants import dequantize

        ggml_type = GGMLQuantizationType[self._type]
        with np.errstate(all="ignore"):
            with _first_use:  # gguf builds a type's lookup grid on first use
                if self._type not in _ready:
                    dequantize(blocks[:1], ggml_type)
                    _ready.add(self._type)
            # As one long row: gguf loops in Python over groups of rows.
            return np.asarray(dequantize(blocks.reshape(1, -1), ggml_type)).ravel()
