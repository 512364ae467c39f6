"""Turns values into the bytes of the output's dtype."""

from dataclasses import dataclass

import numpy as np

from ckptscope.core.dtypes import DType, Kind
from ckptscope.core.errors import UsageError
from ckptscope.scan.underflow import Underflow, can_underflow, underflow
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, Bits, pack, rounded, to_numbers


@dataclass(frozen=True)
class Encoded:
    """One piece of a tensor.

    Attributes:
        data: Its bytes.
        underflow: How much of it the cast turned to zero.
        has_non_finite: Whether it was searched for NaN and Inf, and has any.
    """

    data: list[Array]
    underflow: Underflow
    has_non_finite: bool


def encode(values: Values, piece: range, dtype: DType, name: str, seek_non_finite: bool) -> Encoded:
    """Return a piece of some values as little-endian bytes of a dtype.

    Raises:
        UsageError: A value doesn't fit that dtype. The message calls the tensor `name`.
    """
    lost = Underflow()
    if dtype == values.dtype:
        bits = values.read(piece.start, piece.stop)
        has_non_finite = seek_non_finite and _has_non_finite(to_numbers(bits, dtype))
        return Encoded([_as_stored(bits, dtype)], lost, has_non_finite)

    data = []
    has_non_finite = False
    for bits in values.chunks(piece):
        numbers = to_numbers(bits, values.dtype)
        has_non_finite |= seek_non_finite and _has_non_finite(numbers)
        if dtype.kind is Kind.FLOAT:
            result = rounded(numbers, dtype)
            after = to_numbers(result, dtype)
            _refuse_overflow(numbers, after, dtype, name)
            if can_underflow(values.dtype, dtype):
                lost = lost.merged(underflow(numbers, after))
        else:
            _refuse_out_of_range(numbers, dtype, name)
            result = numbers.astype(dtype.name)
        data.append(_as_stored(result, dtype))
    return Encoded(data, lost, has_non_finite)


def _has_non_finite(numbers: Array) -> bool:
    return not np.isfinite(numbers).all()


def _as_stored(bits: Bits, dtype: DType) -> Array:
    if dtype.block_elements > 1:
        return pack(bits, dtype)
    return np.ascontiguousarray(bits, bits.dtype.newbyteorder("<"))


def _refuse_overflow(before: Array, after: Array, dtype: DType, name: str) -> None:
    """Refuse finite values that overflowed, and infinities in a type that has none."""
    is_finite = np.isfinite(after)
    if is_finite.all():
        return
    is_lost = ~is_finite & ~np.isnan(before) & (after != before)
    if is_lost.any():
        raise _overflow(name, before[is_lost][0], dtype)


def _refuse_out_of_range(numbers: Array, dtype: DType, name: str) -> None:
    if dtype.kind is Kind.COMPLEX:  # which is only ever widened
        return
    limits = np.iinfo(dtype.name)
    for extreme in (int(numbers.min()), int(numbers.max())):
        if not limits.min <= extreme <= limits.max:
            raise _overflow(name, extreme, dtype)


def _overflow(name: str, value: object, dtype: DType) -> UsageError:
    message = f"{name} holds {value}, which would overflow {dtype}"
    return UsageError(message, "keep it wider: choose another dtype, or --exclude this tensor")
