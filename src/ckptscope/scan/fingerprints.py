"""Figures that stay the same when a tensor's axes are permuted, or its values cast."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ckptscope.core.dtypes import DType
from ckptscope.core.shapes import Window, span
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, rounded, to_numbers

_DIAGONAL_STEPS = 4
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Digest64(NamedTuple):
    """A sum of hashes, one for each value, so their order doesn't matter."""

    total: int = 0

    def merged(self, other: "Digest64") -> "Digest64":
        return Digest64((self.total + other.total) % (1 << 64))


def values_at(values: Values, positions: Iterable[int]) -> Array:
    return to_numbers(np.concatenate([values.read(at, at + 1) for at in positions]), values.dtype)


def diagonal_ends(values: Values, window: Window) -> Array:
    """A few values from each end of a window's main diagonal, which no permutation moves."""
    axes = [
        (size, stride)
        for size, stride in zip(window.shape, window.strides, strict=True)
        if size > 1
    ]
    step, steps = (
        sum(stride for _, stride in axes),
        range(min(_DIAGONAL_STEPS, min(axes, default=(1,))[0])),
    )
    last = window.offset + span(window.shape, window.strides) - 1
    return values_at(
        values, [*(window.offset + n * step for n in steps), *(last - n * step for n in steps)]
    )


def as_cast(numbers: Array, dtype: DType | None) -> Array:
    """As float64, after rounding to `dtype` if there is one, and with one zero and one NaN."""
    with np.errstate(all="ignore"):
        numbers = to_numbers(rounded(numbers, dtype), dtype) if dtype else numbers.real
        return np.where(np.isnan(numbers), np.nan, numbers.astype(np.float64) + 0.0)


def unordered_digest(values: Values, piece: range, dtype: DType | None) -> Digest64:
    digest = Digest64()
    for bits in values.chunks(piece):
        words = as_cast(to_numbers(bits, values.dtype), dtype).view(np.uint64)
        for _ in range(2):
            words = (words ^ words >> np.uint64(32)) * _MIXER
        digest = digest.merged(Digest64(int(words.sum())))
    return digest
