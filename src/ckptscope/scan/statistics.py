"""Figures for a range of values, as float64 would give them."""

from functools import reduce
from math import frexp, isfinite, ldexp, sqrt
from operator import add
from typing import NamedTuple

import numpy as np

from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import UndecodableError
from ckptscope.scan.moments import Stats
from ckptscope.values import simd
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, Bits, bits_dtype, to_numbers, to_shuffled_numbers

HISTOGRAM_BINS = 24
# Without their sign bits, the zeros of these are all bits clear, which is quicker to count.
_SIGN_FIRST = ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")


class Histogram(NamedTuple):
    counts: tuple[int, ...] = (0,) * HISTOGRAM_BINS

    def merged(self, other: "Histogram") -> "Histogram":
        return Histogram(tuple(map(add, self.counts, other.counts)))


def measure(values: Values, piece: range) -> Stats:
    stats = Stats()
    for bits in values.chunks(piece):
        numbers = _reals(bits, values)
        quick = (
            _single_stats(numbers, bits if values.dtype in _SIGN_FIRST else None)
            if numbers.dtype == np.float32
            else None
        )
        stats = stats.merged(quick or _chunk_stats(numbers))
    return stats


def histogram(values: Values, piece: range, low: float, high: float) -> Histogram:
    """Counts of the finite values in equal bins from `low` to `high`."""
    if values.dtype.kind is Kind.FLOAT and values.dtype.bits <= 16 and len(piece) > 1 << 18:
        # There are fewer bit patterns than values, so count those, and bin each once.
        words = np.dtype(f"u{values.bytes_held(1)}")
        patterns = np.arange(1 << 8 * words.itemsize, dtype=words)
        tally = sum(
            np.bincount(bits.view(words), minlength=len(patterns)) for bits in values.chunks(piece)
        )
        return _binned(
            to_numbers(patterns.view(bits_dtype(values.dtype)), values.dtype),
            np.asarray(tally),
            low,
            high,
        )
    return reduce(
        Histogram.merged,
        (_binned(_reals(bits, values), None, low, high) for bits in values.chunks(piece)),
        Histogram(),
    )


def _binned(numbers: Array, weights: Array | None, low: float, high: float) -> Histogram:
    if not (finite := np.isfinite(numbers)).all():
        numbers, weights = numbers[finite], None if weights is None else weights[finite]
    places = np.multiply(numbers, 0.5, dtype=np.float64)
    with np.errstate(all="ignore"):
        places -= low / 2
        places /= high / 2 - low / 2 or 1.0
        places *= HISTOGRAM_BINS
    bins = places.clip(0, HISTOGRAM_BINS - 1, out=places).astype(np.intp)
    return Histogram(tuple(map(int, np.bincount(bins, weights, HISTOGRAM_BINS))))


def _single_stats(numbers: Array, bits: Bits | None) -> Stats | None:
    """For float32. None where a value is not finite, or where digits would cancel."""
    (total, squares), count = simd.sums(numbers), len(numbers)
    mean = total / count
    variance = squares / count - mean * mean
    if not (isfinite(squares) and variance > 1e-4 * mean * mean):
        return None
    nonzero = np.count_nonzero(numbers != 0 if bits is None else bits.view(f"u{bits.itemsize}") * 2)
    return Stats(count, 0, 0, count - int(nonzero), *simd.extremes(numbers), mean, sqrt(variance))


def _reals(bits: Bits, values: Values) -> Array:
    """Complex numbers have no order, so they are described by their magnitudes."""
    if values.dtype.kind is Kind.STRING:
        raise UndecodableError("strings have no statistics")
    numbers = to_shuffled_numbers(bits, values.dtype)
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
