"""Judges whether a quantized weight is as far from its partner as rounding makes it, or further."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import hypot, inf, sqrt

from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairs import ComparedPair, ExpectedError, Status
from ckptscope.core.tensors import Tensor
from ckptscope.model.quantization.coarseness import (
    Coarseness,
    coarseness_of,
    normal_crest,
    scheme_of,
)
from ckptscope.model.weights import Weight
from ckptscope.scan.moments import Stats
from ckptscope.scan.passes import Measurement, scan
from ckptscope.scan.peaks import Peaks, peaks
from ckptscope.scan.statistics import measure

_ROUNDED_SCALES = 0.002  # the error of scales, or of the partner, in bfloat16
_WORTH_MEASURING = 1.2  # times the usual error, above which outliers may be its cause
_SLACK = 1.5  # an importance matrix costs up to 1.4 times the error of plain rounding
_MOST_EXCESS = 0.2  # over the usual error; in a coarse scheme the slack would admit half a tensor
_SLACK_OF_GPTQ = 3  # it adds errors that cancel those of rounding in a layer's output
_MOST_ERROR = 0.9  # a tensor of zeros has 1

Sides = list[Coarseness]


def with_expected_errors(pairs: Sequence[ComparedPair], measurer: Measurer) -> list[ComparedPair]:
    """Return the pairs, with the expected error of each that quantizing may have changed.

    Where the error is above the usual, the weight is read again for two causes: an outlier coarsens
    its whole group, and some runtimes use only seven bits of eight.
    """
    sides_of = {
        position: sides
        for position, pair in enumerate(pairs)
        if (sides := _coarseness_of_sides(pair))
    }
    above_usual = [
        position
        for position, sides in sides_of.items()
        if _WORTH_MEASURING * _usual_error(sides) < pairs[position].sort_error < inf
    ]
    for adjust in (_allow_for_outliers, _allow_for_seven_bits):
        adjusted = adjust([(pairs[at], sides_of[at]) for at in above_usual], measurer)
        sides_of.update(zip(above_usual, adjusted, strict=True))

    judged = list(pairs)
    for position, sides in sides_of.items():
        pair = pairs[position]
        judged[position] = replace(pair, expected=_expected_error(pair, sides))
    return judged


def _coarseness_of_sides(pair: ComparedPair) -> Sides:
    """Return the coarseness of each quantized side of a changed pair; [] if one is not known."""
    if pair.status is not Status.CHANGED or pair.distance is None:
        return []
    if scheme_of(pair.a) == scheme_of(pair.b):  # one quantizer would have given the same codes
        return []
    sides = [coarseness_of(weight) for weight in _quantized_weights(pair)]
    if None in sides:
        return []
    return list(filter(None, sides))


def _quantized_weights(pair: ComparedPair) -> list[Weight]:
    return [weight for weight in (pair.a, pair.b) if scheme_of(weight)]


def _usual_error(sides: Sides) -> float:
    return hypot(_ROUNDED_SCALES, *(side.error for side in sides))


def _expected_error(pair: ComparedPair, sides: Sides) -> ExpectedError:
    usual = _usual_error(sides)
    by_rounding = min(_SLACK * usual, usual + _MOST_EXCESS, _MOST_ERROR)
    if pair.sort_error <= by_rounding:
        return ExpectedError(usual, explains=True)

    by_gptq = min(_SLACK_OF_GPTQ * usual, _MOST_ERROR)
    may_be_gptq = any(side.is_evenly_spaced for side in sides) and pair.sort_error <= by_gptq
    if not (may_be_gptq and _keeps_original(pair, usual)):
        return ExpectedError(usual, explains=False)
    families = [weight.quantized.family for weight in (pair.a, pair.b) if weight.quantized]
    return ExpectedError(usual, explains=True if "GPTQ" in families else None)


def _keeps_original(pair: ComparedPair, usual_error: float) -> bool:
    """Return whether the quantized side is the whole original plus an uncorrelated error.

    Rows that were lost, or scales that are wrong, make it a multiple of the original other than 1.
    """
    assert pair.distance
    lengths = pair.distance.lengths
    original, quantized = lengths.a, lengths.b
    if _finer(pair) is pair.b:
        original, quantized = quantized, original
    lost_to_clipping = _SLACK * usual_error**2
    by_chance = 4 * pair.sort_error / sqrt(pair.a.values.elements)
    gap = abs(lengths.cosine * quantized - original)
    return gap <= (_ROUNDED_SCALES + lost_to_clipping + by_chance) * original


def _allow_for_outliers(
    suspects: Sequence[tuple[ComparedPair, Sides]], measurer: Measurer
) -> list[Sides]:
    measurements = [
        _peak_measurement(_finer(pair), side, measurer)
        for pair, sides in suspects
        for side in sides
    ]
    results = iter(scan("measuring outliers", measurements, measurer.session))
    return [
        [_with_outliers(side, next(results), _finer(pair)) for side in sides]
        for pair, sides in suspects
    ]


def _allow_for_seven_bits(
    suspects: Sequence[tuple[ComparedPair, Sides]], measurer: Measurer
) -> list[Sides]:
    weights = [weight for pair, _ in suspects for weight in _quantized_weights(pair)]
    all_codes = list(filter(None, map(_eight_bit_codes, weights)))
    measurements = [Measurement(measure, measurer.inputs(codes), Stats()) for codes in all_codes]
    results = scan("measuring codes", measurements, measurer.session)
    narrow = {codes for codes, found in zip(all_codes, results, strict=True) if _is_narrow(found)}

    def adjusted(weight: Weight, side: Coarseness) -> Coarseness:
        if _eight_bit_codes(weight) in narrow:
            return side._replace(error=2 * side.error)
        return side

    return [list(map(adjusted, _quantized_weights(pair), sides)) for pair, sides in suspects]


def _eight_bit_codes(weight: Weight) -> Tensor | None:
    quantized = weight.quantized
    if quantized and quantized.bits == 8 and quantized.packed.dtype in ("int8", "uint8"):
        return quantized.packed
    return None


def _is_narrow(found: object) -> bool:
    """Return whether the statistics of some codes show that seven bits would hold them."""
    if not isinstance(found, Stats) or found.min is None or found.max is None:
        return False
    if found.min >= 0:
        return found.max < 128
    return max(-found.min, found.max) <= 64


def _finer(pair: ComparedPair) -> Weight:
    """Return the side that is the original, as far as their schemes tell."""
    if scheme_of(pair.a) and not scheme_of(pair.b):
        return pair.b
    return pair.a


def _peak_measurement(weight: Weight, side: Coarseness, measurer: Measurer) -> Measurement[Peaks]:
    kernel = partial(peaks, run=side.group or 1, columns=_scaled_columns(side, weight) or 1)
    return Measurement(kernel, measurer.inputs(weight.values), Peaks())


def _scaled_columns(side: Coarseness, weight: Weight) -> int | None:
    """Return the number of columns that may each be a group: a row's length, or 1 for the whole."""
    if side.group is None:
        return None
    groups = weight.values.elements // side.group
    if groups in (1, *weight.shape[-1:]):
        return groups
    return None


def _with_outliers(side: Coarseness, found: object, weight: Weight) -> Coarseness:
    """Return a coarseness with the error that a weight's own peaks give."""
    if side.group is None or not isinstance(found, Peaks) or not 0 < found.squares < inf:
        return side
    crest = found.crest_of_runs
    if _scaled_columns(side, weight):
        crest = max(crest, found.crest_of_columns)
    return side._replace(error=side.error * max(1, crest / normal_crest(side.group)))
