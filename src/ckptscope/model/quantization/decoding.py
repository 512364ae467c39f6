"""The steps that the schemes' decoders share: checking parts, scaling codes, and refusing."""

from collections.abc import Callable, Mapping
from functools import lru_cache

from ckptscope.core.dtypes import DTYPES
from ckptscope.core.errors import UndecodableError
from ckptscope.core.formatting import shape_text
from ckptscope.core.recipes import Operation, TakenColumns
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive

# The number for each four-bit float. The highest bit is the sign.
_E2M1_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = derive.constant(*_E2M1_SIZES, *(-size for size in _E2M1_SIZES))
NEEDS_CONFIG = "put its config.json beside it"


class MissingScaleError(UndecodableError):
    """A weight lacks a tensor that its scheme needs, or has one of the wrong shape."""


def refusal(layout: str) -> UndecodableError:
    """Return the error for a layout that we can name, but not decode."""
    return UndecodableError(
        f"ckptscope can't decode {layout}", "dequantize it with its own library"
    )


def refusing(layout: str) -> Callable[[], Tensor]:
    """Return the decoder of such a layout."""

    def decoder() -> Tensor:
        raise refusal(layout)

    return decoder


def wrong_shape(part: Tensor, needed: str) -> MissingScaleError:
    """Return the error for a part of a weight that doesn't fit the others."""
    role = part.name.rpartition(".")[2]
    return MissingScaleError(
        f"its {role} has the shape {shape_text(part.shape)}, where {needed} is needed"
    )


def required(parts: Mapping[str, Tensor], suffix: str) -> Tensor:
    """Return one of a weight's parts. Raise MissingScaleError if it is not there."""
    if suffix not in parts:
        raise MissingScaleError(f"it has no {suffix.lstrip('._')}")
    return parts[suffix]


def expect_shape(part: Tensor, shape: Shape) -> Tensor:
    """Return a part in this shape. Raise unless its own differs only in axes of size 1."""
    if [size for size in part.shape if size != 1] != [size for size in shape if size != 1]:
        raise wrong_shape(part, shape_text(shape))
    return derive.reshaped(part, *shape)


def scaled(codes: Tensor, scale: Tensor, block: Shape, zero_point: Tensor | float = 0) -> Tensor:
    """Return (codes − zero point) × scale, where the last two have a value for each block."""
    blocks = derive.blocks_in(codes.shape, block)
    if isinstance(zero_point, Tensor) and zero_point.elements != 1:
        codes = derive.combined(codes, Operation.SUBTRACT, expect_shape(zero_point, blocks), block)
    elif zero_point != 0:
        codes = derive.combined(codes, Operation.SUBTRACT, zero_point)
    return derive.combined(codes, Operation.MULTIPLY, expect_shape(scale, blocks), block)


def scaled_by_index(
    codes: Tensor,
    scale: Tensor,
    group_indexes: Tensor,
    group_size: int | None,
    zero_point: Tensor | float,
    may_be_unset: bool = False,
) -> Tensor:
    """Return (codes − zero point) × scale, for a matrix whose columns each name their group.

    With `may_be_unset`, indexes that are all −1 stand for no reordering, as in compressed-tensors.
    """
    if len(codes.shape) != 2:
        raise refusal("group indexes for a stack of weights")
    group_indexes = expect_shape(group_indexes, codes.shape[1:])
    recipe = TakenColumns(group_size, may_be_unset)
    if isinstance(zero_point, Tensor):
        zero_point = derive.columns_at(zero_point, group_indexes, recipe)
    return scaled(codes, derive.columns_at(scale, group_indexes, recipe), (1, 1), zero_point)


def as_exponents(scales: Tensor) -> Tensor:
    """Return scales that are stored as bytes as the powers of two that microscaling means."""
    if scales.dtype == "uint8":
        return derive.reinterpreted(scales, DTYPES["float8_e8m0fnu"])
    return scales


def ceil_div(size: int, step: int) -> int:
    """Return how many steps cover a size, where the last may be partial."""
    return -(-size // step)


def packed_words(codes: int, bits: int) -> int:
    """Return how many 32-bit words it takes to hold so many codes."""
    return ceil_div(codes * bits, 32)


def next_power_of_two(number: int) -> int:
    """Return the smallest power of two that is at least this number."""
    return 1 << (number - 1).bit_length()


def middle_code(bits: int) -> int:
    """Return the unsigned code that stands for zero in symmetric quantization."""
    return 1 << (bits - 1)


def codes_in(packed: Tensor, bits: int | None) -> int | None:
    """Return how many codes a tensor's bytes hold, or None if their bits are not known."""
    if not bits:
        return None
    return 8 * packed.bytes // bits


def in_each_matrix(shape: Shape, rows: int, columns: int) -> Shape:
    """Return the block of these rows and columns, in a matrix or in each of a stack."""
    return (1,) * (len(shape) - 2) + (rows, columns)


def along_rows(shape: Shape, group_size: int) -> Shape:
    """Return the block for groups of neighbours in each row."""
    return (1,) * (len(shape) - 1) + (group_size,)


def group_text(size: int | None) -> str | None:
    """Describe groups of a size, if that is known."""
    if not size:
        return None
    return f"group size {size}"


@lru_cache(maxsize=256)  # every expert asks the same
def block_text(block: Shape, shape: Shape) -> str | None:
    """Describe which of a weight's values share a scale."""
    partial_sides = [side for side, size in zip(block, shape, strict=True) if side < size]
    if not partial_sides:
        return "per tensor"
    if set(partial_sides) == {1}:
        return "per channel"
    long_sides = tuple(side for side in block if side > 1)
    if len(long_sides) == 1:
        return group_text(long_sides[0])
    return f"blocks of {shape_text(long_sides)}"
