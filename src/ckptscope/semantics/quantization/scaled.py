"""FP8 and int8 weights, with a scale for the tensor, for each channel or for each block."""

from collections.abc import Mapping
from contextlib import suppress
from math import prod
from typing import Any

from ckptscope.model.dtypes import Kind
from ckptscope.model.errors import UndecodableError
from ckptscope.model.layout import Shape
from ckptscope.model.tensors import Tensor
from ckptscope.model.words import shape_text
from ckptscope.semantics import derive
from ckptscope.semantics.quantization import compressed_tensors
from ckptscope.semantics.quantization.records import Quantized
from ckptscope.semantics.quantization.weight import (
    MissingScaleError,
    Recogniser,
    Surroundings,
    along_rows,
    as_exponents,
    expect_shape,
    grouping_of,
    positive,
    refusing,
    required,
    scaled,
    scaled_by_index,
    wrong_shape,
)

_STATE = (
    "weight_zero_point weight_g_idx input_scale input_zero_point scale_input qscale_act "
    "activation_scale comfy_quant"
)
_USUAL_BLOCK = 128


def recognise(stem: str, marked: Tensor, around: Surroundings) -> Quantized | None:
    """A scale's name is its weight's with more, or has another word in place of `weight`."""
    weight = around.tensors.get(stem + "weight" if stem[-1:] in (".", "") else stem)
    if weight is None or not has_eight_bits(weight) or marked.dtype.kind is Kind.INT:
        return None
    return _weight(weight, marked, around)


def without_scale(weight: Tensor, around: Surroundings) -> Quantized:
    return _weight(weight, None, around)


def has_eight_bits(tensor: Tensor) -> bool:
    return (
        tensor.dtype.bits == 8
        and tensor.dtype.kind in (Kind.FLOAT, Kind.INT)
        and tensor.value_shape == tensor.shape
    )


def _weight(weight: Tensor, scale: Tensor | None, around: Surroundings) -> Quantized:
    module = weight.name.removesuffix("weight")
    state = around.find(module, _STATE)
    if own := around.tensors.get(weight.name + "_zero_point"):
        state["weight_zero_point"] = own
    stated = compressed_tensors.stated_weights(module, around)
    block = None
    with suppress(UndecodableError):  # the decoder says why
        block = scale and _block(weight.shape, scale, around, stated)

    def decoder() -> Tensor:
        if scale is None:
            raise MissingScaleError("it has no scale")
        if module + "pre_quant_scale" in around.tensors or around.stated.get("transform_config"):
            return refusing("weights that were transformed before they were quantized")()
        if stated.get("symmetric") is False:
            required(state, "weight_zero_point")
        zero_point = state.get("weight_zero_point", 0)
        if (groups := state.get("weight_g_idx")) and len(weight.shape) == len(scale.shape) == 2:
            return scaled_by_index(
                weight, expect_shape(scale, (weight.shape[0], scale.shape[1])), groups, zero_point
            )
        return scaled(
            weight, as_exponents(scale), _block(weight.shape, scale, around, stated), zero_point
        )

    return Quantized(
        weight.name,
        "FP8" if weight.dtype.kind is Kind.FLOAT else "int8",
        8,
        grouping_of(block, weight.shape),
        weight,
        (*([scale] if scale else ()), *state.values()),
        (as_exponents(scale),) if scale else (),
        weight.elements,
        decoder,
    )


def _block(shape: Shape, scale: Tensor, around: Surroundings, stated: Mapping[str, Any]) -> Shape:
    """The block that each scale covers: as the config says, or else as the shapes do."""
    sides = around.stated.get("weight_block_size") or stated.get("block_structure")
    if isinstance(sides, list) and len(sides) == 2 <= len(shape) and all(map(positive, sides)):
        return (*[1] * (len(shape) - 2), *sides)
    if group_size := positive(stated.get("group_size")):
        return along_rows(shape, group_size)
    if scale.elements == 1:
        return shape
    counts = (*scale.shape, *[1] * len(shape))[: len(shape)]
    if prod(counts) != scale.elements or not shape or 0 in counts:
        raise wrong_shape(scale, f"one that fits {shape_text(shape)}")
    if 1 in (len(scale.shape), len(shape)):
        return (1, *shape[1:])
    usual = (*[1] * (len(shape) - 2), _USUAL_BLOCK, _USUAL_BLOCK)
    if derive.blocks_in(shape, usual) == counts:
        return usual
    return tuple(
        _side(size, count, scale, shape) for size, count in zip(shape, counts, strict=True)
    )


def _side(size: int, count: int, scale: Tensor, shape: Shape) -> int:
    """Blocks divide an axis evenly, or are a power of two long and end in a partial one."""
    if count in (1, size):
        return size // count
    power = 1 << (-(-size // count) - 1).bit_length()
    sides = {side for side in (size // count, power) if side and -(-size // side) == count}
    if not sides:
        raise wrong_shape(scale, f"one that fits {shape_text(shape)}")
    if len(sides) > 1:
        raise UndecodableError(
            "its blocks could have either of two sizes", "put its config.json beside it"
        )
    return sides.pop()


MARKS: dict[str, Recogniser] = dict.fromkeys(
    ("_scale_inv", "_scale", "scale_weight", "qscale_weight", "scale"), recognise
)
