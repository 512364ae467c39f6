"""Measures whether stored weights equal computed ones, such as a base plus a LoRA's update."""

from dataclasses import dataclass

import numpy as np

from ckptscope.core.dtypes import DType
from ckptscope.scan.distance import DeltaFit, Distance, chunk_distance, side_by_side
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, rounded, to_numbers

_SIGNIFICANT_BITS = {"float64": 53, "float32": 24, "float16": 11, "bfloat16": 8}
_SMALLEST_STEP = {"float16": 2.0**-24}
_ARITHMETIC_SLACK = 2.0**-20  # sums in float32 differ by this much with their order


@dataclass(frozen=True)
class RoundingTolerance:
    """The roundings that may lie between a computed value and a stored one, besides the last."""

    dtype: DType
    of_origin: int = 0  # a cast before the change
    of_result: int = 0  # factors that were rounded


def can_allow_for(dtype: DType) -> bool:
    """Return whether the error of rounding to this dtype can be bounded."""
    return dtype in _SIGNIFICANT_BITS


def distance_with_delta_fit(
    a: Values,
    b: Values,
    origin: Values,
    piece: range,
    tolerance: RoundingTolerance | None,
    computed_is_first: bool,
) -> Distance:
    """Measure the distance between a computed and a stored tensor, with its `delta_fit`.

    Args:
        a: One side's values.
        b: The other side's.
        origin: What the computed values were made from.
        piece: The range of elements to measure.
        tolerance: The roundings to allow for. With None, the sides must be equal.
        computed_is_first: Whether `a` is the computed side.
    """
    total = Distance(roundings=frozenset())
    with np.errstate(all="ignore"):
        for x, y, before in side_by_side([a, b, origin], piece):
            chunk = chunk_distance(x, y, a.dtype, b.dtype, frozenset())
            if computed_is_first:
                fit = _delta_fit(x, y, before, tolerance)
            else:
                fit = _delta_fit(y, x, before, tolerance)
            total = total.merged(chunk._replace(delta_fit=fit))
    return total


def _delta_fit(
    computed: Array, stored: Array, origin: Array, tolerance: RoundingTolerance | None
) -> DeltaFit:
    change = computed - origin
    move = stored - origin
    allowed = np.zeros(1)
    if tolerance:
        allowed = _rounding_bound(computed, origin, np.abs(change), tolerance)
    return DeltaFit(
        outside=int(np.count_nonzero(np.abs(stored - computed) > allowed)),
        change_squared=_dot(change, change),
        change_times_move=_dot(change, move),
        move_squared=_dot(move, move),
        allowed_squared=_dot(allowed, allowed),
    )


def _rounding_bound(
    computed: Array, origin: Array, change: Array, tolerance: RoundingTolerance
) -> Array:
    """Return how far rounding may take each stored value from the computed one.

    `change` is the magnitude of the computed values' difference from the origin.
    """
    unit = 2.0 ** -_SIGNIFICANT_BITS[tolerance.dtype]
    size = np.abs(computed)
    # The change itself may have been rounded twice: as a product, and when it was scaled.
    # This is one expression so that NumPy can reuse its temporary arrays.
    earlier = unit * (
        2 * change + tolerance.of_origin * np.abs(origin) + tolerance.of_result * (size + change)
    )
    largest_change = change.max(initial=0, where=np.isfinite(change))
    earlier += _ARITHMETIC_SLACK * (size / 4 + largest_change)
    # The last rounding is by at most half of the step between numbers of the result's size.
    half_step = np.ldexp(np.full_like(size, unit / 2), np.frexp(size + earlier)[1])
    return np.asarray(earlier + half_step + _SMALLEST_STEP.get(tolerance.dtype, 0))


def delta_fit_once_rounded(
    computed: Values, origin: Values, piece: range, dtype: DType
) -> DeltaFit:
    """Measure how much of the change from `origin` would be left after rounding to `dtype`."""
    total = DeltaFit()
    with np.errstate(all="ignore"):
        for after, before in side_by_side([computed, origin], piece):
            change = after - before
            move = to_numbers(rounded(after, dtype), dtype) - before
            fit = DeltaFit(
                change_squared=_dot(change, change), change_times_move=_dot(change, move)
            )
            total = total.merged(fit)
    return total


def _dot(x: Array, y: Array) -> float:
    return float(np.einsum("i,i->", x, y, dtype=np.float64))
