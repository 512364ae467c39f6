"""How a tensor's values follow from those of other tensors, its parts. `values` carries these out.

Together they make dequantized weights, merged adapters, folded norms and the steps of a name map.
"""

from enum import StrEnum
from typing import NamedTuple

from ckptscope.core.shapes import Rearrangement, Shape


class Operation(StrEnum):
    """The values are NumPy's names."""

    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    DIVIDE = "divide"


class Function(StrEnum):
    """The values are NumPy's names."""

    SQRT = "sqrt"
    EXP = "exp"
    LOG = "log"
    NEGATIVE = "negative"


class Constant(NamedTuple):
    """These very numbers. It has no parts."""

    numbers: tuple[float, ...]


class Rearranged(NamedTuple):
    rearrangement: Rearrangement


class Concatenated(NamedTuple):
    axis: int


class Reinterpreted(NamedTuple):
    """The same bytes, under another dtype."""


class Cast(NamedTuple):
    """The same numbers, rounded to another float type."""


class Unpacked(NamedTuple):
    """Codes from bytes, lowest bits first, with each row starting at a new byte.

    A second part is a table, which gives the number for each code.
    """

    bits: int
    high_first: bool = False


class Blockwise(NamedTuple):
    """An operation between a tensor, and another that has one value for each block of it."""

    operation: Operation
    block: Shape  # the last block along each axis may be partial


class Elementwise(NamedTuple):
    function: Function


class TakenColumns(NamedTuple):
    """For each index in the second part, that column of the first."""


class MatrixProduct(NamedTuple):
    """Of its two parts."""


class Norms(NamedTuple):
    """The L2 norm of each slice along an axis."""

    axis: int


class Unknowable(NamedTuple):
    """The parts make the values in a way that we can't follow."""

    reason: str
    hint: str = ""


Recipe = (
    Constant | Rearranged | Concatenated | Reinterpreted | Cast | Unpacked | Blockwise
    | Elementwise | TakenColumns | MatrixProduct | Norms | Unknowable
)  # fmt: skip
