"""What every scheme's module works with."""

from collections.abc import Callable, Mapping
from typing import Any

from ckptscope.core.dtypes import DTYPES
from ckptscope.core.errors import UndecodableError
from ckptscope.core.formatting import shape_text
from ckptscope.core.recipes import Operation
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.quantization.records import Quantized, ReadScalars
from ckptscope.model.quantization.statement import Statement
from ckptscope.model.quantization.statement import table_in as table_in

LAYER_TABLES = ("extra_config", "dynamic")  # AutoRound's and GPTQModel's settings for each layer
E2M1 = derive.constant(
    *(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
)


class MissingScaleError(UndecodableError):
    """A weight lacks a tensor that its scheme needs, or has one of the wrong shape."""


class QuantContext:
    """What a scheme may look at: every tensor, what is stated, and small tensors' values."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        config: Mapping[str, Any],
        statement: Statement,
        comfy_layers: Mapping[str, Any] | None,
        read: ReadScalars,
    ) -> None:
        self.tensors = tensors
        self.config = config
        self.statement = statement
        self.method = statement.method
        self.stated = statement.options
        self.comfy_layers = comfy_layers  # from the header, if ComfyUI's is there
        self.read = read
        self._layers_values: dict[str, set[int]] = {}
        self._answers: dict[object, bool] = {}

    def cached(self, question: "Callable[[QuantContext], bool]") -> bool:
        """Return the answer to a question about the whole model, which is worked out once."""
        if question not in self._answers:
            self._answers[question] = question(self)
        return self._answers[question]

    def layers_values(self, option: str) -> set[int]:
        """Return the numbers or flags that single layers are given for an option."""
        if option not in self._layers_values:
            tables = [table_in(self.stated, key) for key in LAYER_TABLES]
            values = (table_in(layers, name).get(option) for layers in tables for name in layers)
            self._layers_values[option] = {value for value in values if isinstance(value, int)}
        return self._layers_values[option]

    def find(self, stem: str, suffixes: str) -> dict[str, Tensor]:
        """By suffix, those tensors that exist. The suffixes are separated by spaces."""
        return {
            suffix: found
            for suffix in suffixes.split()
            if (found := self.tensors.get(stem + suffix))
        }


# Given a name less its mark, and the tensor with that name: the weight that it belongs to.
Recogniser = Callable[[str, Tensor, QuantContext], Quantized | None]


def positive(value: object) -> int | None:
    """A number from a config, if it can be a count."""
    return value if type(value) is int and value > 0 else None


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
    codes: Tensor, scale: Tensor, groups: Tensor, group_size: int | None, zero_point: Tensor | float
) -> Tensor:
    """As `scaled`, for a matrix whose columns each name their group."""
    groups = expect_shape(groups, codes.shape[1:])
    if isinstance(zero_point, Tensor):
        zero_point = derive.columns_at(zero_point, groups, group_size)
    return scaled(codes, derive.columns_at(scale, groups, group_size), (1, 1), zero_point)


def along_rows(shape: Shape, group_size: int) -> Shape:
    """The block for groups of neighbours in each row."""
    return (*[1] * (len(shape) - 1), group_size)


def per_matrix(shape: Shape, factor: Tensor) -> Shape:
    """Return the block for a factor that is one number, or one for each expert of a stack."""
    if factor.elements == 1 or len(shape) < 3:
        return shape
    return (*[1] * (len(shape) - 2), *shape[-2:])


def as_exponents(scales: Tensor) -> Tensor:
    """Microscaling formats store each scale as a byte that gives a power of two."""
    return (
        derive.reinterpreted(scales, DTYPES["float8_e8m0fnu"])
        if scales.dtype == "uint8"
        else scales
    )


def codes_in(packed: Tensor, bits: int | None) -> int | None:
    """Return how many codes a tensor's bytes hold, or None if their bits are not known."""
    if not bits:
        return None
    return 8 * packed.bytes // bits


def groups_of(size: int | None) -> str | None:
    """Describe groups of a size, if that is known."""
    if not size:
        return None
    return f"group size {size}"


def grouping_of(block: Shape | None, shape: Shape) -> str | None:
    if block is None:
        return None
    if all(side >= size for side, size in zip(block, shape, strict=True)):
        return "per tensor"
    if all(side == 1 or side >= size for side, size in zip(block, shape, strict=True)):
        return "per channel"
    sides = tuple(side for side in block if side > 1)
    return f"group size {sides[0]}" if len(sides) == 1 else f"blocks of {shape_text(sides)}"
