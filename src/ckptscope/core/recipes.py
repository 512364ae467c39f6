"""Recipes: how a tensor's values follow from those of other tensors, its parts.

Together they make dequantized weights, merged adapters, fused norms and the steps of a name map.
`values.computed` carries them out. Listing a checkpoint imports this module, so recipes are named
tuples and not dataclasses, which are slow to import and to define.
"""

from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ckptscope.core.shapes import Rearrangement, Shape

if TYPE_CHECKING:
    from ckptscope.core.tensors import Tensor

_RecipeType = TypeVar("_RecipeType", bound=type)


def _compared_by_type(recipe_type: _RecipeType) -> _RecipeType:
    """Make a named tuple unequal to one of another type, even where their fields are equal."""

    def is_equal(recipe: Any, other: Any) -> bool:
        return type(recipe) is type(other) and tuple.__eq__(recipe, other)

    def is_unequal(recipe: Any, other: Any) -> bool:
        return not is_equal(recipe, other)

    patched: Any = recipe_type
    patched.__eq__ = is_equal
    patched.__ne__ = is_unequal
    return recipe_type


class Operation(StrEnum):
    """An arithmetic operation on two numbers. The values are NumPy's names."""

    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    DIVIDE = "divide"


class Function(StrEnum):
    """A function of one number. The values are NumPy's names."""

    SQRT = "sqrt"
    EXP = "exp"
    LOG = "log"
    NEGATIVE = "negative"


@_compared_by_type
class Constant(NamedTuple):
    """Literal numbers. It has no parts."""

    numbers: tuple[float, ...]


@_compared_by_type
class Rearranged(NamedTuple):
    """The elements of its part, or some of them, in another order or shape."""

    rearrangement: Rearrangement


@_compared_by_type
class Concatenated(NamedTuple):
    """Its parts, joined along an axis."""

    axis: int


@_compared_by_type
class Padded(NamedTuple):
    """Its part, with zeros after the end of each axis that is now longer."""


@_compared_by_type
class Chained(NamedTuple):
    """The elements of its parts, one part after another, whatever their shapes."""


@_compared_by_type
class Reinterpreted(NamedTuple):
    """The same bytes, under another dtype."""


@_compared_by_type
class Cast(NamedTuple):
    """The same numbers, rounded to another float type."""


@_compared_by_type
class Unpacked(NamedTuple):
    """Codes from bytes, lowest bits first, with each row starting at a new byte.

    A second part is a table, which gives the number for each code.
    """

    bits: int
    high_first: bool = False


@_compared_by_type
class Blockwise(NamedTuple):
    """An operation between a tensor, and another that has one value for each block of it."""

    operation: Operation
    block: Shape  # the last block along each axis may be partial


@_compared_by_type
class Mean(NamedTuple):
    """The weighted mean of its parts, element by element."""

    shares: tuple[float, ...]  # they need not add up to 1


@_compared_by_type
class Elementwise(NamedTuple):
    """A function applied to each element of its part."""

    function: Function


@_compared_by_type
class TakenColumns(NamedTuple):
    """For each of the group indexes in the second part, that column of the first."""

    group_size: int | None = None  # how many of the indexes name each group, where that is known
    may_be_unset: bool = False  # whether indexes that are all −1 mean groups in their order


@_compared_by_type
class UnpackedDown(NamedTuple):
    """Codes from a matrix of words. Those of a word lie down a column, lowest bits first."""

    bits: int  # a divisor of 8


@_compared_by_type
class ScaledRows(NamedTuple):
    """(codes − zero point) × scale, for a matrix of codes in which each row is of one group.

    The second and third parts have a row for each group. A fourth has each row's group index.
    """

    bits: int
    group_size: int | None  # required if there are no indexes


class Shortcut:
    """Its part, whose values `unordered` has too, in an order that is quicker to read.

    All shortcuts are equal, since none changes a value.
    """

    def __init__(self, unordered: "Tensor") -> None:
        self.unordered = unordered

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shortcut)

    def __hash__(self) -> int:
        return 0


@_compared_by_type
class MatrixProduct(NamedTuple):
    """The matrix product of its two parts."""


@_compared_by_type
class Norms(NamedTuple):
    """The L2 norm of each slice along an axis."""

    axis: int


@_compared_by_type
class Unknowable(NamedTuple):
    """The parts make the values in a way that we can't follow."""

    reason: str
    hint: str = ""


Recipe = (
    Constant | Rearranged | Concatenated | Padded | Chained | Reinterpreted | Cast | Unpacked
    | Blockwise | Mean | Elementwise | TakenColumns | UnpackedDown | ScaledRows | Shortcut
    | MatrixProduct | Norms | Unknowable
)  # fmt: skip
