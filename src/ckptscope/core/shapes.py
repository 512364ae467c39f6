"""Arithmetic on shapes and strides."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]


def row_major(shape: Shape) -> Shape:
    """Return the strides of a contiguous tensor, whose last axis varies fastest."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def column_major(shape: Shape) -> Shape:
    """Return the strides of an array in Fortran order, whose first axis varies fastest."""
    return row_major(shape[::-1])[::-1]


def is_row_major(shape: Shape, strides: Shape) -> bool:
    """Return whether a view with these strides is contiguous."""
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True


def span(shape: Shape, strides: Shape) -> int:
    """Return how many elements of its storage a view spans, from its first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def form_grid(boxes: Sequence[tuple[Shape, Shape]], shape: Shape) -> bool:
    """Return whether distinct boxes, each an origin and a shape, cover each element once."""
    if any(len(origin) != len(shape) for origin, _ in boxes):
        return False
    cells = 1
    for axis, size in enumerate(shape):
        sides = sorted({(origin[axis], lengths[axis]) for origin, lengths in boxes})
        reached = 0
        for start, length in sides:
            if start != reached:
                return False
            reached += length
        if reached != size:
            return False
        cells *= len(sides)
    return cells == len(boxes)


class Window(NamedTuple):
    """A strided view of a flat run of elements."""

    shape: Shape
    strides: Shape
    offset: int = 0


class Rearrangement(NamedTuple):
    """New positions for a tensor's elements: its windows, read one after another, fill `shape`."""

    shape: Shape
    windows: tuple[Window, ...]

    def is_reordering_of(self, shape: Shape) -> bool:
        """Return whether it takes each element of a tensor of this shape exactly once."""
        return len(self.windows) == 1 and prod(self.windows[0].shape) == prod(shape)


def permutation(shape: Shape, axes: Sequence[int]) -> Rearrangement:
    """Return what NumPy's `transpose(axes)` does to a tensor of this shape."""
    strides = row_major(shape)
    new_shape = tuple(shape[axis] for axis in axes)
    new_strides = tuple(strides[axis] for axis in axes)
    return Rearrangement(new_shape, (Window(new_shape, new_strides),))


def transposition(shape: Shape) -> Rearrangement:
    """Return the swap of a matrix's rows and columns."""
    return permutation(shape, (1, 0))


def reshaping(shape: Shape, offset: int = 0) -> Rearrangement:
    """Return the elements from `offset` on, in their order, under a new shape."""
    return Rearrangement(shape, (Window(shape, row_major(shape), offset),))


def narrowing(shape: Shape, axis: int, start: int, length: int) -> Rearrangement:
    """Return the slice of `length` items from `start` along one axis."""
    strides = row_major(shape)
    sliced = (*shape[:axis], length, *shape[axis + 1 :])
    return Rearrangement(sliced, (Window(sliced, strides, start * strides[axis]),))


def inverse(rearrangement: Rearrangement, shape: Shape) -> Rearrangement | None:
    """Return what gives back the original, which had `shape`; None if elements were dropped."""
    if not rearrangement.is_reordering_of(shape):
        return None
    window = rearrangement.windows[0]
    axes = sorted(range(len(window.shape)), key=lambda axis: -window.strides[axis])
    return Rearrangement(shape, permutation(window.shape, axes).windows)
