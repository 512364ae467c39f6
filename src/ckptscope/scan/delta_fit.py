"""The kernel that holds stored values against computed ones, allowing for rounding."""

from typing import NamedTuple

import numpy as np

from ckptscope.core.dtypes import DType
from ckptscope.scan.distance import DeltaFit, Distance, chunk_distance, side_by_side
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, rounded, to_numbers

_SIGNIFICANT_BITS = {"float64": 53, "float32": 24, "float16": 11, "bfloat16": 8}
_SMALLEST_STEP = {"float16": 2.0**-24}
_ARITHMETIC_SLACK = 2.0**-20  # sums in float32 differ by this much with their order


class RoundingTolerance(NamedTuple):
    """The roundings that may lie between a computed value and a stored one, besides the last."""

    dtype: DType
    of_origin: int = 0  # a cast before the change
    of_result: int = 0  # factors that were rounded


def can_allow_for(dtype: DType) -> bool:
    return dtype in _SIGNIFICANT_BITS


def distance_with_delta_fit(
    a: Values,
    b: Values,
    origin: Values,
    piece: range,
    tolerance: RoundingTolerance | None,
    computed_is_first: bool,
) -> Distance:
    """`origin` is what the computed values were made from. With no tolerance they must be equal."""
    total = Distance(roundings=frozenset())
    with np.errstate(all="ignore"):
        for x, y, before in side_by_side([a, b, origin], piece):
            found = chunk_distance(x, y, a.dtype, b.dtype, frozenset())
            computed, stored = (x, y) if computed_is_first else (y, x)
            total = total.merged(
                found._replace(delta_fit=_delta_fit(computed, stored, before, tolerance))
            )
    return total


def _delta_fit(
    computed: Array, stored: Array, origin: Array, tolerance: RoundingTolerance | None
) -> DeltaFit:
    change, moved = computed - origin, stored - origin
    bound = _bound(computed, origin, np.abs(change), tolerance) if tolerance else np.zeros(1)
    products = ((change, change), (change, moved), (moved, moved), (bound, bound))
    return DeltaFit(
        int(np.count_nonzero(np.abs(stored - computed) > bound)), *(_dot(x, y) for x, y in products)
    )


def _bound(computed: Array, origin: Array, change: Array, tolerance: RoundingTolerance) -> Array:
    unit, size = 2.0 ** -_SIGNIFICANT_BITS[tolerance.dtype], np.abs(computed)
    # The change itself may have been rounded twice: as a product, and when it was scaled.
    earlier = unit * (
        2 * change + tolerance.of_origin * np.abs(origin) + tolerance.of_result * (size + change)
    )
    earlier += _ARITHMETIC_SLACK * (size / 4 + change.max(initial=0, where=np.isfinite(change)))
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
            moved = to_numbers(rounded(after, dtype), dtype) - before
            total = total.merged(DeltaFit(0, _dot(change, change), _dot(change, moved)))
    return total


def _dot(x: Array, y: Array) -> float:
    return float(np.einsum("i,i->", x, y, dtype=np.float64))
