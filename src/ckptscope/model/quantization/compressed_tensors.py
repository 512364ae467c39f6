"""compressed-tensors' integers, packed along each row of `weight_packed`."""

from collections.abc import Mapping
from contextlib import suppress
from math import prod
from typing import Any

from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import UndecodableError
from ckptscope.core.recipes import Operation
from ckptscope.core.shapes import Shape, permutation
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.quantization.layer_settings import (
    compressed_tensors_settings,
    expect_group_indexes,
    inferred_size,
    stated_block,
)
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.quantization.weight import (
    MissingScaleError,
    QuantContext,
    Recogniser,
    along_rows,
    expect_shape,
    grouping_of,
    positive,
    refusal,
    required,
    scaled,
    scaled_by_index,
)

ACTIVATION_PARTS = "input_scale input_zero_point input_global_scale"
_PARTS = f"weight_scale weight_zero_point weight_shape weight_g_idx {ACTIVATION_PARTS}"


def recognise(stem: str, packed: Tensor, context: QuantContext) -> Quantized | None:
    if packed.dtype != "int32" or len(packed.shape) < 2:
        return None
    parts, stated = context.find(stem, _PARTS), compressed_tensors_settings(stem, context)
    scale, stated_size = parts.get("weight_scale"), positive(stated.get("group_size"))
    bits = positive(stated.get("num_bits"))
    if (
        bits
        and scale
        and stated_size
        and scale.shape
        and bits * stated_size * scale.shape[-1] == 32 * packed.shape[-1]
    ):
        shape: Shape | None = (*packed.shape[:-1], stated_size * scale.shape[-1])  # saves a read
    else:
        shape = _stored_shape(packed, parts, context)
    if shape and not bits and 32 * packed.shape[-1] in (4 * shape[-1], 8 * shape[-1]):
        bits = 32 * packed.shape[-1] // shape[-1]
    grouping = None
    if shape and scale:
        with suppress(UndecodableError):  # the decoder says why
            grouping = grouping_of(_block(shape, scale, stated), shape)

    def decoder() -> Tensor:
        scale = required(parts, "weight_scale")
        if shape is None:
            raise MissingScaleError("it has no weight_shape that fits it")
        if bits is None or bits > 8:
            raise UndecodableError("no config.json gives its bits", "put its config.json beside it")
        if -(-shape[-1] * bits // 32) != packed.shape[-1]:
            raise refusal(f"{shape[-1]:,} weights of {bits} bits in {packed.shape[-1]:,} words")
        if stated.get("type", "int") != "int":
            raise refusal("floats that are packed into int32")
        expect_group_indexes(parts, stated)
        codes = derive.unpacked(packed, bits, shape[-1])
        block = _block(shape, scale, stated)
        scale = expect_shape(scale, derive.blocks_in(shape, block))
        zero_point = _zero_point(parts, stated, scale.shape, bits)
        if "weight_g_idx" in parts:
            if len(shape) != 2:
                raise refusal("group indexes for a stack of weights")
            return scaled_by_index(codes, scale, parts["weight_g_idx"], block[1], zero_point)
        return scaled(codes, scale, block, zero_point)

    return Quantized(
        stem + "weight",
        "compressed-tensors",
        bits,
        grouping,
        packed,
        tuple(parts.values()),
        (scale,) if scale else (),
        prod(shape) if shape else 8 * packed.bytes // bits if bits else None,
        decoder,
        family="packed integers",
    )


def _stored_shape(
    packed: Tensor, parts: Mapping[str, Tensor], context: QuantContext
) -> Shape | None:
    tensor = parts.get("weight_shape")
    if tensor is None or tensor.dtype.kind is not Kind.INT or tensor.elements != len(packed.shape):
        return None
    shape = tuple(map(int, context.read(tensor) or ()))
    fits = shape[:-1] == packed.shape[:-1] and 0 < shape[-1] <= 32 * packed.shape[-1]
    return shape if fits else None


def _block(shape: Shape, scale: Tensor, stated: Mapping[str, Any]) -> Shape:
    if block := stated_block(shape, stated):
        return block
    if scale.elements == 1:
        return shape
    groups = scale.shape[-1] if len(scale.shape) > 1 else 1
    return along_rows(shape, inferred_size(shape[-1], groups, scale))


def _zero_point(
    parts: Mapping[str, Tensor], stated: Mapping[str, Any], blocks: Shape, bits: int
) -> Tensor | float:
    """Codes are stored unsigned, and so are zero points that are packed: those go down columns."""
    middle = 1 << bits - 1
    if "weight_zero_point" not in parts and stated.get("symmetric") is not False:
        return middle
    zeros = required(parts, "weight_zero_point")
    if zeros.dtype != "int32":
        return derive.combined(expect_shape(zeros, blocks), Operation.ADD, middle)
    *experts, rows, groups = blocks
    swap = (*range(len(experts)), len(experts) + 1, len(experts))
    words = expect_shape(zeros, (*experts, -(-rows * bits // 32), groups))
    codes = derive.unpacked(derive.rearranged(words, permutation(words.shape, swap)), bits, rows)
    return derive.rearranged(codes, permutation(codes.shape, swap))


MARKS: dict[str, Recogniser] = {"weight_packed": recognise}
