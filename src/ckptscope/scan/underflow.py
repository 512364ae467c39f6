"""Counts the values that a cast to a narrower float type turns to zero."""

from math import hypot, isfinite, sqrt
from typing import NamedTuple

import numpy as np

from ckptscope.core.dtypes import DType
from ckptscope.values import simd
from ckptscope.values.numbers import Array

_MOST_FLUSHED = 0.1  # of the values that were not zero
# Of the tensor's length. Weight decay leaves dead channels far below this, and they don't matter.
_NEGLIGIBLE = 1e-4


class Underflow(NamedTuple):
    """What a cast did to a tensor's small values. The lengths are L2 norms, before the cast."""

    nonzero: int = 0
    flushed: int = 0
    length: float = 0.0
    flushed_length: float = 0.0

    def merged(self, other: "Underflow") -> "Underflow":
        return Underflow(
            self.nonzero + other.nonzero,
            self.flushed + other.flushed,
            hypot(self.length, other.length),
            hypot(self.flushed_length, other.flushed_length),
        )

    @property
    def share(self) -> float:
        return self.flushed / self.nonzero if self.nonzero else 0.0

    @property
    def is_serious(self) -> bool:
        """Whether the cast lost a real part of the tensor, and so did more than round it."""
        return self.share > _MOST_FLUSHED and self.flushed_length > _NEGLIGIBLE * self.length


def can_underflow(source: DType, target: DType) -> bool:
    """Return whether some normal number of one float type is too small for another."""
    return _range_of(target) < _range_of(source) or target.bits <= 8


def underflow(before: Array, after: Array) -> Underflow:
    """Measure the same values before and after a cast."""
    was_nonzero = before != 0
    flushed = before[was_nonzero & (after == 0)]
    return Underflow(
        int(np.count_nonzero(was_nonzero)), len(flushed), _length(before), _length(flushed)
    )


def _range_of(dtype: DType) -> float:
    return 32 if dtype == "bfloat16" else dtype.bits  # it has float32's exponents


def _length(numbers: Array) -> float:
    if not len(numbers):
        return 0.0
    if numbers.dtype == np.float32 and isfinite(squares := simd.sums(numbers)[1]):
        return sqrt(squares)
    finite = numbers[np.isfinite(numbers)].astype(np.float64)
    return float(np.hypot.reduce(finite, initial=0))  # squares could overflow or vanish
