"""What every scheme's module works with."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ckptscope.model.dtypes import DTYPES
from ckptscope.model.errors import UndecodableError
from ckptscope.model.layout import Shape
from ckptscope.model.recipes import Operation
from ckptscope.model.tensors import Tensor
from ckptscope.model.words import shape_text
from ckptscope.semantics import derive
from ckptscope.semantics.quantization.records import Quantized, ReadScalars

E2M1 = derive.constant(
    *(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
)


class MissingScaleError(UndecodableError):
    """A weight lacks a tensor that its scheme needs, or has one of the wrong shape."""


class Surroundings(NamedTuple):
    """What a scheme may look at: every tensor, the model's config, and small tensors' values."""

    tensors: Mapping[str, Tensor]
    config: Mapping[str, Any]
    read: ReadScalars

    @property
    def stated(self) -> Mapping[str, Any]:
        """The config's account of the quantization."""
        tables = (self.config, table_in(self.config, "text_config"))
        keys = ("quantization_config", "compression_config")
        return next(filter(None, (table_in(table, key) for table in tables for key in keys)), {})

    @property
    def method(self) -> str:
        return str(self.stated.get("quant_method", "")).lower()

    def find(self, stem: str, suffixes: str) -> dict[str, Tensor]:
        """By suffix, those tensors that exist. The suffixes are separated by spaces."""
        return {
            suffix: found
            for suffix in suffixes.split()
            if (found := self.tensors.get(stem + suffix))
        }


# Given a name less its mark, and the tensor with that name: the weight that it belongs to.
Recogniser = Callable[[str, Tensor, Surroundings], Quantized | None]


def table_in(table: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    found = table.get(key)
    return found if isinstance(found, dict) else {}


def positive(value: object) -> int | None:
    """A number from a config, if it can be a count."""
    return value if type(value) is int and value > 0 else None


def refusing(layout: str) -> Callable[[], Tensor]:
    """The decoder of a layout that we can name, but not decode."""

    def decoder() -> Tensor:
        raise UndecodableError(
            f"ckptscope can't decode {layout}", "dequantize it with its own library"
        )

    return decoder


def required(parts: Mapping[str, Tensor], suffix: str) -> Tensor:
    if suffix not in parts:
        raise MissingScaleError(f"it has no {suffix.lstrip('._')}")
    return parts[suffix]


def wrong_shape(part: Tensor, needed: str) -> MissingScaleError:
    what = part.name.rpartition(".")[2]
    return MissingScaleError(
        f"its {what} has the shape {shape_text(part.shape)}, where {needed} is needed"
    )


def expect_shape(part: Tensor, shape: Shape) -> Tensor:
    """The part, which may have further axes of size 1, or lack some."""
    if [size for size in part.shape if size != 1] != [size for size in shape if size != 1]:
        raise wrong_shape(part, shape_text(shape))
    return derive.reshaped(part, *shape)


def scaled(codes: Tensor, scale: Tensor, block: Shape, zero_point: Tensor | float = 0) -> Tensor:
    """(codes − zero point) × scale, where the last two have a value for each block."""
    blocks = derive.blocks_in(codes.shape, block)
    if isinstance(zero_point, Tensor) and zero_point.elements != 1:
        codes = derive.combined(codes, Operation.SUBTRACT, expect_shape(zero_point, blocks), block)
    elif zero_point != 0:
        codes = derive.combined(codes, Operation.SUBTRACT, zero_point)
    return derive.combined(codes, Operation.MULTIPLY, expect_shape(scale, blocks), block)


def scaled_by_index(
    codes: Tensor, scale: Tensor, groups: Tensor, zero_point: Tensor | float
) -> Tensor:
    """As `scaled`, for a matrix whose columns each name their group."""
    groups = expect_shape(groups, codes.shape[1:])
    if isinstance(zero_point, Tensor):
        zero_point = derive.columns_at(zero_point, groups)
    return scaled(codes, derive.columns_at(scale, groups), (1, 1), zero_point)


def along_rows(shape: Shape, group_size: int) -> Shape:
    """The block for groups of neighbours in each row."""
    return (*[1] * (len(shape) - 1), group_size)


def as_exponents(scales: Tensor) -> Tensor:
    """Microscaling formats store each scale as a byte that gives a power of two."""
    return (
        derive.reinterpreted(scales, DTYPES["float8_e8m0fnu"])
        if scales.dtype == "uint8"
        else scales
    )


def grouping_of(block: Shape | None, shape: Shape) -> str | None:
    if block is None:
        return None
    if all(side >= size for side, size in zip(block, shape, strict=True)):
        return "per tensor"
    if all(side == 1 or side >= size for side, size in zip(block, shape, strict=True)):
        return "per channel"
    sides = tuple(side for side in block if side > 1)
    return f"group size {sides[0]}" if len(sides) == 1 else f"blocks of {shape_text(sides)}"


def is_for_activations(companion: Tensor) -> bool:
    """Whether a weight's companion describes its input, and so has no part in its values."""
    return (
        re.search(r"input|act", companion.name.rpartition(".")[2]) is not None
        and not companion.graph
    )
