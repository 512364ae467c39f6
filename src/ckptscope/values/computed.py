"""Carries out recipes: a derived tensor's lazy values, from those of its parts."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from math import prod

import numpy as np

from ckptscope.core import recipes
from ckptscope.core.dtypes import DType, Kind
from ckptscope.core.errors import UndecodableError
from ckptscope.core.shapes import Shape
from ckptscope.values.boxes import Box, boxes_within, whole
from ckptscope.values.lazy import InMemory, Joined, Kept, Mapped, Mosaic, Values, kept_if_small
from ckptscope.values.numbers import Array, Bits, bits_dtype, rounded, to_numbers
from ckptscope.values.once import Once
from ckptscope.values.packed import Codes

_STEP = 1 << 18  # as float32, a chunk and its operands stay in a core's cache


def computed(recipe: recipes.Recipe, parts: Sequence[Values], dtype: DType, shape: Shape) -> Values:
    match recipe:
        case recipes.Constant(numbers):
            return InMemory(dtype, shape, np.array(numbers, bits_dtype(dtype)))
        case recipes.Rearranged(rearrangement):
            return parts[0].rearranged(rearrangement)
        case recipes.Concatenated(axis):
            return _concatenated(parts, axis, shape)
        case recipes.Reinterpreted():
            return _Reinterpreted(parts[0], dtype, shape)
        case recipes.Cast():
            return Mapped(
                parts[0], dtype, lambda bits, _: rounded(to_numbers(bits, parts[0].dtype), dtype)
            )
        case recipes.Unpacked(bits, high_first):
            table = Once(partial(_whole, parts[1], np.float32)) if parts[1:] else None
            return Codes(parts[0], shape, bits, high_first, table)
        case recipes.Blockwise(operation, block):
            return _Blockwise(getattr(np, operation), parts[0], parts[1], block, dtype)
        case recipes.Elementwise(function):
            return Mapped(
                parts[0], dtype, partial(_apply, getattr(np, function), parts[0].dtype, dtype)
            )
        case recipes.TakenColumns():
            return _TakenColumns(parts[0], parts[1])
        case recipes.MatrixProduct():
            return _MatrixProduct(parts[0], parts[1], dtype)
        case recipes.Norms(axis):
            return Kept(_Norms(parts[0], axis, dtype))
        case recipes.Unknowable(reason, hint):
            raise UndecodableError(reason, hint)


def _whole(values: Values, dtype: type | np.dtype[np.generic]) -> Array:
    return _numbers(values.read(0, values.size), values.dtype, dtype).reshape(values.shape)


def _numbers(bits: Bits, stored: DType, dtype: type | np.dtype[np.generic]) -> Array:
    if stored.kind in (Kind.STRING, Kind.COMPLEX):
        raise UndecodableError(f"no weight can be computed from {stored}")
    return to_numbers(bits, stored).astype(dtype, copy=False)


def _apply(function: np.ufunc, stored: DType, dtype: DType, bits: Bits, position: int) -> Bits:
    with np.errstate(all="ignore"):
        return np.asarray(function(_numbers(bits, stored, bits_dtype(dtype))))


def _concatenated(parts: Sequence[Values], axis: int, shape: Shape) -> Values:
    if prod(shape[:axis]) == 1:
        return Joined(parts, shape)
    starts = accumulate((part.shape[axis] for part in parts), initial=0)
    places = (
        (*whole(shape[:axis]), range(start, start + part.shape[axis]), *whole(shape[axis + 1 :]))
        for start, part in zip(starts, parts, strict=False)
    )
    return Mosaic(
        parts[0].dtype,
        shape,
        [(place, partial(_same, part)) for place, part in zip(places, parts, strict=True)],
    )


def _same(values: Values) -> Values:
    return values


class _Reinterpreted(Values):
    def __init__(self, base: Values, dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape, base.bytes_held(base.step) // dtype.block_bytes)
        self._base = base

    def read(self, start: int, stop: int) -> Bits:
        unit, first, last = self._base.bytes_held(1), self.bytes_held(start), self.bytes_held(stop)
        data = np.ascontiguousarray(self._base.read(first // unit, -(-last // unit))).view(np.uint8)
        return data[first % unit :][: last - first].view(bits_dtype(self.dtype))


def _step_over(base: Values) -> int:
    """Local data is worked on in the cache; far or reordered data in the pieces that suit it."""
    return base.step if base.step >= 8 * _STEP and not isinstance(base, Codes) else _STEP


class _Blockwise(Values):
    def __init__(
        self, operation: np.ufunc, base: Values, other: Values, block: Shape, dtype: DType
    ) -> None:
        super().__init__(dtype, base.shape, _step_over(base))
        self._operation, self._base, self._block = operation, base, block
        self._other = other if other.size == base.size else kept_if_small(other)

    def read(self, start: int, stop: int) -> Bits:
        working = bits_dtype(self.dtype)
        numbers = _numbers(self._base.read(start, stop), self._base.dtype, working)
        out = numbers if numbers.flags.writeable and numbers.flags.c_contiguous else numbers.copy()
        with np.errstate(all="ignore"):
            for box, part in boxes_within(out, self.shape, start):
                self._operation(part, self._spread(box), out=part)
        return out

    def _spread(self, box: Box) -> Array:
        """The other tensor's values for a box, in a shape that broadcasts over it."""
        sides = list(zip(box, self._block, strict=True))
        blocks = tuple(
            range(side.start // size, (side.stop - 1) // size + 1) for side, size in sides
        )
        bits = self._other.read_box(blocks)
        spread = _numbers(bits.ravel(), self._other.dtype, bits_dtype(self.dtype)).reshape(
            bits.shape
        )
        for axis, (side, size) in enumerate(sides):
            if size > 1 and len(blocks[axis]) > 1:
                edges = np.arange(blocks[axis].start, blocks[axis].stop + 1) * size
                is_aligned = edges[0] == side.start and edges[-1] == side.stop
                spread = spread.repeat(
                    size if is_aligned else np.diff(edges.clip(side.start, side.stop)), axis
                )
        return spread


class _ByRows(Values):
    """A matrix that is computed a whole row at a time."""

    def read(self, start: int, stop: int) -> Bits:
        width = self.shape[1] or 1
        return self._rows(range(start // width, -(-stop // width))).ravel()[start % width :][
            : stop - start
        ]

    @abstractmethod
    def _rows(self, rows: range) -> Bits: ...


class _TakenColumns(_ByRows):
    def __init__(self, matrix: Values, indexes: Values) -> None:
        super().__init__(matrix.dtype, (matrix.shape[0], indexes.size), _STEP)
        self._matrix = kept_if_small(matrix)
        self._indexes = Once(partial(_whole, indexes, np.intp))

    def _rows(self, rows: range) -> Bits:
        indexes, columns = self._indexes().ravel(), self._matrix.shape[1]
        if indexes.min(initial=0) < 0 or indexes.max(initial=0) >= columns:
            raise UndecodableError(f"its group indexes lie outside its {columns:,} groups")
        return self._matrix.read_box((rows, range(columns))).take(indexes, axis=1)


class _MatrixProduct(_ByRows):
    def __init__(self, left: Values, right: Values, dtype: DType) -> None:
        super().__init__(dtype, (left.shape[0], right.shape[1]), _STEP)
        self._left = kept_if_small(left)
        self._right = Once(partial(_whole, right, bits_dtype(dtype)))

    def _rows(self, rows: range) -> Bits:
        left = self._left.read_box((rows, range(self._left.shape[1])))
        with np.errstate(all="ignore"):
            return np.asarray(
                _numbers(left, self._left.dtype, bits_dtype(self.dtype)) @ self._right()
            )


class _Norms(Values):
    def __init__(self, base: Values, axis: int, dtype: DType) -> None:
        super().__init__(dtype, (base.shape[axis],))
        self._base, self._axis = base, axis

    def read(self, start: int, stop: int) -> Bits:
        base, axis, squares = self._base, self._axis, np.zeros(self.size)
        others = tuple(at for at in range(len(base.shape)) if at != axis)
        with np.errstate(all="ignore"):
            for first in range(0, base.size, base.step):
                bits = base.read(first, min(first + base.step, base.size))
                chunk = np.square(_numbers(bits, base.dtype, np.float64))
                for box, part in boxes_within(chunk, base.shape, first):
                    squares[box[axis].start : box[axis].stop] += part.sum(others)
            return np.sqrt(squares[start:stop]).astype(bits_dtype(self.dtype))
