"""Boxes: a range along each axis of a tensor."""

from collections.abc import Iterator, Sequence
from math import prod

from ckptscope.core.shapes import Shape, Window
from ckptscope.values.numbers import Bits

Box = tuple[range, ...]


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def extent(box: Sequence[range]) -> Shape:
    return tuple(map(len, box))


def window_of(box: Sequence[range], strides: Shape, offset: int = 0) -> Window:
    """Where a box's elements lie in a tensor with these strides."""
    sides = list(zip(box, strides, strict=True))
    corner = offset + sum(side.start * stride for side, stride in sides)
    return Window(extent(box), tuple(side.step * stride for side, stride in sides), corner)


def halves(box: Box, strides: Shape) -> tuple[Box, Box]:
    """Cut across the axis with the longest stride, so that they lie apart in the storage."""
    axis = max(range(len(box)), key=lambda axis: (len(box[axis]) > 1, strides[axis]))
    side, middle = box[axis], len(box[axis]) // 2
    first, second = (
        (*box[:axis], half, *box[axis + 1 :]) for half in (side[:middle], side[middle:])
    )
    return first, second


def within(inner: Sequence[range], outer: Box) -> Box:
    """A box, counted from the corner of one that holds it."""
    return tuple(
        range(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True)
    )


def as_index(box: Box) -> tuple[slice, ...]:
    return tuple(slice(side.start, side.stop) for side in box)


def boxes_within(flat: Bits, shape: Shape, start: int) -> Iterator[tuple[Box, Bits]]:
    """The boxes that make up a flat range from `start` on, each with its part of that range."""
    at = 0
    for box in boxes(shape, start, start + len(flat)):
        sizes = extent(box)
        yield box, flat[at : at + prod(sizes)].reshape(sizes)
        at += prod(sizes)


def boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    inner = prod(shape[1:])
    (first, lead), (last, trail) = divmod(start, inner), divmod(stop, inner)
    if lead or first == last:
        for box in boxes(shape[1:], lead, trail if first == last else inner):
            yield (range(first, first + 1), *box)
        if first == last:
            return
        first += 1
    if first < last:
        yield (range(first, last), *map(range, shape[1:]))
    for box in boxes(shape[1:], 0, trail):
        yield (range(last, last + 1), *box)
