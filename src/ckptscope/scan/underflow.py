"""Counts the values that a cast to a narrower float type turns to zero."""

from dataclasses import dataclass
from math import hypot, isfinite, sqrt

import numpy as np

from ckptscope.core.dtypes import DType
from ckptscope.values import simd
from ckptscope.values.numbers import Array

_MOST_FLUSHED = 0.1  # of the values that were not zero
# Of the tensor's length. Weight decay leaves dead channels far below this, and they don't matter.
_NEGLIGIBLE = 1e-4
# A value smaller than this is as good as zero already. Dead channels hold such values, and so do
# their batch norms' statistics: over 40% of some tensors of a ResNet-50.
_DEAD = 1e-10


@dataclass(frozen=True)
class Underflow:
    """What a cast did to a tensor's small values. The lengths are L2 norms, before the cast."""

    nonzero: int = 0
    flushed: int = 0
    length: float = 0.0
    flushed_length: float = 0.0
    flushed_live: int = 0  # the flushed values that were not dead

    def merged(self, other: "Underflow") -> "Underflow":
        """Return the result for both pieces together."""
        return Underflow(
            self.nonzero + other.nonzero,
            self.flushed + other.flushed,
            hypot(self.length, other.length),
            hypot(self.flushed_length, other.flushed_length),
            self.flushed_live + other.flushed_live,
        )

    @property
    def share(self) -> float:
        """The share of the nonzero values that became zero."""
        if not self.nonzero:
            return 0.0
        return self.flushed / self.nonzero

    @property
    def is_serious(self) -> bool:
        """Whether the cast lost a real part of the tensor, and so did more than round it."""
        surviving = self.nonzero - self.flushed
        if self.flushed_live > surviving:  # one outlier can make up nearly all of the length
            return True
        return self.share > _MOST_FLUSHED and self.flushed_length > _NEGLIGIBLE * self.length


def can_underflow(source: DType, target: DType) -> bool:
    """Return whether some normal number of one float type is too small for another."""
    return _range_of(target) < _range_of(source) or target.bits <= 8


def underflow(before: Array, after: Array) -> Underflow:
    """Measure the same values before and after a cast."""
    was_nonzero = before != 0
    flushed = before[was_nonzero & (after == 0)]
    nonzero = int(np.count_nonzero(was_nonzero))
    flushed_live = int(np.count_nonzero(np.abs(flushed) >= np.float32(_DEAD)))
    return Underflow(nonzero, len(flushed), _length(before), _length(flushed), flushed_live)


def _range_of(dtype: DType) -> float:
    """Return the width in bits of the IEEE float type that has this exponent range."""
    if dtype == "bfloat16":
        return 32  # it has float32's exponents
    return dtype.bits


def _length(numbers: Array) -> float:
    """Return the L2 norm of the finite numbers."""
    if not len(numbers):
        return 0.0
    if numbers.dtype == np.float32:
        _, squares = simd.sums(numbers)
        if isfinite(squares):
            return sqrt(squares)
    finite = numbers[np.isfinite(numbers)].astype(np.float64)
    return float(np.hypot.reduce(finite, initial=0))  # squares could overflow or vanish
