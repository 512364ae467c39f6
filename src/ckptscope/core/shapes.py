"""Arithmetic on shapes and strides."""

from collections.abc import Sequence
from enum import StrEnum
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]


def row_major(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_row_major(shape: Shape, strides: Shape) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True


def span(shape: Shape, strides: Shape) -> int:
    """The elements from a view's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class Window(NamedTuple):
    """A strided view of a flat run of elements."""

    shape: Shape
    strides: Shape
    offset: int = 0


class LayoutChange(StrEnum):
    """What a rearrangement does. The values are the words that results show."""

    TRANSPOSE = "transpose"
    FLATTEN = "flatten"
    SQUEEZE = "squeeze"
    RESHAPE = "reshape"
    TRIM_ROWS = "trim padding rows"
    PERMUTE_QK = "permute Q/K rows for rotary embedding"
    GROUP_QKV = "group Q, K and V rows"
    SPLIT_GATE_UP = "split fused gate and up"
    UNSTACK_EXPERTS = "unstack experts"
    UNSTACK_GATES = "unstack recurrent gates"
    PERMUTE = "permute axes"
    UNSQUEEZE = "unsqueeze"
    SPLIT = "split"
    REAL_PAIRS = "complex as real pairs"


class Arithmetic(StrEnum):
    """A change that a converter makes to each value, in float32."""

    ADD_ONE = "add 1 to norm weights"
    NEGATIVE_EXP = "−exp of A_log"

    @property
    def label(self) -> "Arithmetic":
        return self


class Rearrangement(NamedTuple):
    """New positions for a tensor's elements: its windows, read one after another, fill `shape`."""

    label: LayoutChange
    shape: Shape
    windows: tuple[Window, ...]


def transposition(shape: Shape) -> Rearrangement:
    rows, columns = shape
    window = Window((columns, rows), (1, columns))
    return Rearrangement(LayoutChange.TRANSPOSE, window.shape, (window,))


def excerpt(label: LayoutChange, shape: Shape, offset: int = 0) -> Rearrangement:
    """The elements from `offset` on, in their order, under another shape."""
    return Rearrangement(label, shape, (Window(shape, row_major(shape), offset),))


def permutation(shape: Shape, axes: Sequence[int]) -> Rearrangement:
    """As NumPy's `transpose(axes)`."""
    strides = row_major(shape)
    window = Window(tuple(shape[axis] for axis in axes), tuple(strides[axis] for axis in axes))
    label = LayoutChange.TRANSPOSE if tuple(axes) == (1, 0) else LayoutChange.PERMUTE
    return Rearrangement(label, window.shape, (window,))


def narrowing(shape: Shape, axis: int, start: int, length: int) -> Rearrangement:
    """The part from `start` on along one axis."""
    strides, part = row_major(shape), (*shape[:axis], length, *shape[axis + 1 :])
    return Rearrangement(LayoutChange.SPLIT, part, (Window(part, strides, start * strides[axis]),))


def inverse(rearrangement: Rearrangement, shape: Shape) -> Rearrangement | None:
    """What gives back the original, which had `shape`; None where elements were left behind."""
    (window, *others), label = rearrangement.windows, rearrangement.label
    if others or prod(window.shape) != prod(shape):
        return None
    axes = sorted(range(len(window.shape)), key=lambda axis: -window.strides[axis])
    return Rearrangement(label, shape, permutation(window.shape, axes).windows)


Step = Rearrangement | Arithmetic  # one reversible change to a tensor
