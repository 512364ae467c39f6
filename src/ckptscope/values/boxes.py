"""Arithmetic on boxes, the parts of a tensor that have a range along each axis."""

from collections.abc import Iterator, Sequence
from math import prod

from ckptscope.core.shapes import Shape, Window
from ckptscope.values.numbers import Bits

Box = tuple[range, ...]


def whole(shape: Shape) -> Box:
    """Return the box that covers a whole tensor."""
    return tuple(map(range, shape))


def extent(box: Sequence[range]) -> Shape:
    """Return a box's shape."""
    return tuple(map(len, box))


def window_of(box: Sequence[range], strides: Shape, offset: int = 0) -> Window:
    """Return where a box's elements lie in a tensor with these strides."""
    corner = offset
    box_strides = []
    for side, stride in zip(box, strides, strict=True):
        corner += side.start * stride
        box_strides.append(side.step * stride)
    return Window(extent(box), tuple(box_strides), corner)


def halves(box: Box, strides: Shape) -> tuple[Box, Box]:
    """Cut a box across the axis with the longest stride, so the halves lie apart in storage."""
    axis = max(range(len(box)), key=lambda axis: (len(box[axis]) > 1, strides[axis]))
    side = box[axis]
    middle = len(side) // 2
    return with_side(box, axis, side[:middle]), with_side(box, axis, side[middle:])


def with_side(box: Box, axis: int, side: range) -> Box:
    """Return a box that has another range along one axis."""
    return (*box[:axis], side, *box[axis + 1 :])


def relative_to(inner: Sequence[range], outer: Box) -> Box:
    """Return a box as counted from the corner of one that holds it."""
    return tuple(
        range(side.start - around.start, side.stop - around.start)
        for side, around in zip(inner, outer, strict=True)
    )


def as_index(box: Box) -> tuple[slice, ...]:
    """Return the NumPy index that selects a box whose ranges all have a step of one."""
    return tuple(slice(side.start, side.stop) for side in box)


def boxes_within(flat: Bits, shape: Shape, start: int) -> Iterator[tuple[Box, Bits]]:
    """Yield the boxes that make up a flat range from `start` on, each with its view of `flat`."""
    position = 0
    for box in boxes(shape, start, start + len(flat)):
        box_shape = extent(box)
        end = position + prod(box_shape)
        yield box, flat[position:end].reshape(box_shape)
        position = end


def boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yield, in order, the boxes that make up a range of a tensor's row-major positions.

    They are the end of a first row, whole rows, and the start of a last row, where a row is a
    slice along the first axis.
    """
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    row_shape = shape[1:]
    row_size = prod(row_shape)
    first_row, start_in_row = divmod(start, row_size)
    last_row, stop_in_row = divmod(stop, row_size)
    if first_row == last_row:
        for box in boxes(row_shape, start_in_row, stop_in_row):
            yield (range(first_row, first_row + 1), *box)
        return
    if start_in_row:
        for box in boxes(row_shape, start_in_row, row_size):
            yield (range(first_row, first_row + 1), *box)
        first_row += 1
    if first_row < last_row:
        yield (range(first_row, last_row), *whole(row_shape))
    for box in boxes(row_shape, 0, stop_in_row):
        yield (range(last_row, last_row + 1), *box)
