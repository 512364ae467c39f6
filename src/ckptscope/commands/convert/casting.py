"""The kernel that turns values into the bytes of the output's dtype."""

from typing import NamedTuple

import numpy as np

from ckptscope.core.dtypes import DType, Kind
from ckptscope.core.errors import UsageError
from ckptscope.scan.underflow import Underflow, can_underflow, underflow
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, Bits, pack, rounded, to_numbers


class Encoded(NamedTuple):
    data: list[Array]
    underflow: Underflow = Underflow()


def encode(values: Values, piece: range, dtype: DType, name: str) -> Encoded:
    """Raises UsageError where a value doesn't fit."""
    if dtype == values.dtype:
        return Encoded([_as_stored(values.read(piece.start, piece.stop), dtype)])
    data, lost = [], Underflow()
    for bits in values.chunks(piece):
        numbers = to_numbers(bits, values.dtype)
        if dtype.kind is Kind.FLOAT:
            data.append(result := rounded(numbers, dtype))
            after = to_numbers(result, dtype)
            _refuse_overflow(numbers, after, dtype, name)
            if can_underflow(values.dtype, dtype):
                lost = lost.merged(underflow(numbers, after))
        else:
            data.append(_as_integers(numbers, dtype, name))
    return Encoded([_as_stored(part, dtype) for part in data], lost)


def _as_stored(bits: Bits, dtype: DType) -> Array:
    return (
        pack(bits, dtype)
        if dtype.block_elements > 1
        else np.ascontiguousarray(bits, bits.dtype.newbyteorder("<"))
    )


def _refuse_overflow(before: Array, after: Array, dtype: DType, name: str) -> None:
    """Finite values that overflowed, and infinities in a type that has none."""
    finite = np.isfinite(after)
    if not finite.all() and (lost := ~finite & ~np.isnan(before) & (after != before)).any():
        raise _overflow(name, before[lost][0], dtype)


def _as_integers(numbers: Array, dtype: DType, name: str) -> Array:
    if dtype.kind is not Kind.COMPLEX:
        limits = np.iinfo(dtype.name)
        for extreme in (int(numbers.min()), int(numbers.max())):
            if not limits.min <= extreme <= limits.max:
                raise _overflow(name, extreme, dtype)
    return numbers.astype(dtype.name)


def _overflow(name: str, value: object, dtype: DType) -> UsageError:
    message = f"{name} holds {value}, which would overflow {dtype}"
    return UsageError(message, "keep it wider: choose another dtype, or --exclude this tensor")
