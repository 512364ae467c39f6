"""Measures how far apart two tensors' values are, a piece at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import hypot, inf, isfinite, sqrt
from operator import add
from typing import NamedTuple

import numpy as np

from ckptscope.core.dtypes import DType, Kind
from ckptscope.scan.finiteness import count_nan_and_inf
from ckptscope.scan.stacks import Stack, stack_kernel_for
from ckptscope.scan.underflow import Underflow, can_underflow, underflow
from ckptscope.values import simd
from ckptscope.values.lazy import CHUNK_ELEMENTS, COSTLY_STEP, Values, split_range
from ckptscope.values.numbers import Array, rounded, to_numbers, to_shuffled_numbers

_SAMPLE_ELEMENTS = 4096  # a tensor that is not a cast mostly shows that within this many values


class Lengths(NamedTuple):
    """The L2 norms of two sides and of their difference, where both values are finite.

    They are kept as norms because their squares could overflow or vanish. `apart` is the norm of
    the difference, and `largest_apart` the largest difference at any one place.
    """

    a: float = 0.0
    b: float = 0.0
    apart: float = 0.0
    cosine: float = 0.0
    largest_apart: float = 0.0

    def merged(self, other: "Lengths") -> "Lengths":
        """Return the lengths of both pieces together."""
        a = hypot(self.a, other.a)
        b = hypot(self.b, other.b)
        cosine = 0.0
        if a and b:
            cosine += self.cosine * (self.a / a) * (self.b / b)
            cosine += other.cosine * (other.a / a) * (other.b / b)
        apart = hypot(self.apart, other.apart)
        return Lengths(a, b, apart, cosine, max(self.largest_apart, other.largest_apart))


class NonFinite(NamedTuple):
    """How many NaN and Inf each side has."""

    nan_a: int = 0
    inf_a: int = 0
    nan_b: int = 0
    inf_b: int = 0

    def merged(self, other: "NonFinite") -> "NonFinite":
        """Return the counts of both pieces together."""
        return NonFinite(*map(add, self, other))


@dataclass(frozen=True)
class DeltaFit:
    """How well stored values follow a change that was computed from their origin.

    The change is the computed values less the origin, and the move is the stored values less the
    origin. Each figure but `outside` is a sum of products.
    """

    outside: int = 0  # values that lie further from the computed ones than rounding allows
    change_squared: float = 0.0
    change_times_move: float = 0.0
    move_squared: float = 0.0
    allowed_squared: float = 0.0

    def merged(self, other: "DeltaFit") -> "DeltaFit":
        """Return the fit of both pieces together."""
        return DeltaFit(
            self.outside + other.outside,
            self.change_squared + other.change_squared,
            self.change_times_move + other.change_times_move,
            self.move_squared + other.move_squared,
            self.allowed_squared + other.allowed_squared,
        )

    @property
    def multiple(self) -> float | None:
        """The multiple of the computed change that best explains how the values moved."""
        if not self.change_squared:
            return None
        ratio = self.change_times_move / self.change_squared
        if not isfinite(ratio):
            return None
        return ratio

    @property
    def unexplained(self) -> float:
        """The share of the move's length that neither that multiple nor rounding accounts for."""
        explained = (self.multiple or 0) * self.change_times_move
        rest = max(0.0, self.move_squared - explained - self.allowed_squared)
        return sqrt(rest / (self.move_squared or 1))


class Distance(NamedTuple):
    """How far side b's values lie from side a's, and whether one is a rounding of the other."""

    differing: int = 0
    lengths: Lengths = Lengths()
    non_finite: NonFinite = NonFinite()
    incomparable: int = 0  # places that differ, and by no finite amount
    overflowed: int = 0  # of those, the ones where a finite value was cast to Inf
    roundings: frozenset[str] = frozenset("ab")  # the sides that are the other, rounded
    delta_fit: DeltaFit | None = None  # where one side was computed
    underflow: Underflow = Underflow()  # where one side is the other, rounded

    def merged(self, other: "Distance") -> "Distance":
        """Return the distance over both pieces together."""
        if self.delta_fit and other.delta_fit:
            delta_fit: DeltaFit | None = self.delta_fit.merged(other.delta_fit)
        else:
            delta_fit = self.delta_fit or other.delta_fit
        return Distance(
            self.differing + other.differing,
            self.lengths.merged(other.lengths),
            self.non_finite.merged(other.non_finite),
            self.incomparable + other.incomparable,
            self.overflowed + other.overflowed,
            self.roundings & other.roundings,
            delta_fit,
            self.underflow.merged(other.underflow),
        )

    @property
    def rel_l2(self) -> float | None:
        """The L2 norm of the difference over that of side a, or None where it is not defined."""
        if not self.differing:
            return 0.0
        if not 0 < self.lengths.a < inf:
            return None
        return self._if_defined(self.lengths.apart / self.lengths.a)

    @property
    def cosine(self) -> float | None:
        """The cosine of the angle between the sides, or None where it is not defined."""
        if not self.differing:
            return 1.0
        lengths = self.lengths
        if not (0 < lengths.a < inf and 0 < lengths.b < inf):
            return None
        cosine = self._if_defined(lengths.cosine)
        if cosine is None:
            return None
        return max(-1.0, min(1.0, cosine))

    @property
    def max_abs(self) -> float | None:
        """The largest difference at any place, or None where one is not finite."""
        return self._if_defined(self.lengths.largest_apart)

    def _if_defined(self, figure: float) -> float | None:
        if self.incomparable or not isfinite(figure):
            return None
        return figure


UNMEASURABLE = Distance(1, incomparable=1, roundings=frozenset())  # they differ, somehow


def distance(a: Values, b: Values, piece: range) -> Distance:
    """Measure how far apart two tensors' values are in one piece."""
    total = Distance(roundings=_possible_roundings(a.dtype, b.dtype))
    with np.errstate(all="ignore"):
        for x, y in side_by_side([a, b], piece):
            chunk = chunk_distance(x, y, a.dtype, b.dtype, total.roundings)
            if "b" in chunk.roundings and can_underflow(a.dtype, b.dtype):
                chunk = chunk._replace(underflow=underflow(x, y))
            elif "a" in chunk.roundings and can_underflow(b.dtype, a.dtype):
                chunk = chunk._replace(underflow=underflow(y, x))
            total = total.merged(chunk)
    return total


@stack_kernel_for(distance)
def _distances_of_rows(a: Stack, b: Stack) -> list[Distance | None]:
    x, y = a.numbers(), b.numbers()
    lengths = _lengths_of_rows(x.astype(np.float64), y.astype(np.float64))
    is_plain = np.asarray(np.isfinite(lengths).all(axis=1))

    roundings = [frozenset[str]()] * len(x)
    for side in _possible_roundings(a.dtype, b.dtype):
        narrow, original, dtype = (x, y, a.dtype) if side == "a" else (y, x, b.dtype)
        is_rounding = (narrow == to_numbers(rounded(original, dtype), dtype)).all(axis=1)
        has_underflow = is_rounding & ((narrow == 0) & (original != 0)).any(axis=1)
        is_plain &= ~has_underflow
        for row in np.flatnonzero(is_rounding).tolist():
            roundings[row] |= {side}

    differing = np.count_nonzero(x != y, axis=1)
    rows = zip(is_plain.tolist(), differing.tolist(), lengths.tolist(), roundings, strict=True)
    return [
        Distance(count, Lengths(*figures), roundings=sides) if plain else None
        for plain, count, figures, sides in rows
    ]


def _lengths_of_rows(x: Array, y: Array) -> Array:
    """Return the fields of `Lengths` for each row. The squares of float32 all fit in float64."""
    apart = y - x
    a, b, length_apart = (np.sqrt(_row_products(own, own)) for own in (x, y, apart))
    cosines = np.nan_to_num(_row_products(x, y) / (a * b))  # 0 where a side is all zeros
    return np.stack([a, b, length_apart, cosines, np.abs(apart).max(axis=1)], axis=1)


def _row_products(x: Array, y: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", x, y))


def side_by_side(sides: Sequence[Values], piece: range) -> Iterator[list[Array]]:
    """Yield several tensors' numbers at the same places, a chunk at a time, in no set order."""
    have_one_dtype = len({side.dtype for side in sides}) == 1
    widen = to_shuffled_numbers if have_one_dtype else to_numbers
    step = max(side.step for side in sides)
    if step < COSTLY_STEP:
        step = min(step, 2 * CHUNK_ELEMENTS)
    for part in split_range(piece, step):
        reads = [side.read(part.start, part.stop) for side in sides]
        for first in range(0, len(reads[0]), CHUNK_ELEMENTS):
            yield [
                widen(bits[first : first + CHUNK_ELEMENTS], side.dtype)
                for bits, side in zip(reads, sides, strict=True)
            ]


def _possible_roundings(a: DType, b: DType) -> frozenset[str]:
    """Return the sides whose dtype allows them to be the other side, rounded."""
    if a == b or a.kind is not Kind.FLOAT or b.kind is not Kind.FLOAT:
        return frozenset()
    if a.bits < b.bits:
        return frozenset("a")
    if b.bits < a.bits:
        return frozenset("b")
    return frozenset("ab")


def chunk_distance(x: Array, y: Array, a: DType, b: DType, roundings: frozenset[str]) -> Distance:
    """Measure how far apart two chunks of numbers are.

    Args:
        x: The numbers of side a.
        y: Those of side b, at the same places.
        a: The dtype in which side a is stored.
        b: That of side b.
        roundings: The sides that may still be the other side, rounded.
    """
    if Kind.STRING in (a.kind, b.kind):
        differing = int(np.count_nonzero(x != y))
        return Distance(differing, incomparable=differing, roundings=frozenset())
    if "a" in roundings and not _is_rounding(x, y, a):
        roundings -= {"a"}
    if "b" in roundings and not _is_rounding(y, x, b):
        roundings -= {"b"}
    if x.dtype == y.dtype == np.float32:
        lengths = _float32_lengths(x, y)
        if lengths is not None:
            return Distance(int(np.count_nonzero(x != y)), lengths, roundings=roundings)
    finite = np.isfinite(x) & np.isfinite(y)
    if not finite.all():
        return _distance_with_non_finite(x, y, finite, roundings)
    differing, lengths = _float64_lengths(x, y)
    return Distance(differing, lengths, roundings=roundings)


def _distance_with_non_finite(
    x: Array, y: Array, finite: Array, roundings: frozenset[str]
) -> Distance:
    """Measure the places where both sides are `finite`, and count what is at the others."""
    differing, lengths = _float64_lengths(x[finite], y[finite])
    other_x, other_y = x[~finite], y[~finite]
    unequal = (other_x != other_y) & ~(np.isnan(other_x) & np.isnan(other_y))
    incomparable = int(unequal.sum())
    counts = NonFinite(*count_nan_and_inf(other_x), *count_nan_and_inf(other_y))
    overflowed = 0
    if roundings and incomparable:  # a value that overflowed was lost, not rounded
        overflowed = incomparable
        roundings = frozenset()
    return Distance(differing + incomparable, lengths, counts, incomparable, overflowed, roundings)


def _is_rounding(narrow: Array, original: Array, dtype: DType) -> bool:
    """Return whether `narrow` is `original`, rounded to `dtype`."""

    def holds(part: slice) -> bool:
        expected = to_numbers(rounded(original[part], dtype), dtype)
        return bool(np.array_equal(narrow[part], expected, equal_nan=True))

    if not holds(np.s_[:_SAMPLE_ELEMENTS]):
        return False
    return np.array_equal(narrow, original) or holds(np.s_[_SAMPLE_ELEMENTS:])


def _float32_lengths(x: Array, y: Array) -> Lengths | None:
    """Measure float32 numbers quickly. Return None where a value or a difference is not finite."""
    apart = y - x
    _, a_squared = simd.sums(x)
    _, b_squared = simd.sums(y)
    _, apart_squared = simd.sums(apart)
    if not isfinite(a_squared + b_squared + apart_squared):
        return None
    # The law of cosines saves a pass, but cancels digits where one side is far longer.
    if a_squared < 16 * b_squared < 256 * a_squared:
        product = (a_squared + b_squared - apart_squared) / 2
    else:
        product = float(np.einsum("i,i->", x, y, dtype=np.float64))
    a, b = sqrt(a_squared), sqrt(b_squared)
    cosine = product / (a * b) if a and b else 0.0
    lowest, highest = simd.extremes(apart)
    return Lengths(a, b, sqrt(apart_squared), cosine, max(abs(lowest), abs(highest)))


def _float64_lengths(x: Array, y: Array) -> tuple[int, Lengths]:
    """Measure finite numbers of any type and size. Return how many differ, and the lengths."""
    is_complex = "c" in (x.dtype.kind, y.dtype.kind)
    wide = np.complex128 if is_complex else np.float64
    wide_x, wide_y = x.astype(wide), y.astype(wide)
    apart = (wide_y - wide_x) + (_rounded_away(y) - _rounded_away(x))
    length_a, direction_a = _length_and_direction(wide_x)
    length_b, direction_b = _length_and_direction(wide_y)
    length_apart, _ = _length_and_direction(apart)
    cosine = float(np.einsum("i,i->", direction_a, direction_b))
    largest_apart = float(np.abs(apart).max(initial=0))
    differing = int(np.count_nonzero(apart))
    return differing, Lengths(length_a, length_b, length_apart, cosine, largest_apart)


def _rounded_away(numbers: Array) -> Array | float:
    """Return what float64 loses of each number, which for a 64-bit integer may be up to 1,024."""
    if numbers.dtype.kind not in "iu" or numbers.itemsize < 8:
        return 0.0
    high = (numbers >> 32 << 32).astype(np.float64)
    low = (numbers & 0xFFFFFFFF).astype(np.float64)
    return np.asarray((high - numbers.astype(np.float64)) + low)


def _length_and_direction(numbers: Array) -> tuple[float, Array]:
    """Return the L2 norm and the unit vector, scaling first so that no square overflows."""
    reals = numbers.view(np.float64)
    largest = float(np.abs(reals).max(initial=0))
    if not 0 < largest < inf:
        return largest, reals
    scaled = reals / largest
    length = sqrt(float(np.einsum("i,i->", scaled, scaled)))
    return largest * length, scaled / length
