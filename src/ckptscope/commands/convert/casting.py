"""Values in the dtype and shape that the output needs."""

from collections.abc import Container

import numpy as np

from ckptscope.model.dtypes import DTYPES, DType, Kind
from ckptscope.model.errors import UsageError
from ckptscope.model.layout import Shape, excerpt
from ckptscope.userfiles.convert_presets import Rules
from ckptscope.values.lazy import Mapped, Values
from ckptscope.values.numbers import Array, Bits, rounded, to_numbers

# What holds each kind exactly, where the output's format lacks a dtype.
_WIDER = {Kind.FLOAT: "float32", Kind.INT: "int8", Kind.UINT: "uint8", Kind.COMPLEX: "complex64"}


class _RealPairs(Values):
    """complex128 as float64, with a last axis of real and imaginary parts."""

    def __init__(self, base: Values) -> None:
        super().__init__(DTYPES["float64"], (*base.shape, 2))
        self._base = base

    def read(self, start: int, stop: int) -> Bits:
        pairs = np.ascontiguousarray(self._base.read(start // 2, -(-stop // 2))).view(np.float64)
        return pairs[start % 2 :][: stop - start]


def fitted(values: Values, name: str, rules: Rules, storable: Container[str]) -> Values:
    if values.dtype == "complex128" and values.dtype not in storable:
        return _RealPairs(values)
    dtype = rules.dtypes.get(values.dtype, values.dtype)
    if rules.dtype and dtype.kind is Kind.FLOAT:
        dtype = rules.dtype
    values = _cast(values, dtype, name)
    if dtype not in storable or values.size % dtype.block_elements:
        values = _cast(values, DTYPES[_WIDER[dtype.kind]], name)
    shape: Shape = values.shape or ((1,) if rules.scalars_as_vectors else ())
    return values if shape == values.shape else values.rearranged(excerpt("", shape))


def _lost(before: Array, after: Array) -> Array:
    """Finite values that overflowed, and infinities in a type that has none."""
    return np.asarray(~np.isfinite(after) & ~np.isnan(before) & (after != before))


def _cast(values: Values, dtype: DType, name: str) -> Values:
    def overflow(value: object) -> UsageError:
        message = f"{name} holds {value}, which would overflow {dtype}"
        return UsageError(message, "choose a wider dtype, or --exclude this tensor")

    def change(bits: Bits, position: int) -> Bits:
        numbers = to_numbers(bits, values.dtype)
        if dtype.kind is Kind.FLOAT:
            result = rounded(numbers, dtype)
            finite = np.isfinite(to_numbers(result, dtype))
            if not finite.all() and (lost := _lost(numbers, to_numbers(result, dtype))).any():
                raise overflow(numbers[lost][0])
            return result
        if dtype.kind is not Kind.COMPLEX:
            limits = np.iinfo(dtype.name)
            for extreme in (int(numbers.min()), int(numbers.max())):
                if not limits.min <= extreme <= limits.max:
                    raise overflow(extreme)
        return numbers.astype(dtype.name)

    return values if dtype == values.dtype else Mapped(values, dtype, change)
