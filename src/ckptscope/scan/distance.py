"""How far apart two runs of values are."""

from math import isfinite, sqrt
from typing import NamedTuple

import numpy as np

from ckptscope.model.dtypes import DType, Kind
from ckptscope.values.lazy import CHUNK_ELEMENTS, Values
from ckptscope.values.numbers import Array, Bits, rounded, to_numbers


class Distance(NamedTuple):
    """Sums of squares are over the places where both values are finite."""

    differing: int = 0
    squares_a: float = 0.0
    squares_b: float = 0.0
    squares_apart: float = 0.0
    largest_apart: float = 0.0
    non_finite: tuple[int, int, int, int] = (0, 0, 0, 0)  # NaN and Inf in A, then in B
    incomparable: int = 0  # places that differ, and by no finite amount
    roundings: frozenset[str] = frozenset("ab")  # the sides that are the other, rounded

    def merged(self, other: "Distance") -> "Distance":
        mine, theirs = self.non_finite, other.non_finite
        return Distance(
            self.differing + other.differing,
            self.squares_a + other.squares_a,
            self.squares_b + other.squares_b,
            self.squares_apart + other.squares_apart,
            max(self.largest_apart, other.largest_apart),
            (mine[0] + theirs[0], mine[1] + theirs[1], mine[2] + theirs[2], mine[3] + theirs[3]),
            self.incomparable + other.incomparable,
            self.roundings & other.roundings,
        )

    @property
    def rel_l2(self) -> float | None:
        if not self.differing:
            return 0.0
        return self._defined(sqrt(self.squares_apart / self.squares_a) if self.squares_a else None)

    @property
    def cosine(self) -> float | None:
        if not self.differing:
            return 1.0
        lengths = sqrt(self.squares_a) * sqrt(self.squares_b)
        product = (self.squares_a + self.squares_b - self.squares_apart) / 2
        cosine = self._defined(product / lengths if lengths else None)
        return cosine and max(-1.0, min(1.0, cosine))

    @property
    def max_abs(self) -> float | None:
        return self._defined(self.largest_apart)

    def _defined(self, figure: float | None) -> float | None:
        return figure if figure is not None and isfinite(figure) and not self.incomparable else None


def distance(a: Values, b: Values, piece: range) -> Distance:
    total = Distance(roundings=_possible_roundings(a.dtype, b.dtype))
    step = max(a.step, b.step)
    for start in range(piece.start, piece.stop, step):
        stop = min(start + step, piece.stop)
        bits_a, bits_b = a.read(start, stop), b.read(start, stop)
        for at in range(0, stop - start, CHUNK_ELEMENTS // 2):
            x, y = bits_a[at : at + CHUNK_ELEMENTS // 2], bits_b[at : at + CHUNK_ELEMENTS // 2]
            with np.errstate(all="ignore"):
                total = total.merged(_chunk(x, y, a.dtype, b.dtype, total.roundings))
    return total


def _possible_roundings(a: DType, b: DType) -> frozenset[str]:
    if a == b or a.kind is not Kind.FLOAT or b.kind is not Kind.FLOAT:
        return frozenset()
    return frozenset(
        side for side, own, other in (("a", a, b), ("b", b, a)) if own.bits <= other.bits
    )


def _chunk(bits_a: Bits, bits_b: Bits, a: DType, b: DType, roundings: frozenset[str]) -> Distance:
    x, y = to_numbers(bits_a, a), to_numbers(bits_b, b)
    differing = int(np.count_nonzero(x != y))
    if Kind.STRING in (a.kind, b.kind):
        return Distance(differing, incomparable=differing, roundings=frozenset())
    sides = {"a": (x, y, a), "b": (y, x, b)}
    roundings = frozenset(side for side in roundings if not differing or _is_rounding(*sides[side]))
    sums = _sums(x, y)
    if all(map(isfinite, sums)):
        return Distance(differing, *sums, roundings=roundings)
    finite = np.isfinite(x) & np.isfinite(y)
    unequal = (x != y) & ~(np.isnan(x) & np.isnan(y))
    nan_a, nan_b = int(np.isnan(x).sum()), int(np.isnan(y).sum())
    counts = (
        nan_a,
        int((~np.isfinite(x)).sum()) - nan_a,
        nan_b,
        int((~np.isfinite(y)).sum()) - nan_b,
    )
    incomparable = int((unequal & ~finite).sum())
    # A value that overflowed to Inf was lost, not rounded.
    return Distance(
        int(unequal.sum()),
        *_sums(x[finite], y[finite]),
        counts,
        incomparable,
        frozenset() if incomparable else roundings,
    )


def _is_rounding(own: Array, other: Array, dtype: DType) -> bool:
    return bool(np.array_equal(own, to_numbers(rounded(other, dtype), dtype), equal_nan=True))


def _sums(x: Array, y: Array) -> tuple[float, float, float, float]:
    wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.float64
    x, y = x.astype(wide), y.astype(wide)
    squares = [_squares(x), _squares(y)]
    y -= x
    apart = np.abs(y) if wide is np.complex128 else y
    largest = max(float(apart.max(initial=0)), -float(apart.min(initial=0)))
    return squares[0], squares[1], _squares(y), largest


def _squares(numbers: Array) -> float:
    reals = numbers.view(np.float64)
    return float(np.einsum("i,i->", reals, reals))
