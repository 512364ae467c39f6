"""Carries out recipes: a derived tensor's lazy values, from those of its parts."""

from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np

from ckptscope.core import recipes
from ckptscope.core.dtypes import DType, Kind
from ckptscope.core.errors import UndecodableError
from ckptscope.core.shapes import Shape
from ckptscope.sources.threads import Once
from ckptscope.values.boxes import Box, boxes_within, whole, with_side
from ckptscope.values.lazy import (
    COSTLY_STEP,
    ByRows,
    Cached,
    InMemory,
    Joined,
    Mapped,
    TiledValues,
    Values,
    cached_if_small,
    split_range,
)
from ckptscope.values.numbers import Array, Bits, bits_dtype, rounded, to_numbers
from ckptscope.values.packed import UnpackedCodes
from ckptscope.values.scaled_rows import CodesDown, GroupedRows, GroupTables

_STEP = 1 << 18  # as float32, a chunk and its operands stay in a core's cache


def apply_recipe(
    recipe: recipes.Recipe, parts: Sequence[Values], dtype: DType, shape: Shape
) -> Values:
    """Return the lazy values, of this dtype and shape, that a recipe makes from its parts.

    Raises:
        UndecodableError: The recipe says that they can't be known.
    """
    match recipe:
        case recipes.Constant(numbers):
            return InMemory(dtype, shape, np.array(numbers, bits_dtype(dtype)))
        case recipes.Rearranged(rearrangement):
            return parts[0].rearranged(rearrangement)
        case recipes.Concatenated(axis):
            return _concatenated(parts, axis, shape)
        case recipes.Padded():
            tile = (whole(parts[0].shape), partial(_already_open, parts[0]))
            return TiledValues(parts[0].dtype, shape, [tile])
        case recipes.Chained() if not parts:
            return InMemory(dtype, shape, np.empty(0, bits_dtype(dtype)))
        case recipes.Chained():
            return Joined(parts, shape)
        case recipes.Reinterpreted():
            return _Reinterpreted(parts[0], dtype, shape)
        case recipes.Cast():
            return _cast(parts[0], dtype)
        case recipes.Unpacked(bits, high_first):
            table = None
            if len(parts) > 1:
                table = Once(partial(_read_whole, parts[1], np.float32))
            return UnpackedCodes(parts[0], shape, bits, high_first, table)
        case recipes.Blockwise(operation, block):
            return _Blockwise(getattr(np, operation), parts[0], parts[1], block, dtype)
        case recipes.Mean(shares):
            return _Mean(parts, shares, dtype)
        case recipes.Elementwise(function):
            return _elementwise(getattr(np, function), parts[0], dtype)
        case recipes.TakenColumns():
            return _TakenColumns(parts[0], parts[1], recipe)
        case recipes.UnpackedDown(bits):
            return CodesDown(parts[0], shape, bits)
        case recipes.ScaledRows():
            return _scaled_rows(recipe, *parts)
        case recipes.Shortcut():
            return parts[0]
        case recipes.MatrixProduct():
            return _MatrixProduct(parts[0], parts[1], dtype)
        case recipes.Norms(axis):
            return Cached(_Norms(parts[0], axis, dtype))
        case recipes.Unknowable(reason, hint):
            raise UndecodableError(reason, hint)


def _read_whole(values: Values, dtype: type | np.dtype[np.generic]) -> Array:
    """Read all of some values, as numbers of a NumPy dtype and in their shape."""
    bits = values.read(0, values.size)
    return _as_reals(bits, values.dtype, dtype).reshape(values.shape)


def _as_reals(bits: Bits, stored: DType, dtype: type | np.dtype[np.generic]) -> Array:
    """Return bits of the `stored` type as numbers of a NumPy dtype, to compute with."""
    if stored.kind in (Kind.STRING, Kind.COMPLEX):
        raise UndecodableError(f"no weight can be computed from {stored}")
    return to_numbers(bits, stored).astype(dtype, copy=False)


def _cast(base: Values, dtype: DType) -> Values:
    def cast(bits: Bits, position: int) -> Bits:
        return rounded(to_numbers(bits, base.dtype), dtype)

    return Mapped(base, dtype, cast)


def _elementwise(function: np.ufunc, base: Values, dtype: DType) -> Values:
    def apply(bits: Bits, position: int) -> Bits:
        with np.errstate(all="ignore"):
            return np.asarray(function(_as_reals(bits, base.dtype, bits_dtype(dtype))))

    return Mapped(base, dtype, apply)


def _concatenated(parts: Sequence[Values], axis: int, shape: Shape) -> Values:
    if prod(shape[:axis]) == 1:  # each part's elements stay together
        return Joined(parts, shape)
    tiles = []
    start = 0
    for part in parts:
        stop = start + part.shape[axis]
        place = with_side(whole(shape), axis, range(start, stop))
        tiles.append((place, partial(_already_open, part)))
        start = stop
    return TiledValues(parts[0].dtype, shape, tiles)


def _already_open(values: Values) -> Values:
    return values


class _Reinterpreted(Values):
    """The bytes of other values, under another dtype."""

    def __init__(self, base: Values, dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape, base.bytes_held(base.step) // dtype.block_bytes)
        self._base = base

    def read(self, start: int, stop: int) -> Bits:
        first_byte = self.bytes_held(start)
        last_byte = self.bytes_held(stop)
        width = self._base.bytes_held(1)
        first, skipped = divmod(first_byte, width)
        last = (last_byte + width - 1) // width
        data = np.ascontiguousarray(self._base.read(first, last)).view(np.uint8)
        wanted = data[skipped : skipped + last_byte - first_byte]
        return wanted.view(bits_dtype(self.dtype))


def _step_over(base: Values) -> int:
    """Return how many of `base`'s elements to work on at once.

    Local data is worked on in the cache; remote or reordered data in the pieces that suit it.
    """
    if base.step >= COSTLY_STEP and not isinstance(base, UnpackedCodes):
        return base.step
    return _STEP


class _Blockwise(Values):
    """An operation between `base`, and an operand that has one value for each block of it."""

    def __init__(
        self, operation: np.ufunc, base: Values, operand: Values, block: Shape, dtype: DType
    ) -> None:
        super().__init__(dtype, base.shape, _step_over(base))
        self._operation = operation
        self._base = base
        self._block = block
        self._operand = operand
        if operand.size != base.size:  # its values are used more than once
            self._operand = cached_if_small(operand)

    def read(self, start: int, stop: int) -> Bits:
        out = _as_reals(self._base.read(start, stop), self._base.dtype, bits_dtype(self.dtype))
        if not (out.flags.writeable and out.flags.c_contiguous):
            out = out.copy()
        with np.errstate(all="ignore"):
            for box, part in boxes_within(out, self.shape, start):
                self._operation(part, self._operand_for(box), out=part)
        return out

    def _operand_for(self, box: Box) -> Array:
        """Return the operand's values for a box, in a shape that broadcasts over it."""
        blocks = tuple(
            range(side.start // size, (side.stop - 1) // size + 1)
            for side, size in zip(box, self._block, strict=True)
        )
        bits = self._operand.read_box(blocks)
        numbers = _as_reals(bits.ravel(), self._operand.dtype, bits_dtype(self.dtype))
        numbers = numbers.reshape(bits.shape)
        for axis, size in enumerate(self._block):
            if size > 1 and len(blocks[axis]) > 1:
                numbers = numbers.repeat(_overlaps(blocks[axis], size, box[axis]), axis)
        return numbers


def _overlaps(blocks: range, block_size: int, side: range) -> int | Array:
    """Return how much of a side lies in each of its blocks: one number if all lie in it whole."""
    edges = np.arange(blocks.start, blocks.stop + 1) * block_size
    if edges[0] == side.start and edges[-1] == side.stop:
        return block_size
    return np.diff(edges.clip(side.start, side.stop))


class _Mean(Values):
    """The weighted mean of several values of one shape."""

    def __init__(self, parts: Sequence[Values], shares: Sequence[float], dtype: DType) -> None:
        super().__init__(dtype, parts[0].shape, max(map(_step_over, parts)))
        self._terms = list(zip(parts, shares, strict=True))
        self._total = sum(shares)

    def read(self, start: int, stop: int) -> Bits:
        out = self._empty(stop - start)
        with np.errstate(all="ignore"):
            for part in split_range(range(start, stop), self.step):
                self._fill(out[part.start - start : part.stop - start], part.start, part.stop)
        return out

    def _fill(self, out: Array, start: int, stop: int) -> None:
        common = None  # the values that all the parts so far have
        for position, (part, share) in enumerate(self._terms):
            numbers = _as_reals(part.read(start, stop), part.dtype, out.dtype)
            if position == 0:
                common = numbers
                np.multiply(numbers, share, out=out)
                continue
            if common is not None and not np.array_equal(common, numbers):
                common = None
            out += numbers if share == 1 else numbers * share
        if common is None:
            out /= self._total
        else:  # a sum would round a frozen layer, and overflow a mask of the lowest float
            out[...] = common


class _TakenColumns(ByRows):
    """For each group index, that column of a matrix."""

    def __init__(self, matrix: Values, indexes: Values, recipe: recipes.TakenColumns) -> None:
        super().__init__(matrix.dtype, (matrix.shape[0], indexes.size), _STEP)
        self._matrix = cached_if_small(matrix)
        self._indexes = Once(partial(_read_group_indexes, indexes, matrix.shape[1], *recipe))

    def _compute_rows(self, rows: range) -> Bits:
        columns = range(self._matrix.shape[1])
        return self._matrix.read_box((rows, columns)).take(self._indexes(), axis=1)


def _read_group_indexes(
    indexes: Values, groups: int, group_size: int | None, may_be_unset: bool = False
) -> Array:
    """Read the group of each of a quantized weight's inputs.

    Raises:
        UndecodableError: No quantizer makes such groups. In whichever order it takes the inputs,
            it fills each group to one size, and only the last may be smaller.
    """
    remedy = "download it again, or quantize it again"
    numbers = _read_whole(indexes, np.intp).ravel()
    if may_be_unset and group_size and np.all(numbers == -1):
        numbers = np.arange(numbers.size) // group_size
    if numbers.min(initial=0) < 0 or numbers.max(initial=0) >= groups:
        raise UndecodableError(f"its group indexes lie outside its {groups:,} groups", remedy)
    sizes = np.bincount(numbers, minlength=groups)
    full_size = group_size or sizes[0]
    are_even = np.all(sizes[:-1] == full_size) and 0 < sizes[-1] <= full_size
    if not are_even:
        raise UndecodableError(f"its group indexes don't fill its {groups:,} groups evenly", remedy)
    return numbers


def _scaled_rows(
    recipe: recipes.ScaledRows,
    codes: Values,
    zero_points: Values,
    scales: Values,
    indexes: Values | None = None,
) -> Values:
    bits, group_size = recipe

    def read_groups() -> Array:
        if indexes:
            return _read_group_indexes(indexes, scales.shape[0], group_size)
        return np.arange(codes.shape[0]) // (group_size or 1)

    def read_tables() -> GroupTables:
        return GroupTables(
            read_groups(), _read_whole(zero_points, np.uint8), _read_whole(scales, np.float32)
        )

    return GroupedRows(codes, bits, Once(read_tables))


class _MatrixProduct(ByRows):
    """The product of two matrices, of which the right one is held in memory."""

    def __init__(self, left: Values, right: Values, dtype: DType) -> None:
        super().__init__(dtype, (left.shape[0], right.shape[1]), _STEP)
        self._left = cached_if_small(left)
        self._right = Once(partial(_read_whole, right, bits_dtype(dtype)))

    def _compute_rows(self, rows: range) -> Bits:
        bits = self._left.read_box((rows, range(self._left.shape[1])))
        with np.errstate(all="ignore"):
            left = _as_reals(bits, self._left.dtype, bits_dtype(self.dtype))
            return np.asarray(left @ self._right())


class _Norms(Values):
    """The L2 norm of each slice along an axis. Any read takes a pass over all of `base`."""

    def __init__(self, base: Values, axis: int, dtype: DType) -> None:
        super().__init__(dtype, (base.shape[axis],))
        self._base = base
        self._axis = axis

    def read(self, start: int, stop: int) -> Bits:
        base = self._base
        other_axes = tuple(axis for axis in range(len(base.shape)) if axis != self._axis)
        sums = np.zeros(self.size)
        with np.errstate(all="ignore"):
            for piece in split_range(range(base.size), base.step):
                bits = base.read(piece.start, piece.stop)
                squares = np.square(_as_reals(bits, base.dtype, np.float64))
                for box, part in boxes_within(squares, base.shape, piece.start):
                    side = box[self._axis]
                    sums[side.start : side.stop] += part.sum(other_axes)
            return np.sqrt(sums[start:stop]).astype(bits_dtype(self.dtype))
