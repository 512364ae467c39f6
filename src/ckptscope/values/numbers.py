"""Converts between stored bits and numbers.

Chunks travel as `Bits`: NumPy's own dtype where it has one, else unsigned integers that hold the
bit patterns, one element each. Importing ml_dtypes takes several times as long as NumPy does, so
bfloat16, which most models use, is handled without it.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptscope.core.dtypes import DType, Kind
from ckptscope.values import simd

Array = NDArray[Any]
Bits = Array

# For each kind, the NumPy type that holds every value of eight bits or fewer.
WIDER_TYPES = {Kind.FLOAT: np.float32, Kind.INT: np.int8, Kind.UINT: np.uint8}
_WORTH_SIMD = 256  # elements
_BFLOAT16_NAN = 0x7FC0


@cache
def bits_dtype(dtype: DType) -> np.dtype[Any]:
    """Return the NumPy dtype in which chunks of this type travel."""
    if dtype.kind is Kind.STRING:
        return np.dtype(object)
    if is_native(dtype):
        return np.dtype(dtype.name)
    return np.dtype(f"uint{max(8, int(dtype.bits))}")


def is_native(dtype: DType) -> bool:
    """Return whether NumPy itself has this dtype."""
    if dtype.kind is Kind.FLOAT:
        return dtype in ("float16", "float32", "float64")
    return dtype.bits >= 8 and dtype != "complex32"


def to_array(bits: Bits, dtype: DType) -> Array:
    """Return the same values under their own dtype, from ml_dtypes where NumPy has none."""
    if dtype == "complex32":
        return to_numbers(bits, dtype)
    if dtype.kind is Kind.STRING or is_native(dtype):
        return bits
    return bits.view(_ml_dtype(dtype))


def to_numbers(bits: Bits, dtype: DType) -> Array:
    """Return the same values exactly, in a dtype that NumPy computes with quickly."""
    if bits.size >= _WORTH_SIMD:
        widened = simd.widened(bits, dtype)
        if widened is not None:
            return widened
    if dtype == "bfloat16":
        wide = bits.astype(np.uint32)
        wide <<= 16
        return wide.view(np.float32)
    if dtype == "float16":
        return bits.astype(np.float32)
    if dtype == "complex32":
        return np.ascontiguousarray(bits).view(np.float16).astype(np.float32).view(np.complex64)
    if dtype.kind is Kind.STRING or is_native(dtype):
        return bits
    return _numbers_by_pattern(dtype).take(bits)


def to_shuffled_numbers(bits: Bits, dtype: DType) -> Array:
    """Return what `to_numbers` does, in an order that depends only on the dtype and the length.

    Two bfloat16s share a word, and taking all the first ones and then the second is far quicker.
    """
    if dtype != "bfloat16" or len(bits) % 2:
        return to_numbers(bits, dtype)
    words = np.ascontiguousarray(bits).view(np.uint32)
    out = np.empty((2, len(bits) // 2), np.uint32)
    np.left_shift(words, 16, out=out[0])
    np.bitwise_and(words, 0xFFFF0000, out=out[1])
    return out.reshape(-1).view(np.float32)


def rounded(numbers: Array, dtype: DType) -> Bits:
    """Round numbers to another float type as torch does: by way of float32, ties to even."""
    with np.errstate(all="ignore"):
        if dtype == "float64":
            return numbers.astype(np.float64, copy=False)
        single = numbers.astype(np.float32, copy=False)
        if dtype == "bfloat16":
            wide = single.view(np.uint32)
            # Add just under half a step, or a whole half where the kept bits are odd.
            bits = ((wide + (0x7FFF + ((wide >> 16) & 1))) >> 16).astype(np.uint16)
            bits[np.isnan(single)] = _BFLOAT16_NAN
            return bits
        if is_native(dtype):
            return single.astype(dtype.name, copy=False)
        return single.astype(_ml_dtype(dtype)).view(bits_dtype(dtype))


def unpack(data: bytes, dtype: DType) -> Bits:
    """Unpack elements of under eight bits, lowest bits first, into one byte each."""
    width = int(dtype.bits)
    mask = (1 << width) - 1
    padding = bytes(-len(data) % dtype.block_bytes)
    blocks = np.frombuffer(data + padding, np.uint8)
    words: Array = blocks
    if dtype.block_bytes == 3:
        words = blocks.reshape(-1, 3) @ np.array([1, 1 << 8, 1 << 16], np.uint32)
    unpacked = np.empty((len(words), dtype.block_elements), np.uint8)
    for place in range(dtype.block_elements):
        unpacked[:, place] = (words >> (place * width)) & mask
    return unpacked.ravel()


def pack(bits: Bits, dtype: DType) -> Bits:
    """Pack elements of under eight bits into bytes, lowest bits first."""
    planes = np.unpackbits(bits[:, None], axis=1, count=int(dtype.bits), bitorder="little")
    return np.packbits(planes.ravel(), bitorder="little")


def _ml_dtype(dtype: DType) -> np.dtype[Any]:
    import ml_dtypes

    extension: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype))
    return extension


@cache
def _numbers_by_pattern(dtype: DType) -> Array:
    """Return the number that each byte stands for, in a type of eight bits or fewer."""
    mask = (1 << int(dtype.bits)) - 1
    patterns = np.arange(256, dtype=np.uint8) & mask
    with np.errstate(invalid="ignore"):
        return patterns.view(_ml_dtype(dtype)).astype(WIDER_TYPES[dtype.kind])
