"""Figures for a range of values, as float64 would give them."""

from math import frexp, isfinite, ldexp, sqrt
from operator import add
from typing import NamedTuple

import numpy as np

from ckptscope.model.dtypes import Kind
from ckptscope.model.errors import UndecodableError
from ckptscope.scan.moments import Stats
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, Bits, to_numbers

HISTOGRAM_BINS = 24


class Histogram(NamedTuple):
    counts: tuple[int, ...] = (0,) * HISTOGRAM_BINS

    def merged(self, other: "Histogram") -> "Histogram":
        return Histogram(tuple(map(add, self.counts, other.counts)))


def measure(values: Values, piece: range) -> Stats:
    stats = Stats()
    for bits in values.chunks(piece):
        stats = stats.merged(_chunk_stats(_reals(bits, values)))
    return stats


def histogram(values: Values, piece: range, low: float, high: float) -> Histogram:
    """Counts of the finite values in equal bins from `low` to `high`."""
    counts = np.zeros(HISTOGRAM_BINS, np.int64)
    half_width = high / 2 - low / 2 or 1.0
    for bits in values.chunks(piece):
        numbers = _reals(bits, values)
        finite = numbers[np.isfinite(numbers)].astype(np.float64)
        bins = ((finite / 2 - low / 2) / half_width * HISTOGRAM_BINS).astype(np.intp)
        counts += np.bincount(bins.clip(0, HISTOGRAM_BINS - 1), minlength=HISTOGRAM_BINS)
    return Histogram(tuple(counts.tolist()))


def _reals(bits: Bits, values: Values) -> Array:
    """Complex numbers have no order, so they are described by their magnitudes."""
    if values.dtype.kind is Kind.STRING:
        raise UndecodableError("strings have no statistics")
    numbers = to_numbers(bits, values.dtype)
    if numbers.dtype.kind == "c":
        return np.where(np.isnan(numbers), np.nan, np.abs(numbers.astype(np.complex128)))
    return numbers.astype(np.uint8) if numbers.dtype.kind == "b" else numbers


def _chunk_stats(numbers: Array) -> Stats:
    low, high = numbers.min().item(), numbers.max().item()
    if not (isfinite(low) and isfinite(high)):
        nan, finite = int(np.isnan(numbers).sum()), numbers[np.isfinite(numbers)]
        rest = _chunk_stats(finite) if len(finite) else Stats()
        return rest._replace(nan=nan, inf=len(numbers) - len(finite) - nan)
    count = len(numbers)
    zeros = int(np.count_nonzero(numbers == 0)) if low <= 0 <= high else 0
    if low == high:
        return Stats(count, 0, 0, zeros, low, high, float(low), 0.0)

    wide = numbers.astype(np.float64)
    exponent = frexp(max(-low, high))[1]
    exponent = exponent if abs(exponent) > 400 else 0  # squares would overflow or vanish
    if exponent:
        wide = np.ldexp(wide, -exponent)
    # einsum sums with SIMD, and unlike `dot` starts no threads of its own.
    mean = float(np.einsum("i->", wide)) / count
    variance = float(np.einsum("i,i->", wide, wide)) / count - mean * mean
    if variance < mean * mean:  # the subtraction cancelled digits: centre, and sum again
        wide -= mean
        drift = float(np.einsum("i->", wide)) / count
        mean += drift
        variance = max(0.0, float(np.einsum("i,i->", wide, wide)) / count - drift * drift)
    return Stats(
        count, 0, 0, zeros, low, high, ldexp(mean, exponent), ldexp(sqrt(variance), exponent)
    )
