"""Pairs anonymous tensors with those that hold the very same values."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ckptscope.compare.matches import Match, Operand
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairing import Pairing
from ckptscope.compare.transforms import Naming
from ckptscope.core.steps import StepKind, reshape_step, transpose_step
from ckptscope.core.tensors import Role
from ckptscope.scan import statistics
from ckptscope.scan.moments import Stats
from ckptscope.scan.passes import Measurement, scan

_MOST_TRIED = 4


def pair_anonymous(pairing: Pairing, measurer: Measurer) -> None:
    for mine, theirs in ((pairing.left_b, pairing.left_a), (pairing.left_a, pairing.left_b)):
        nameless = [
            item
            for item in mine.values()
            if _may_pair(item) and item.tensor.graph and item.tensor.graph.anonymous
        ]
        extents = set(map(_extent, nameless))
        others = [item for item in theirs.values() if _may_pair(item) and _extent(item) in extents]
        if not others:
            continue
        candidates: dict[object, list[Operand]] = defaultdict(list)
        for operand, summary in zip(others, _summaries(others, measurer), strict=True):
            candidates[summary].append(operand)
        for operand, summary in zip(nameless, _summaries(nameless, measurer), strict=True):
            alike = candidates[summary]
            tries = (
                Match(other, view, (Naming.CONTENT,))
                for other in alike[:_MOST_TRIED]
                for view in _views(operand, other)
            )
            if found := next(
                (match for match in tries if not measurer.distances([match])[0].differing), None
            ):
                alike.remove(found.a)
                pairing.take([found if mine is pairing.left_b else found.flipped()])


def _may_pair(operand: Operand) -> bool:
    return operand.tensor.role is not Role.PLUMBING


def _extent(operand: Operand) -> tuple[int, ...]:
    return tuple(sorted(size for size in operand.shape if size != 1))


def _summaries(operands: Sequence[Operand], measurer: Measurer) -> list[object]:
    """For each, something that is the same for any order of the same values."""
    measurements = [
        Measurement(statistics.measure, measurer.inputs(item.values), Stats()) for item in operands
    ]
    return [
        (_extent(operand), stats.min, stats.max, stats.zeros)
        if isinstance(stats, Stats)
        else object()
        for operand, stats in zip(
            operands, scan("matching values", measurements, measurer.session), strict=True
        )
    ]


def _views(operand: Operand, other: Operand) -> Iterator[Operand]:
    if operand.shape == other.shape:
        yield operand
    elif [n for n in operand.shape if n != 1] == [n for n in other.shape if n != 1]:
        yield operand.then(reshape_step(StepKind.RESHAPE, other.shape))
    if len(operand.shape) == 2 and operand.shape[::-1] == other.shape:
        yield operand.then(transpose_step(operand.shape))
