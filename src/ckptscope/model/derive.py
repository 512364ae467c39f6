"""Makes tensors that are computed from others. Nothing is read until values are asked for."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

from ckptscope.core import recipes
from ckptscope.core.dtypes import DTYPES, FLOAT32, DType, Kind
from ckptscope.core.recipes import Function, Operation, Recipe
from ckptscope.core.shapes import Rearrangement, Shape, inverse, narrowing, reshaping, transposition
from ckptscope.core.steps import Step, StepKind
from ckptscope.core.tensors import Derived, Tensor

UINT8 = DTYPES["uint8"]
# In stored order, all the scales and a group of whole rows are held at once.
_MOST_HELD_SCALES = 1 << 22
_WIDEST_ROW = 1 << 15


def constant(*numbers: float, dtype: DType = FLOAT32) -> Tensor:
    """Return a vector of these numbers."""
    return Tensor("", dtype, (len(numbers),), assembly=Derived(recipes.Constant(numbers), ()))


def unknowable(like: Tensor, reason: str, hint: str = "") -> Tensor:
    """Return a tensor like this one, whose values raise UndecodableError with this reason."""
    return _derived(recipes.Unknowable(reason, hint), like.dtype, like.shape, like)


def is_unknowable(tensor: Tensor) -> bool:
    """Return whether `unknowable` made this tensor."""
    assembly = tensor.assembly
    return isinstance(assembly, Derived) and isinstance(assembly.recipe, recipes.Unknowable)


def rearranged(tensor: Tensor, rearrangement: Rearrangement | None) -> Tensor:
    """Return a tensor with its elements in new places. Undoing that gives the original back."""
    if rearrangement is None:
        return tensor
    match tensor.assembly:
        case Derived(recipes.Rearranged(earlier), (original,)):
            if inverse(earlier, original.value_shape) == rearrangement:
                return original._replace(name=tensor.name)
    recipe = recipes.Rearranged(rearrangement)
    return _derived(recipe, value_dtype(tensor), rearrangement.shape, tensor)


def transposed(tensor: Tensor) -> Tensor:
    """Return a matrix with its rows and columns swapped."""
    return rearranged(tensor, transposition(tensor.value_shape))


def reshaped(tensor: Tensor, *shape: int) -> Tensor:
    """Return a tensor under a new shape. If that has fewer elements, it takes the first ones."""
    if shape == tensor.value_shape:
        return tensor
    return rearranged(tensor, reshaping(shape))


def narrowed(tensor: Tensor, axis: int, start: int, length: int) -> Tensor:
    """Return the slice of `length` items from `start` along one axis."""
    if length == tensor.value_shape[axis]:
        return tensor
    return rearranged(tensor, narrowing(tensor.value_shape, axis, start, length))


def concatenated(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Return tensors joined along an axis.

    Tensors of different dtypes are cast to float32, or to float64 if one of them has that.
    """
    if len({value_dtype(tensor) for tensor in tensors}) > 1:
        common = _working_dtype(*tensors)
        tensors = [cast(tensor, common) for tensor in tensors]
    shape = list(tensors[0].value_shape)
    shape[axis] = sum(tensor.value_shape[axis] for tensor in tensors)
    return _derived(recipes.Concatenated(axis), value_dtype(tensors[0]), tuple(shape), *tensors)


def padded(tensor: Tensor, axis: int, length: int) -> Tensor:
    """Return a tensor with zeros after its end along one axis, up to this length."""
    shape = tensor.value_shape
    if length == shape[axis]:
        return tensor
    longer = (*shape[:axis], length, *shape[axis + 1 :])
    return _derived(recipes.Padded(), value_dtype(tensor), longer, tensor)


def reinterpreted(tensor: Tensor, dtype: DType) -> Tensor:
    """Return the same bytes under another dtype. The last axis grows or shrinks to hold them."""
    if tensor.dtype == dtype:
        return tensor
    *rows, columns = tensor.shape or (1,)
    columns = columns * tensor.dtype.block_bytes // dtype.block_bytes
    return _derived(recipes.Reinterpreted(), dtype, (*rows, columns), tensor)


def real_pairs(tensor: Tensor) -> Tensor:
    """Return complex128 as float64, with a last axis of the real and the imaginary part."""
    return reinterpreted(reshaped(tensor, *tensor.shape, 1), DTYPES["float64"])


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    """Return the same numbers, rounded to another float type."""
    if value_dtype(tensor) == dtype:
        return tensor
    return _derived(recipes.Cast(), dtype, tensor.value_shape, tensor)


def unpacked(
    packed: Tensor,
    bits: int,
    columns: int | None = None,
    table: Tensor | None = None,
    high_first: bool = False,
) -> Tensor:
    """Return the codes that are packed into a tensor's rows, each as a byte.

    Args:
        packed: Its bytes hold the codes, whatever its dtype. Each row starts at a new byte.
        bits: The width of a code.
        columns: How many codes to take from each row; by default, all.
        table: The number for each code. With it, the result has those numbers, as float32.
        high_first: Whether a byte's first code is in its highest bits.
    """
    data = reinterpreted(packed, UINT8)
    rows = data.shape[:-1]
    if columns is None:
        columns = 8 * data.shape[-1] // bits
    recipe = recipes.Unpacked(bits, high_first)
    if table is None:
        return _derived(recipe, UINT8, (*rows, columns), data)
    return _derived(recipe, FLOAT32, (*rows, columns), data, table)


def unpacked_down(words: Tensor, bits: int) -> Tensor:
    """Return the codes in a matrix of words, each as a byte, with those of a word in a column."""
    rows, columns = words.shape
    per_word = 8 * words.dtype.block_bytes // bits
    return _derived(recipes.UnpackedDown(bits), UINT8, (rows * per_word, columns), words)


def with_stored_order(weight: Tensor, recipe: recipes.ScaledRows, *parts: Tensor) -> Tensor:
    """Return a weight whose sums and counts come from a recipe that needs no transposing."""
    codes, _, scales, *_ = parts
    _, outputs = codes.shape
    if weight.dtype != FLOAT32 or scales.elements > _MOST_HELD_SCALES or outputs > _WIDEST_ROW:
        return weight
    unordered = _derived(recipe, FLOAT32, codes.shape, *parts)
    return _derived(recipes.Shortcut(unordered), FLOAT32, weight.shape, weight)


def combined(
    tensor: Tensor,
    operation: Operation,
    other: Tensor | float,
    block: Shape | None = None,
    dtype: DType | None = None,
) -> Tensor:
    """Return the sum, difference, product or quotient of a tensor and another, or a number.

    Args:
        tensor: The left operand, whose shape the result has.
        operation: What to compute.
        other: The right operand.
        block: The part of `tensor` that each value of `other` is for. Without it, `other`
            broadcasts as in NumPy.
        dtype: That of the result; by default float32, or float64 if an operand has that.
    """
    shape = tensor.value_shape
    if not isinstance(other, Tensor):
        other = constant(other, dtype=dtype or _working_dtype(tensor))
    if block is None:
        block = _broadcast_block(shape, other.value_shape)
    other = reshaped(other, *blocks_in(shape, block))
    dtype = dtype or _working_dtype(tensor, other)
    return _derived(recipes.Blockwise(operation, block), dtype, shape, tensor, other)


def _broadcast_block(shape: Shape, other: Shape) -> Shape:
    """Return the block of a tensor that each value of another meets, as NumPy broadcasts it."""
    with_ones = (1,) * len(shape) + other
    aligned = with_ones[len(other) :]
    block = [1] * len(shape)
    for axis, other_size in enumerate(aligned):
        if other_size == 1:
            block[axis] = shape[axis]
    return tuple(block)


@lru_cache(maxsize=256)  # every expert asks the same
def blocks_in(shape: Shape, block: Shape) -> Shape:
    """Return the number of blocks along each axis, where the last may be partial."""
    return tuple(-(-size // (side or 1)) for size, side in zip(shape, block, strict=True))


def along(tensor: Tensor, operation: Operation, vector: Tensor, axis: int) -> Tensor:
    """Return a tensor combined with a vector that has a value for each index of one axis."""
    block = tuple(1 if at == axis else size for at, size in enumerate(tensor.value_shape))
    return combined(tensor, operation, vector, block)


def mean(tensors: Sequence[Tensor], shares: Sequence[float]) -> Tensor:
    """Return the weighted mean of tensors of one shape: in float32, or float64 if one has that."""
    recipe = recipes.Mean(tuple(shares))
    return _derived(recipe, _working_dtype(*tensors), tensors[0].value_shape, *tensors)


def mapped(tensor: Tensor, *functions: Function) -> Tensor:
    """Return a tensor with these functions applied to each element, in turn."""
    for function in functions:
        recipe = recipes.Elementwise(function)
        tensor = _derived(recipe, _working_dtype(tensor), tensor.value_shape, tensor)
    return tensor


def columns_at(matrix: Tensor, indexes: Tensor, recipe: recipes.TakenColumns) -> Tensor:
    """Return a matrix's columns at these group indexes. Reading it raises if they are damaged."""
    shape = (matrix.value_shape[0], indexes.elements)
    return _derived(recipe, value_dtype(matrix), shape, matrix, indexes)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return the matrix product. All axes after the first count as one, as a convolution's do."""
    left = _as_matrix(left)
    right = _as_matrix(right)
    shape = (left.shape[0], right.shape[1])
    return _derived(recipes.MatrixProduct(), _working_dtype(left, right), shape, left, right)


def _as_matrix(tensor: Tensor) -> Tensor:
    return reshaped(tensor, tensor.shape[0], prod(tensor.shape[1:]))


def norms(tensor: Tensor, axis: int) -> Tensor:
    """Return the L2 norm of each slice along an axis."""
    shape = (tensor.value_shape[axis],)
    return _derived(recipes.Norms(axis), _working_dtype(tensor), shape, tensor)


def applied(tensor: Tensor, step: Step) -> Tensor:
    """Return a tensor after an exporter's or a converter's step."""
    match step.kind:
        case StepKind.ADD_ONE:
            return combined(cast(tensor, FLOAT32), Operation.ADD, 1)
        case StepKind.NEGATIVE_EXP:
            return mapped(cast(tensor, FLOAT32), Function.EXP, Function.NEGATIVE)
    return rearranged(tensor, step.rearrangement)


def undone(tensor: Tensor, step: Step, shape: Shape) -> Tensor:
    """Return the tensor of `shape` that a step made this one from, if it kept all elements."""
    match step.kind:
        case StepKind.ADD_ONE:
            return combined(tensor, Operation.SUBTRACT, 1)
        case StepKind.NEGATIVE_EXP:
            return mapped(tensor, Function.NEGATIVE, Function.LOG)
    if step.rearrangement is None:
        return tensor
    return rearranged(tensor, inverse(step.rearrangement, shape))


def formula(tensor: Tensor) -> object:
    """Return how a tensor's values follow from stored bytes, without any names."""
    if not isinstance(tensor.assembly, Derived):
        return tensor._replace(name="", alias_of=None, graph=None)
    recipe, parts = tensor.assembly
    if isinstance(recipe, recipes.TakenColumns):  # its group size only serves to check the indexes
        recipe = recipe._replace(group_size=None)
    return recipe, tensor.dtype, tensor.shape, tuple(map(formula, parts))


def value_dtype(tensor: Tensor) -> DType:
    """Return the dtype that a tensor's values are read as."""
    if tensor.dtype.kind in (Kind.BLOCK, Kind.AFFINE):
        return FLOAT32
    if tensor.dtype == "float4_e2m1fn_x2":
        return DTYPES["float4_e2m1fn"]
    return tensor.dtype


def _working_dtype(*tensors: Tensor) -> DType:
    """Return the float type in which to compute with these tensors."""
    if any(tensor.dtype == "float64" for tensor in tensors):
        return DTYPES["float64"]
    return FLOAT32


def _derived(recipe: Recipe, dtype: DType, shape: Shape, *parts: Tensor) -> Tensor:
    return Tensor(parts[0].name, dtype, shape, assembly=Derived(recipe, parts))
