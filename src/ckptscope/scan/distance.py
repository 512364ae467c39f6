"""How far apart two runs of values are."""

from collections.abc import Iterator, Sequence
from math import hypot, inf, isfinite, sqrt
from operator import add
from typing import NamedTuple

import numpy as np

from ckptscope.core.dtypes import DType, Kind
from ckptscope.scan.underflow import Underflow, can_underflow, underflow
from ckptscope.values import simd
from ckptscope.values.lazy import CHUNK_ELEMENTS, Values
from ckptscope.values.numbers import Array, rounded, to_numbers, to_shuffled_numbers

_SHORT = 4096  # tensors that are no casts show it within this many values


class Lengths(NamedTuple):
    """L2 norms, over the places where both values are finite. Squares could overflow or vanish."""

    a: float = 0.0
    b: float = 0.0
    apart: float = 0.0
    cosine: float = 0.0
    largest_apart: float = 0.0

    def merged(self, other: "Lengths") -> "Lengths":
        a, b = hypot(self.a, other.a), hypot(self.b, other.b)
        cosine = (
            sum(part.cosine * (part.a / a) * (part.b / b) for part in (self, other))
            if a and b
            else 0.0
        )
        return Lengths(
            a,
            b,
            hypot(self.apart, other.apart),
            cosine,
            max(self.largest_apart, other.largest_apart),
        )


class NonFinite(NamedTuple):
    nan_a: int = 0
    inf_a: int = 0
    nan_b: int = 0
    inf_b: int = 0


class DeltaFit(NamedTuple):
    """How stored values follow a computed change to their origin. The sums are of products."""

    outside: int = 0  # values that lie further from the computed ones than rounding allows
    change_squared: float = 0.0
    change_times_move: float = 0.0
    move_squared: float = 0.0
    allowed_squared: float = 0.0

    def merged(self, other: "DeltaFit") -> "DeltaFit":
        return DeltaFit(*map(add, self, other))

    @property
    def multiple(self) -> float | None:
        """Of the computed change, that best explains how the values moved."""
        ratio = self.change_times_move / self.change_squared if self.change_squared else inf
        return ratio if isfinite(ratio) else None

    @property
    def unexplained(self) -> float:
        """The share of the move's length that neither that multiple nor rounding accounts for."""
        rest = self.move_squared - (self.multiple or 0) * self.change_times_move
        return sqrt(max(0.0, rest - self.allowed_squared) / (self.move_squared or 1))


class Distance(NamedTuple):
    differing: int = 0
    lengths: Lengths = Lengths()
    non_finite: NonFinite = NonFinite()
    incomparable: int = 0  # places that differ, and by no finite amount
    overflowed: int = 0  # of those, the ones where a finite value was cast to Inf
    roundings: frozenset[str] = frozenset("ab")  # the sides that are the other, rounded
    delta_fit: DeltaFit | None = None  # where one side was computed
    underflow: Underflow = Underflow()  # where one side is the other, rounded

    def merged(self, other: "Distance") -> "Distance":
        return Distance(
            self.differing + other.differing,
            self.lengths.merged(other.lengths),
            NonFinite(*map(add, self.non_finite, other.non_finite)),
            self.incomparable + other.incomparable,
            self.overflowed + other.overflowed,
            self.roundings & other.roundings,
            self.delta_fit.merged(other.delta_fit)
            if self.delta_fit and other.delta_fit
            else self.delta_fit or other.delta_fit,
            self.underflow.merged(other.underflow),
        )

    @property
    def rel_l2(self) -> float | None:
        if not self.differing:
            return 0.0
        return self._defined(
            self.lengths.apart / self.lengths.a if 0 < self.lengths.a < inf else None
        )

    @property
    def cosine(self) -> float | None:
        if not self.differing:
            return 1.0
        a, b, _, cosine, _ = self.lengths
        defined = self._defined(cosine if 0 < a < inf and 0 < b < inf else None)
        return defined and max(-1.0, min(1.0, defined))

    @property
    def max_abs(self) -> float | None:
        return self._defined(self.lengths.largest_apart)

    def _defined(self, figure: float | None) -> float | None:
        return figure if figure is not None and isfinite(figure) and not self.incomparable else None


UNMEASURABLE = Distance(1, incomparable=1, roundings=frozenset())  # they differ, somehow


def distance(a: Values, b: Values, piece: range) -> Distance:
    total = Distance(roundings=_possible_roundings(a.dtype, b.dtype))
    with np.errstate(all="ignore"):
        for x, y in side_by_side([a, b], piece):
            found = chunk_distance(x, y, a.dtype, b.dtype, total.roundings)
            if "b" in found.roundings and can_underflow(a.dtype, b.dtype):
                found = found._replace(underflow=underflow(x, y))
            elif "a" in found.roundings and can_underflow(b.dtype, a.dtype):
                found = found._replace(underflow=underflow(y, x))
            total = total.merged(found)
    return total


def side_by_side(sides: Sequence[Values], piece: range) -> Iterator[list[Array]]:
    """The numbers of several tensors at the same places, a chunk at a time, in no set order."""
    widen = to_shuffled_numbers if len({side.dtype for side in sides}) == 1 else to_numbers
    step = max(side.step for side in sides)
    step = step if step > 8 * CHUNK_ELEMENTS else min(step, 2 * CHUNK_ELEMENTS)
    for start in range(piece.start, piece.stop, step):
        read = [side.read(start, min(start + step, piece.stop)) for side in sides]
        for at in range(0, len(read[0]), CHUNK_ELEMENTS):
            yield [
                widen(bits[at : at + CHUNK_ELEMENTS], side.dtype)
                for bits, side in zip(read, sides, strict=True)
            ]


def _possible_roundings(a: DType, b: DType) -> frozenset[str]:
    if a == b or a.kind is not Kind.FLOAT or b.kind is not Kind.FLOAT:
        return frozenset()
    return frozenset(
        side for side, own, other in (("a", a, b), ("b", b, a)) if own.bits <= other.bits
    )


def chunk_distance(x: Array, y: Array, a: DType, b: DType, roundings: frozenset[str]) -> Distance:
    if Kind.STRING in (a.kind, b.kind):
        differing = int(np.count_nonzero(x != y))
        return Distance(differing, incomparable=differing, roundings=frozenset())
    sides = {"a": (x, y, a), "b": (y, x, b)}
    roundings = frozenset(side for side in roundings if _is_rounding(*sides[side]))
    if x.dtype == y.dtype == np.float32 and (quick := _single_lengths(x, y)):
        return Distance(int(np.count_nonzero(x != y)), quick, roundings=roundings)
    finite = np.isfinite(x) & np.isfinite(y)
    if finite.all():
        return Distance(*_wide_lengths(x, y), roundings=roundings)
    differing, lengths = _wide_lengths(x[finite], y[finite])
    x, y = x[~finite], y[~finite]
    unequal = (x != y) & ~(np.isnan(x) & np.isnan(y))
    incomparable = int(unequal.sum())
    nan_a, nan_b = int(np.isnan(x).sum()), int(np.isnan(y).sum())
    counts = NonFinite(
        nan_a, int((~np.isfinite(x)).sum()) - nan_a, nan_b, int((~np.isfinite(y)).sum()) - nan_b
    )
    # A value that overflowed was lost, not rounded.
    overflowed = incomparable if roundings else 0
    return Distance(
        differing + incomparable,
        lengths,
        counts,
        incomparable,
        overflowed,
        frozenset() if incomparable else roundings,
    )


def _is_rounding(own: Array, other: Array, dtype: DType) -> bool:
    def holds(part: slice) -> bool:
        return bool(
            np.array_equal(
                own[part], to_numbers(rounded(other[part], dtype), dtype), equal_nan=True
            )
        )

    return holds(np.s_[:_SHORT]) and (np.array_equal(own, other) or holds(np.s_[_SHORT:]))


def _single_lengths(x: Array, y: Array) -> Lengths | None:
    """For float32. None where a value or a difference is not finite."""
    apart = y - x
    a, b, gap = (simd.sums(numbers)[1] for numbers in (x, y, apart))
    if not isfinite(a + b + gap):
        return None
    # The law of cosines saves a pass, but cancels digits where one side is far longer.
    is_alike = a < 16 * b < 256 * a
    product = (a + b - gap) / 2 if is_alike else float(np.einsum("i,i->", x, y, dtype=np.float64))
    cosine = product / (sqrt(a) * sqrt(b)) if a and b else 0.0
    return Lengths(sqrt(a), sqrt(b), sqrt(gap), cosine, max(map(abs, simd.extremes(apart))))


def _wide_lengths(x: Array, y: Array) -> tuple[int, Lengths]:
    """For finite numbers of any type and size: how many differ, and the lengths."""
    wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.float64
    near_x, near_y = x.astype(wide), y.astype(wide)
    apart = (near_y - near_x) + (_rounded_away(y) - _rounded_away(x))
    (length_a, unit_a), (length_b, unit_b), (gap, _) = map(
        _length_and_direction, (near_x, near_y, apart)
    )
    cosine = float(np.einsum("i,i->", unit_a, unit_b))
    return int(np.count_nonzero(apart)), Lengths(
        length_a, length_b, gap, cosine, float(np.abs(apart).max(initial=0))
    )


def _rounded_away(numbers: Array) -> Array | float:
    """What float64 loses of each number, which for a 64-bit integer may be up to 1,024."""
    if numbers.dtype.kind not in "iu" or numbers.itemsize < 8:
        return 0.0
    high, low = (numbers >> 32 << 32).astype(np.float64), (numbers & 0xFFFFFFFF).astype(np.float64)
    return np.asarray((high - numbers.astype(np.float64)) + low)


def _length_and_direction(numbers: Array) -> tuple[float, Array]:
    reals = numbers.view(np.float64)
    largest = float(np.abs(reals).max(initial=0))
    if not 0 < largest < inf:
        return largest, reals
    scaled = reals / largest
    length = sqrt(float(np.einsum("i,i->", scaled, scaled)))
    return largest * length, scaled / length
