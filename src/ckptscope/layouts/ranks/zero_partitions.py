"""Works out where each parameter's elements lie in the flat tensors that ZeRO's ranks hold."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

from ckptscope.core.shapes import Shape
from ckptscope.layouts.ranks.zero_records import OptimizerStates

Groups = Sequence[Mapping[str, Shape]]


class Span(NamedTuple):
    """A run of a parameter's elements, in one rank's flat tensor."""

    rank: int
    start: int
    length: int


class Partition(NamedTuple):
    """Where a parameter lies: in which flat tensor of each rank, and in which spans of those."""

    group: int
    shape: Shape
    spans: list[Span]


def partitions(groups: Groups, ranks: Sequence[OptimizerStates]) -> dict[str, Partition] | None:
    """Return where each trained parameter lies; None if the flat tensors have other sizes."""
    if ranks[0].stage == 3:
        return _by_parameter(groups, ranks)
    return _by_group(groups, ranks)


def _by_group(groups: Groups, ranks: Sequence[OptimizerStates]) -> dict[str, Partition] | None:
    """Stages 1 and 2 put a group's parameters end to end, and give each rank a stretch of that."""
    if len(groups) != len(ranks[0].masters):
        return None
    found = {}
    for group, shapes in enumerate(groups):
        starts = list(accumulate((own.masters[group].elements for own in ranks), initial=0))
        offset = 0
        gaps = ranks[0].gaps(group, len(shapes))
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            if offset + prod(shape) > starts[-1]:
                return None
            found[name] = Partition(group, shape, list(_spans(starts, offset, prod(shape))))
            offset += prod(shape) + gap
        # The whole is padded to a multiple of twice the ranks, and a release may keep that.
        if starts[-1] - offset >= 2 * len(ranks):
            return None
    return found


def _spans(starts: Sequence[int], offset: int, length: int) -> Iterator[Span]:
    """Yield the spans of a range of a whole, given where each rank's stretch of that starts."""
    stop = offset + length
    while offset < stop:
        rank = bisect_right(starts, offset) - 1
        end = min(stop, starts[rank + 1])
        yield Span(rank, offset - starts[rank], end - offset)
        offset = end


def _by_parameter(groups: Groups, ranks: Sequence[OptimizerStates]) -> dict[str, Partition] | None:
    """Stage 3 gives each rank an equal share of every parameter, at one running offset."""
    sizes = [flat.elements for flat in ranks[0].masters]
    if not sizes or any([flat.elements for flat in own.masters] != sizes for own in ranks):
        return None
    found = {}
    group = offset = 0
    for shapes in groups:
        for name, shape in shapes.items():
            share = _padded_share(prod(shape), len(ranks))
            while share and offset == sizes[group] and group + 1 < len(sizes):
                group, offset = group + 1, 0
            if offset + share > sizes[group]:
                return None
            found[name] = Partition(group, shape, equal_spans(prod(shape), len(ranks), offset))
            offset += share
    if offset != sum(sizes[group:]):
        return None
    return found


def equal_spans(elements: int, ranks: int, start: int) -> list[Span]:
    """Return the spans of a parameter of which each rank has an equal share, less the padding."""
    share = _padded_share(elements, ranks)
    lengths = (min(share, elements - rank * share) for rank in range(ranks))
    return [Span(rank, start, length) for rank, length in enumerate(lengths) if length > 0]


def _padded_share(elements: int, ranks: int) -> int:
    """Return how many elements of a parameter each rank stores in stage 3, rounded up."""
    return (elements + ranks - 1) // ranks
