"""Fingerprints of a tensor, which stay the same when its axes are permuted or its values cast."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ckptscope.core.dtypes import DType
from ckptscope.core.shapes import Window, span
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, rounded, to_numbers

_DIAGONAL_STEPS = 4
_GOLDEN_RATIO = 0.6180339887  # its multiples spread evenly, whatever the shape
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio, which spreads bits well


@dataclass(frozen=True)
class Digest64:
    """A sum of hashes, one for each value, so their order doesn't matter."""

    total: int = 0

    def merged(self, other: "Digest64") -> "Digest64":
        """Return the digest of both pieces together."""
        return Digest64((self.total + other.total) % (1 << 64))


def spread_positions(length: int, count: int) -> list[int]:
    """Return up to `count` positions below `length`, in step with no period of the data."""
    return sorted({int(n * _GOLDEN_RATIO % 1 * length) for n in range(1, count + 1)})


def values_at(values: Values, positions: Iterable[int]) -> Array:
    """Return the numbers at a few flat positions."""
    elements = [values.read(position, position + 1) for position in positions]
    return to_numbers(np.concatenate(elements), values.dtype)


def diagonal_ends(values: Values, window: Window) -> Array:
    """Return a few values from each end of a window's main diagonal, which no permutation moves."""
    long_axes = [axis for axis, size in enumerate(window.shape) if size > 1]
    diagonal_stride = sum(window.strides[axis] for axis in long_axes)
    diagonal_length = min((window.shape[axis] for axis in long_axes), default=1)
    steps = range(min(_DIAGONAL_STEPS, diagonal_length))
    first = window.offset
    last = first + span(window.shape, window.strides) - 1
    from_first = [first + step * diagonal_stride for step in steps]
    from_last = [last - step * diagonal_stride for step in steps]
    return values_at(values, from_first + from_last)


def as_cast(numbers: Array, dtype: DType | None) -> Array:
    """Return float64 with one zero and one NaN, after rounding to `dtype` if there is one."""
    with np.errstate(all="ignore"):
        reals = to_numbers(rounded(numbers, dtype), dtype) if dtype else numbers.real
        # Adding zero turns -0.0 into 0.0.
        return np.where(np.isnan(reals), np.nan, reals.astype(np.float64) + 0.0)


def unordered_digest(values: Values, piece: range, dtype: DType | None) -> Digest64:
    """Hash one piece of a tensor, whatever its order, as it would be after a cast to `dtype`."""
    digest = Digest64()
    for bits in values.chunks(piece):
        words = as_cast(to_numbers(bits, values.dtype), dtype).view(np.uint64)
        digest = digest.merged(Digest64(int(mixed(words).sum())))
    return digest


def mixed(words: Array) -> Array:
    """Return a hash of each 64-bit word."""
    for _ in range(2):
        words = (words ^ (words >> np.uint64(32))) * _MIXER
    return words
