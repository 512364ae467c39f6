"""Computes the statistics and histogram of a piece of a tensor, as float64 would give them."""

from dataclasses import dataclass, replace
from math import frexp, isfinite, ldexp, sqrt
from operator import add

import numpy as np

from ckptscope.core.dtypes import DType, Kind
from ckptscope.core.errors import UndecodableError
from ckptscope.scan.code_sums import code_sums
from ckptscope.scan.moments import Stats
from ckptscope.scan.stacks import Stack, stack_kernel_for
from ckptscope.values import simd
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, Bits, bits_dtype, to_numbers, to_shuffled_numbers
from ckptscope.values.scaled_rows import GroupedRows

HISTOGRAM_BINS = 24
# In these a zero has no bit set but the sign, so zeros can be counted quickly as integers.
_SIGN_FIRST = ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
_WORTH_COUNTING_PATTERNS = 1 << 18  # values, which far outnumber the patterns of 16 bits
_LEAST_RELATIVE_VARIANCE = 1e-4  # over the squared mean; below it, one pass cancels digits
_LARGEST_SAFE_EXPONENT = 400  # beyond it, either way, squares would overflow or vanish


@dataclass(frozen=True)
class Histogram:
    """How many values lie in each of some equal bins."""

    counts: tuple[int, ...] = (0,) * HISTOGRAM_BINS

    def merged(self, other: "Histogram") -> "Histogram":
        """Return the histogram of both pieces together."""
        return Histogram(tuple(map(add, self.counts, other.counts)))


def measure(values: Values, piece: range) -> Stats:
    """Return the statistics of one piece of a tensor."""
    if isinstance(values, GroupedRows) and (found := _stats_from_codes(values, piece)):
        return found
    total = Stats()
    for bits in values.chunks(piece):
        numbers = _reals(bits, values.dtype)
        stats = None
        if numbers.dtype == np.float32:
            stats = _float32_stats(numbers, bits, values.dtype)
        total = total.merged(stats or _float64_stats(numbers))
    return total


@stack_kernel_for(measure)
def _stats_of_rows(stack: Stack) -> list[Stats | None]:
    numbers = stack.numbers()
    _, count = numbers.shape
    centred = numbers.astype(np.float64)
    means = np.einsum("ij->i", centred) / count
    centred -= means[:, None]
    stds = np.sqrt(np.einsum("ij,ij->i", centred, centred) / count)
    zeros = np.count_nonzero(numbers == 0, axis=1)
    columns = (zeros, numbers.min(axis=1), numbers.max(axis=1), means, stds)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [
        Stats(count, 0, 0, zeros, low, high, mean, std) if isfinite(std) else None
        for zeros, low, high, mean, std in rows
    ]


def histogram(values: Values, piece: range, low: float, high: float) -> Histogram:
    """Count the finite values of one piece in equal bins from `low` to `high`."""
    is_narrow_float = values.dtype.kind is Kind.FLOAT and values.dtype.bits <= 16
    if is_narrow_float and len(piece) > _WORTH_COUNTING_PATTERNS:
        return _histogram_by_pattern(values, piece, low, high)
    total = Histogram()
    for bits in values.chunks(piece):
        total = total.merged(_binned(_reals(bits, values.dtype), None, low, high))
    return total


def _histogram_by_pattern(values: Values, piece: range, low: float, high: float) -> Histogram:
    """Count each bit pattern, and bin it once. That pays where values outnumber patterns."""
    word = np.dtype(f"u{values.bytes_held(1)}")
    patterns = np.arange(1 << (8 * word.itemsize), dtype=word)
    tally = sum(
        np.bincount(bits.view(word), minlength=len(patterns)) for bits in values.chunks(piece)
    )
    numbers = to_numbers(patterns.view(bits_dtype(values.dtype)), values.dtype)
    return _binned(numbers, np.asarray(tally), low, high)


def _binned(numbers: Array, weights: Array | None, low: float, high: float) -> Histogram:
    """Bin the finite numbers, each of which counts once or as often as its weight says."""
    finite = np.isfinite(numbers)
    if not finite.all():
        numbers = numbers[finite]
        if weights is not None:
            weights = weights[finite]
    # Everything is halved, since the whole width may overflow.
    half_width = high / 2 - low / 2
    places = np.multiply(numbers, 0.5, dtype=np.float64)
    with np.errstate(all="ignore"):
        places -= low / 2
        places /= half_width or 1.0
        places *= HISTOGRAM_BINS
    bins = places.clip(0, HISTOGRAM_BINS - 1, out=places).astype(np.intp)
    counts = np.bincount(bins, weights, HISTOGRAM_BINS)
    return Histogram(tuple(map(int, counts)))


def _stats_from_codes(values: GroupedRows, piece: range) -> Stats | None:
    """Measure a quantized weight without decoding it; None where that would not be as exact."""
    sums = code_sums(values, piece)
    if sums is None:
        return None
    moments = _moments(len(piece), sums.total, sums.squares)
    if moments is None or not (isfinite(sums.low) and isfinite(sums.high)):
        return None
    return Stats(len(piece), 0, 0, sums.zeros, sums.low, sums.high, *moments)


def _moments(count: int, total: float, squares: float) -> tuple[float, float] | None:
    """Return the mean and the deviation; None if a sum is not finite, or digits would cancel."""
    mean = total / count
    variance = squares / count - mean * mean
    if not (isfinite(squares) and variance > _LEAST_RELATIVE_VARIANCE * mean * mean):
        return None
    return mean, sqrt(variance)


def _float32_stats(numbers: Array, bits: Bits, dtype: DType) -> Stats | None:
    """Measure float32 numbers quickly. Return None if one is not finite, or digits would cancel."""
    count = len(numbers)
    moments = _moments(count, *simd.sums(numbers))
    if moments is None:
        return None
    if dtype in _SIGN_FIRST:
        nonzero = np.count_nonzero(bits.view(f"u{bits.itemsize}") * 2)  # doubling drops the sign
    else:
        nonzero = np.count_nonzero(numbers != 0)
    low, high = simd.extremes(numbers)
    return Stats(count, 0, 0, count - int(nonzero), low, high, *moments)


def _reals(bits: Bits, dtype: DType) -> Array:
    """Return values as real numbers. Complex ones have no order, so their magnitudes stand in."""
    if dtype.kind is Kind.STRING:
        raise UndecodableError("strings have no statistics")
    numbers = to_shuffled_numbers(bits, dtype)
    if numbers.dtype.kind == "c":
        return np.where(np.isnan(numbers), np.nan, np.abs(numbers.astype(np.complex128)))
    if numbers.dtype.kind == "b":
        return numbers.astype(np.uint8)
    return numbers


def _float64_stats(numbers: Array) -> Stats:
    """Measure real numbers of any type and size."""
    low, high = numbers.min().item(), numbers.max().item()
    if not (isfinite(low) and isfinite(high)):
        return _stats_with_non_finite(numbers)
    count = len(numbers)
    zeros = 0
    if low <= 0 <= high:
        zeros = int(np.count_nonzero(numbers == 0))
    if low == high:
        return Stats(count, 0, 0, zeros, low, high, float(low), 0.0)
    mean, std = _mean_and_std(numbers, largest=max(-low, high))
    return Stats(count, 0, 0, zeros, low, high, mean, std)


def _stats_with_non_finite(numbers: Array) -> Stats:
    nan = int(np.isnan(numbers).sum())
    finite = numbers[np.isfinite(numbers)]
    inf = len(numbers) - len(finite) - nan
    if not len(finite):
        return Stats(nan=nan, inf=inf)
    return replace(_float64_stats(finite), nan=nan, inf=inf)


def _mean_and_std(numbers: Array, largest: float) -> tuple[float, float]:
    """Return the mean and the deviation of finite numbers, whose largest magnitude is given."""
    count = len(numbers)
    wide = numbers.astype(np.float64)
    _, exponent = frexp(largest)
    if abs(exponent) > _LARGEST_SAFE_EXPONENT:
        wide = np.ldexp(wide, -exponent)
    else:
        exponent = 0
    # einsum sums with SIMD, and unlike `dot` starts no threads of its own.
    mean = float(np.einsum("i->", wide)) / count
    variance = float(np.einsum("i,i->", wide, wide)) / count - mean * mean
    if variance < mean * mean:  # the subtraction cancelled digits: centre, and sum again
        wide -= mean
        drift = float(np.einsum("i->", wide)) / count
        mean += drift
        variance = max(0.0, float(np.einsum("i,i->", wide, wide)) / count - drift * drift)
    return ldexp(mean, exponent), ldexp(sqrt(variance), exponent)
