"""Finds how one axis was reordered: as fused rows are by head, or a flattened image by channel."""

from collections.abc import Iterator
from math import isqrt

import numpy as np

from ckptscope.compare.content.axis_orders import Steps
from ckptscope.core.shapes import Shape
from ckptscope.core.steps import Step, StepKind
from ckptscope.values.numbers import Array


def ways_to_reorder(line: Array, wanted: Array, shape: Shape, axis: int) -> Iterator[Steps]:
    """Yield the steps of a map that reorder an axis so that one line along it becomes another.

    Args:
        line: A tensor's values along the axis, at index 0 of the others.
        wanted: Its partner's.
        shape: That of both.
        axis: The one to reorder.
    """
    line, wanted = line.view(np.uint64), wanted.view(np.uint64)  # in which NaN equals itself
    if np.array_equal(line, wanted) or not np.array_equal(np.sort(line), np.sort(wanted)):
        return
    for outer, first, second, inner in _factors(len(line)):
        blocks = line.reshape(outer, first, second, inner)
        is_promising = blocks[0, 1, 0, 0] == wanted[inner]
        if is_promising and np.array_equal(blocks.swapaxes(1, 2).ravel(), wanted):
            yield _swap(shape, axis, outer, first, second, inner)
    for groups, lengths in _groupings(len(line)):
        if np.array_equal(_ungrouped(line, groups, lengths), wanted):
            yield _ungroup(shape, axis, groups, lengths)
        elif np.array_equal(_ungrouped(wanted, groups, lengths), line):
            yield _group(shape, axis, groups, lengths)


def divisors(number: int) -> list[int]:
    """Return a number's divisors, in ascending order."""
    small = [own for own in range(1, isqrt(number) + 1) if number % own == 0]
    return sorted({*small, *(number // own for own in small)})


def with_axis_as(shape: Shape, axis: int, *sizes: int) -> Shape:
    """Return a shape with one axis split into several."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _factors(length: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each way to see an axis as four, of which the middle two can be swapped."""
    for outer in divisors(length):
        for first in divisors(length // outer)[1:]:
            for second in divisors(length // outer // first)[1:]:
                yield outer, first, second, length // outer // first // second


def _groupings(length: int) -> Iterator[tuple[int, Shape]]:
    """Yield each number of groups, with the rows of several queries, a key and a value in one."""
    for groups in divisors(length)[1:]:
        for head_size in divisors(length // groups):
            queries = length // groups - 2 * head_size
            if queries > head_size:  # with as many, a swap does it
                yield groups, (queries, head_size, head_size)


def _ungrouped(line: Array, groups: int, lengths: Shape) -> Array:
    parts = np.split(line.reshape(groups, -1), np.cumsum(lengths[:-1]), axis=1)
    return np.concatenate([part.ravel() for part in parts])


def _swap(shape: Shape, axis: int, outer: int, first: int, second: int, inner: int) -> Steps:
    sizes = [size for size in (outer, first, second, inner) if size > 1]
    split = with_axis_as(shape, axis, *sizes)
    swapped = axis + (outer > 1)
    axes = list(range(len(split)))
    axes[swapped : swapped + 2] = swapped + 1, swapped
    return _reshape(split), Step(StepKind.PERMUTE, numbers=tuple(axes)), _reshape(shape)


def _ungroup(shape: Shape, axis: int, groups: int, lengths: Shape) -> Steps:
    return (
        _reshape(with_axis_as(shape, axis, groups, -1)),
        Step(StepKind.SPLIT, numbers=(axis + 1, *lengths)),
        _reshape(with_axis_as(shape, axis, -1)),
        Step(StepKind.CONCAT, numbers=(axis,)),
    )


def _group(shape: Shape, axis: int, groups: int, lengths: Shape) -> Steps:
    return (
        Step(StepKind.SPLIT, numbers=(axis, *(groups * length for length in lengths))),
        _reshape(with_axis_as(shape, axis, groups, -1)),
        Step(StepKind.CONCAT, numbers=(axis + 1,)),
        _reshape(shape),
    )


def _reshape(shape: Shape) -> Step:
    return Step(StepKind.RESHAPE, numbers=shape)
