"""Pairs a graph's anonymous tensors with those that hold the very same values."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from ckptscope.compare.content.axis_orders import extent_of, squeezed
from ckptscope.compare.matches import Match, PairedBy
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairing import Direction, Pairing, Side
from ckptscope.core.shapes import Shape
from ckptscope.core.steps import StepKind, reshape_step, transpose_step
from ckptscope.core.tensors import Role
from ckptscope.model.weights import Weight
from ckptscope.scan import statistics
from ckptscope.scan.moments import Stats
from ckptscope.scan.passes import Measurement, scan

_MOST_TRIED = 4


def pair_anonymous(pairing: Pairing, measurer: Measurer) -> None:
    """Pair each anonymous weight with an equal one, which may be transposed or squeezed."""
    for direction in pairing.directions():
        _pair_with_anonymous(direction, measurer)


def _pair_with_anonymous(direction: Direction, measurer: Measurer) -> None:
    """Pair this side's weights with the other side's anonymous ones."""
    anonymous = [weight for weight in _candidates(direction.other) if weight.stored.is_anonymous]
    extents = {extent_of(weight.shape) for weight in anonymous}
    own = [weight for weight in _candidates(direction.own) if extent_of(weight.shape) in extents]
    if not own:
        return

    by_summary: dict[Hashable, list[Weight]] = defaultdict(list)
    for weight, summary in zip(own, _summaries(own, measurer), strict=True):
        by_summary[summary].append(weight)
    for weight, summary in zip(anonymous, _summaries(anonymous, measurer), strict=True):
        candidates = by_summary[summary]
        if match := _first_equal(candidates[:_MOST_TRIED], weight, measurer):
            candidates.remove(match.a)
            direction.take([match])


def _candidates(side: Side) -> list[Weight]:
    return [weight for weight in side.unpaired.values() if weight.stored.role is not Role.PLUMBING]


def _summaries(weights: Sequence[Weight], measurer: Measurer) -> list[Hashable]:
    """Return, for each weight, something that is the same for any order of the same values."""
    measurements = [
        Measurement(statistics.measure, measurer.inputs(weight.values), Stats())
        for weight in weights
    ]
    results = scan("matching values", measurements, measurer.session)
    summaries: list[Hashable] = []
    for weight, stats in zip(weights, results, strict=True):
        if isinstance(stats, Stats):
            summaries.append((extent_of(weight.shape), stats.min, stats.max, stats.zeros))
        else:
            summaries.append(object())  # what can't be read equals nothing
    return summaries


def _first_equal(
    candidates: Sequence[Weight], anonymous: Weight, measurer: Measurer
) -> Match | None:
    for candidate in candidates:
        for view in _views(anonymous, candidate.shape):
            match = Match(candidate, view, (PairedBy.CONTENT,))
            if not measurer.distances([match])[0].differing:
                return match
    return None


def _views(weight: Weight, shape: Shape) -> Iterator[Weight]:
    """Yield each way in which an exporter may have stored a tensor of this shape as the weight."""
    if weight.shape == shape:
        yield weight
    elif squeezed(weight.shape) == squeezed(shape):
        yield weight.rearranged(reshape_step(StepKind.RESHAPE, shape))
    if len(shape) == 2 and weight.shape[::-1] == shape:
        yield weight.rearranged(transpose_step(weight.shape))
