"""The commonest of ggml's block types, decoded several times as fast as the gguf package does.

Each takes blocks as rows of bytes, and gives the same float32 values bit for bit. NumPy is slow
over short rows, so fields are moved as wide items, and all arithmetic runs over whole arrays.
"""

from collections.abc import Sequence

import numpy as np

from ckptscope.values.numbers import Array

_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)
_EACH_BYTE = 0x0101010101010101


def _field(blocks: Array, start: int, length: int) -> Array:
    """Some bytes of each block, made contiguous."""
    return np.ascontiguousarray(blocks[:, start : start + length].view(f"V{length}")).view(np.uint8)


def _half(blocks: Array, start: int) -> Array:
    return blocks[:, start : start + 2].view("<f2").astype(np.float32)


def _alternating(parts: Sequence[Array], run: int) -> Array:
    """`run` bytes of each part in turn."""
    out = np.empty((parts[0].nbytes // run, len(parts)), f"V{run}")
    for at, part in enumerate(parts):
        out[:, at] = part.reshape(-1).view(out.dtype)
    return out.reshape(-1).view(np.uint8)


def _nibbles(data: Array, run: int) -> Array:
    """Each `run` bytes give their low nibbles, and then their high ones."""
    words = data.reshape(-1).view(np.uint64)
    return _alternating([words & _LOW_NIBBLES, words >> np.uint64(4) & _LOW_NIBBLES], run)


def _high_bits(data: Array, width: int) -> Array:
    """Each 32 bytes give a field of `width` bits at a time, placed above a nibble."""
    words, mask = data.reshape(-1).view(np.uint64), np.uint64(_EACH_BYTE * ((1 << width) - 1))
    return _alternating(
        [(words >> np.uint64(shift) & mask) << np.uint64(4) for shift in range(0, 8, width)], 32
    )


def _scaled(codes: Array, scales: Array, minima: Array | None = None) -> Array:
    numbers, run = codes.reshape(-1).astype(np.float32), codes.size // scales.size
    numbers *= scales.repeat(run)
    if minima is not None:
        numbers -= minima.repeat(run)
    return numbers


def _k_scales(blocks: Array) -> tuple[Array, Array]:
    """Eight scales and eight minima of six bits each, from twelve bytes, times their own scales."""
    scales, minima, rest = np.ascontiguousarray(_field(blocks, 4, 12).view("<u4").T)
    words = np.empty((2, len(blocks), 2), "<u4")
    words[0, :, 0], words[1, :, 0] = scales & 0x3F3F3F3F, minima & 0x3F3F3F3F
    words[0, :, 1] = rest & 0x0F0F0F0F | scales >> 2 & 0x30303030
    words[1, :, 1] = rest >> 4 & 0x0F0F0F0F | minima >> 2 & 0x30303030
    codes = words.view(np.uint8)
    return _scaled(codes[0], _half(blocks, 0)), _scaled(codes[1], _half(blocks, 2))


def _q4_0(blocks: Array) -> Array:
    return _scaled(_nibbles(_field(blocks, 2, 16), 16).view(np.int8) - 8, _half(blocks, 0))


def _q8_0(blocks: Array) -> Array:
    return _scaled(_field(blocks, 2, 32).view(np.int8), _half(blocks, 0))


def _q4_k(blocks: Array) -> Array:
    return _scaled(_nibbles(_field(blocks, 16, 128), 32), *_k_scales(blocks))


def _q5_k(blocks: Array) -> Array:
    codes = _nibbles(_field(blocks, 48, 128), 32) | _high_bits(_field(blocks, 16, 32), 1)
    return _scaled(codes, *_k_scales(blocks))


def _q6_k(blocks: Array) -> Array:
    codes = _nibbles(_field(blocks, 0, 128), 64) | _high_bits(_field(blocks, 128, 64), 2)
    return _scaled(
        codes.view(np.int8) - 32, _scaled(_field(blocks, 192, 16).view(np.int8), _half(blocks, 208))
    )


DECODERS = {"Q4_0": _q4_0, "Q8_0": _q8_0, "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k}
