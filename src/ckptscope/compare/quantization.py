"""Judges whether a quantized weight is as far from its partner as rounding makes it, or further."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import hypot, inf

from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairs import ComparedPair, ExpectedError, Status
from ckptscope.model.quantization.coarseness import (
    Coarseness,
    coarseness_of,
    normal_crest,
    scheme_of,
)
from ckptscope.model.weights import Weight
from ckptscope.scan.passes import Measurement, scan
from ckptscope.scan.peaks import Peaks, peaks

_ROUNDED_SCALES = 0.002  # the error of scales, or of the partner, in bfloat16
_WORTH_MEASURING = 1.2  # times the usual error, above which outliers may be its cause
_MOST_ERROR = 0.9  # a tensor of zeros has 1


def with_expected_errors(pairs: Sequence[ComparedPair], measurer: Measurer) -> list[ComparedPair]:
    """Return the pairs, with the expected error of each that quantizing may have changed.

    An outlier coarsens its whole group. So where the error is above the usual, the weight is read
    again for its peaks.
    """
    judged = list(pairs)
    rereadings: list[tuple[int, list[Coarseness]]] = []
    for position, pair in enumerate(pairs):
        sides = _coarseness_of_sides(pair)
        if not sides:
            continue
        usual = _expected_error(sides)
        judged[position] = replace(pair, expected=usual)
        if _WORTH_MEASURING * usual.rel_l2 < pair.sort_error < inf:
            rereadings.append((position, sides))

    measurements = [
        _peak_measurement(_finer(pairs[position]), side, measurer)
        for position, sides in rereadings
        for side in sides
    ]
    results = iter(scan("measuring outliers", measurements, measurer.session))
    for position, sides in rereadings:
        original = _finer(pairs[position])
        adjusted = [_with_outliers(side, next(results), original) for side in sides]
        judged[position] = replace(pairs[position], expected=_expected_error(adjusted))
    return judged


def _coarseness_of_sides(pair: ComparedPair) -> list[Coarseness]:
    """Return that of each quantized side of a changed pair; nothing if one is not known."""
    if pair.status is not Status.CHANGED or pair.distance is None:
        return []
    if scheme_of(pair.a) == scheme_of(pair.b):  # one quantizer would have given the same codes
        return []
    sides = [coarseness_of(weight) for weight in (pair.a, pair.b) if scheme_of(weight)]
    if None in sides:
        return []
    return list(filter(None, sides))


def _expected_error(sides: Sequence[Coarseness]) -> ExpectedError:
    rel_l2 = hypot(_ROUNDED_SCALES, *(side.error for side in sides))
    slack = max(side.slack for side in sides)
    return ExpectedError(rel_l2, min(slack * rel_l2, _MOST_ERROR))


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
