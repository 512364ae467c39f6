"""Tensors that are computed from others. Nothing is read until their values are asked for."""

from collections.abc import Sequence
from math import prod

from ckptscope.core import recipes
from ckptscope.core.dtypes import DTYPES, FLOAT32, DType, Kind
from ckptscope.core.recipes import Function, Operation, Recipe
from ckptscope.core.shapes import Rearrangement, Shape, inverse, narrowing, reshaping, transposition
from ckptscope.core.steps import Step, StepKind
from ckptscope.core.tensors import Derived, Tensor

UINT8 = DTYPES["uint8"]


def constant(*numbers: float, dtype: DType = FLOAT32) -> Tensor:
    return Tensor("", dtype, (len(numbers),), assembly=Derived(recipes.Constant(numbers), ()))


def unknowable(like: Tensor, reason: str, hint: str = "") -> Tensor:
    return _derived(recipes.Unknowable(reason, hint), like.dtype, like.shape, like)


def is_unknowable(tensor: Tensor) -> bool:
    return isinstance(tensor.assembly, Derived) and isinstance(
        tensor.assembly.recipe, recipes.Unknowable
    )


def rearranged(tensor: Tensor, rearrangement: Rearrangement | None) -> Tensor:
    if rearrangement is None:
        return tensor
    match tensor.assembly:
        case Derived(recipes.Rearranged(earlier), (original,)):
            if inverse(earlier, original.value_shape) == rearrangement:
                return original._replace(name=tensor.name)
    return _derived(
        recipes.Rearranged(rearrangement), value_dtype(tensor), rearrangement.shape, tensor
    )


def transposed(tensor: Tensor) -> Tensor:
    return rearranged(tensor, transposition(tensor.value_shape))


def reshaped(tensor: Tensor, *shape: int) -> Tensor:
    """With fewer elements than the tensor has, it takes the first ones."""
    is_same = shape == tensor.value_shape
    return tensor if is_same else rearranged(tensor, reshaping(shape))


def narrowed(tensor: Tensor, axis: int, start: int, length: int) -> Tensor:
    is_whole = length == tensor.value_shape[axis]
    return (
        tensor
        if is_whole
        else rearranged(tensor, narrowing(tensor.value_shape, axis, start, length))
    )


def concatenated(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Tensors of different dtypes meet in float32, or in float64 if one has that."""
    if len({value_dtype(tensor) for tensor in tensors}) > 1:
        tensors = [cast(tensor, _working_dtype(*tensors)) for tensor in tensors]
    shape = list(tensors[0].value_shape)
    shape[axis] = sum(tensor.value_shape[axis] for tensor in tensors)
    return _derived(recipes.Concatenated(axis), value_dtype(tensors[0]), tuple(shape), *tensors)


def reinterpreted(tensor: Tensor, dtype: DType) -> Tensor:
    """The last axis grows or shrinks to hold the same bytes."""
    if tensor.dtype == dtype:
        return tensor
    *rows, columns = tensor.shape or (1,)
    columns = columns * tensor.dtype.block_bytes // dtype.block_bytes
    return _derived(recipes.Reinterpreted(), dtype, (*rows, columns), tensor)


def real_pairs(tensor: Tensor) -> Tensor:
    """complex128 as float64, with a last axis of the real and the imaginary part."""
    return reinterpreted(reshaped(tensor, *tensor.shape, 1), DTYPES["float64"])


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    is_same = value_dtype(tensor) == dtype
    return tensor if is_same else _derived(recipes.Cast(), dtype, tensor.value_shape, tensor)


def unpacked(
    packed: Tensor,
    bits: int,
    columns: int | None = None,
    table: Tensor | None = None,
    high_first: bool = False,
) -> Tensor:
    """The first `columns` codes in each row, as bytes or as their entries in a `table`."""
    data = reinterpreted(packed, UINT8)
    shape = (*data.shape[:-1], 8 * data.shape[-1] // bits if columns is None else columns)
    recipe = recipes.Unpacked(bits, high_first)
    return (
        _derived(recipe, FLOAT32, shape, data, table)
        if table
        else _derived(recipe, UINT8, shape, data)
    )


def combined(
    tensor: Tensor,
    operation: Operation,
    other: Tensor | float,
    block: Shape | None = None,
    dtype: DType | None = None,
) -> Tensor:
    """`other` has a value for each `block` of the tensor, or else broadcasts as in NumPy."""
    shape = tensor.value_shape
    other = (
        other
        if isinstance(other, Tensor)
        else constant(other, dtype=dtype or _working_dtype(tensor))
    )
    if block is None:
        sizes = (1,) * len(shape) + other.value_shape
        block = tuple(
            size if n == 1 else 1
            for size, n in zip(shape, sizes[len(sizes) - len(shape) :], strict=True)
        )
    other = reshaped(other, *blocks_in(shape, block))
    return _derived(
        recipes.Blockwise(operation, block),
        dtype or _working_dtype(tensor, other),
        shape,
        tensor,
        other,
    )


def blocks_in(shape: Shape, block: Shape) -> Shape:
    return tuple(-(-size // (side or 1)) for size, side in zip(shape, block, strict=True))


def along(tensor: Tensor, operation: Operation, vector: Tensor, axis: int) -> Tensor:
    """`vector` has one value for each index of an axis."""
    block = tuple(1 if at == axis else size for at, size in enumerate(tensor.value_shape))
    return combined(tensor, operation, vector, block)


def mapped(tensor: Tensor, *functions: Function) -> Tensor:
    for function in functions:
        tensor = _derived(
            recipes.Elementwise(function), _working_dtype(tensor), tensor.value_shape, tensor
        )
    return tensor


def columns_at(matrix: Tensor, indexes: Tensor) -> Tensor:
    shape = (matrix.value_shape[0], indexes.elements)
    return _derived(recipes.TakenColumns(), value_dtype(matrix), shape, matrix, indexes)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Of two matrices. All axes after the first count as one, as a convolution's do."""
    left, right = (reshaped(t, t.shape[0], prod(t.shape[1:])) for t in (left, right))
    return _derived(
        recipes.MatrixProduct(),
        _working_dtype(left, right),
        (left.shape[0], right.shape[1]),
        left,
        right,
    )


def norms(tensor: Tensor, axis: int) -> Tensor:
    return _derived(
        recipes.Norms(axis), _working_dtype(tensor), (tensor.value_shape[axis],), tensor
    )


def applied(tensor: Tensor, step: Step) -> Tensor:
    match step.kind:
        case StepKind.ADD_ONE:
            return combined(cast(tensor, FLOAT32), Operation.ADD, 1)
        case StepKind.NEGATIVE_EXP:
            return mapped(cast(tensor, FLOAT32), Function.EXP, Function.NEGATIVE)
    return rearranged(tensor, step.rearrangement)


def undone(tensor: Tensor, step: Step, shape: Shape) -> Tensor:
    """The tensor of `shape` that the step made this one from, as far as it kept its elements."""
    match step.kind:
        case StepKind.ADD_ONE:
            return combined(tensor, Operation.SUBTRACT, 1)
        case StepKind.NEGATIVE_EXP:
            return mapped(tensor, Function.NEGATIVE, Function.LOG)
    return rearranged(tensor, step.rearrangement and inverse(step.rearrangement, shape))


def value_dtype(tensor: Tensor) -> DType:
    """The dtype that a tensor's values are read as."""
    if tensor.dtype.kind in (Kind.BLOCK, Kind.AFFINE):
        return FLOAT32
    return DTYPES["float4_e2m1fn"] if tensor.dtype == "float4_e2m1fn_x2" else tensor.dtype


def _working_dtype(*tensors: Tensor) -> DType:
    return DTYPES["float64"] if any(tensor.dtype == "float64" for tensor in tensors) else FLOAT32


def _derived(recipe: Recipe, dtype: DType, shape: Shape, *parts: Tensor) -> Tensor:
    return Tensor(parts[0].name, dtype, shape, assembly=Derived(recipe, parts))
