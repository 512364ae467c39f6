"""Counts NaN and Inf in a piece of a tensor, and notices one of nothing but zeros."""

from dataclasses import dataclass
from math import isfinite

import numpy as np

from ckptscope.core.dtypes import DType
from ckptscope.scan.stacks import Stack, stack_kernel_for
from ckptscope.values.ggml import Dequantized
from ckptscope.values.lazy import Values, split_range
from ckptscope.values.numbers import Array, Bits, to_numbers

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F800000}


@dataclass(frozen=True)
class Finiteness:
    """How many values are NaN and Inf, and whether any value is other than zero."""

    nan: int = 0
    inf: int = 0
    nonzero: bool = False

    def merged(self, other: "Finiteness") -> "Finiteness":
        """Return the result for both pieces together."""
        return Finiteness(self.nan + other.nan, self.inf + other.inf, self.nonzero or other.nonzero)


def finiteness(values: Values, piece: range) -> Finiteness:
    """Count NaN and Inf in one piece of a tensor. Finite scales spare decoding ggml's blocks."""
    if isinstance(values, Dequantized):
        scales = values.scales(piece)
        if np.isfinite(scales).all():
            return Finiteness(nonzero=bool(scales.any()))
    total = Finiteness()
    for part in split_range(piece, values.step):
        bits = values.read(part.start, part.stop)
        total = total.merged(finiteness_of_bits(bits, values.dtype))
    return total


@stack_kernel_for(finiteness)
def _finiteness_of_rows(stack: Stack) -> list[Finiteness | None]:
    by_nonzero = {False: Finiteness(), True: Finiteness(nonzero=True)}
    peaks = np.abs(stack.numbers()).max(axis=1).tolist()
    return [by_nonzero[peak > 0] if isfinite(peak) else None for peak in peaks]


def finiteness_of_bits(bits: Bits, dtype: DType) -> Finiteness:
    """Count NaN and Inf in values that were already read."""
    if dtype in _INFINITY_BITS:
        # As integers, the largest signed pattern is the largest positive number, and the largest
        # unsigned one is the most negative: two quick passes that allocate nothing.
        sign_bit = 1 << (8 * bits.itemsize - 1)
        positive = int(bits.view(f"i{bits.itemsize}").max())
        negative = int(bits.view(f"u{bits.itemsize}").max()) - sign_bit
        largest = max(positive, negative)
        if largest < _INFINITY_BITS[dtype]:
            return Finiteness(nonzero=largest > 0)
    numbers = to_numbers(bits, dtype)
    nan, inf = count_nan_and_inf(numbers)
    if dtype == "float8_e8m0fnu":  # it has no zero, so clear bits count as zero
        return Finiteness(nan, inf, bool(bits.any()))
    return Finiteness(nan, inf, bool(numbers.any()))


def count_nan_and_inf(numbers: Array) -> tuple[int, int]:
    """Return how many numbers are NaN, and how many are Inf."""
    nan = int(np.count_nonzero(np.isnan(numbers)))
    return nan, int(np.count_nonzero(~np.isfinite(numbers))) - nan
