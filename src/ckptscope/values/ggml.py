"""Decodes the commonest of ggml's block types, several times as fast as the gguf package does.

Each decoder takes blocks as rows of bytes, and gives gguf's float32 values bit for bit. NumPy is
slow over short rows, so fields are moved as wide items, and all arithmetic runs over whole arrays.
"""

from collections.abc import Sequence

import numpy as np

from ckptscope.values.numbers import Array

_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)
_EACH_BYTE = 0x0101010101010101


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
