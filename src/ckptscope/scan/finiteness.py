"""The kernel that counts NaN and Inf, and notices a tensor of nothing but zeros."""

from typing import NamedTuple

import numpy as np

from ckptscope.core.dtypes import DType
from ckptscope.values.blocks import Dequantized
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Bits, to_numbers

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F800000}


class Finiteness(NamedTuple):
    nan: int = 0
    inf: int = 0
    nonzero: bool = False

    def merged(self, other: "Finiteness") -> "Finiteness":
        return Finiteness(self.nan + other.nan, self.inf + other.inf, self.nonzero or other.nonzero)


def finiteness(values: Values, piece: range) -> Finiteness:
    if isinstance(values, Dequantized):
        scales = values.scales(piece)
        if np.isfinite(scales).all():
            return Finiteness(nonzero=bool(scales.any()))
    found = Finiteness()
    for start in range(piece.start, piece.stop, values.step):
        bits = values.read(start, min(start + values.step, piece.stop))
        found = found.merged(_of_bits(bits, values.dtype))
    return found


def _of_bits(bits: Bits, dtype: DType) -> Finiteness:
    if infinity := _INFINITY_BITS.get(dtype):
        # As integers, the largest signed pattern is the largest positive number, and the largest
        # unsigned one is the most negative: two quick passes that allocate nothing.
        sign = 1 << 8 * bits.itemsize - 1
        positive = int(bits.view(f"i{bits.itemsize}").max())
        negative = int(bits.view(f"u{bits.itemsize}").max()) - sign
        if max(positive, negative) < infinity:
            return Finiteness(nonzero=max(positive, negative) > 0)
    numbers = to_numbers(bits, dtype)
    nan = int(np.count_nonzero(np.isnan(numbers)))
    nonzero = bits.any() if dtype == "float8_e8m0fnu" else numbers.any()  # that type has no zero
    return Finiteness(nan, int(np.count_nonzero(~np.isfinite(numbers))) - nan, bool(nonzero))
