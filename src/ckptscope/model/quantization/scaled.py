"""FP8 and int8 weights, with a scale for the tensor, for each channel or for each block."""

from collections.abc import Mapping
from contextlib import suppress
from math import prod
from typing import Any

from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import UndecodableError
from ckptscope.core.formatting import shape_text
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.quantization import layer_settings
from ckptscope.model.quantization.layer_settings import inferred_size
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.quantization.weight import (
    MissingScaleError,
    QuantContext,
    Recogniser,
    as_exponents,
    expect_shape,
    grouping_of,
    refusal,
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
_SMALLEST_BLOCK = 16


def recognise(stem: str, marked: Tensor, context: QuantContext) -> Quantized | None:
    """A scale's name is its weight's with more, or has another word in place of `weight`."""
    weight = context.tensors.get(stem + "weight" if stem[-1:] in (".", "") else stem)
    if weight is None or not has_eight_bits(weight) or marked.dtype.kind is Kind.INT:
        return None
    return _weight(weight, marked, context)


def without_scale(weight: Tensor, context: QuantContext) -> Quantized:
    return _weight(weight, None, context)


def has_eight_bits(tensor: Tensor) -> bool:
    return (
        tensor.dtype.bits == 8
        and tensor.dtype.kind in (Kind.FLOAT, Kind.INT)
        and tensor.value_shape == tensor.shape
    )


def _weight(weight: Tensor, scale: Tensor | None, context: QuantContext) -> Quantized:
    module = weight.name.removesuffix("weight")
    state = context.find(module, _STATE)
    if own := context.tensors.get(weight.name + "_zero_point"):
        state["weight_zero_point"] = own
    stated = _stated_weights(module, scale, context)
    block = None
    with suppress(UndecodableError):  # the decoder says why
        block = scale and _block(weight.shape, scale, stated)

    def decoder() -> Tensor:
        if scale is None:
            raise MissingScaleError("it has no scale")
        if weight.dtype.kind is Kind.INT and scale.name == module + "scale":
            raise refusal("int8 beside a bare `scale`, which several libraries lay out differently")
        if stated.get("num_bits", 8) != 8 and weight.dtype.kind is Kind.FLOAT:
            raise refusal("FP8 that the config gives other than 8 bits")
        layer_settings.expect_group_indexes(state, stated)
        if stated.get("symmetric") is False:
            required(state, "weight_zero_point")
        zero_point = state.get("weight_zero_point", 0)
        block = _block(weight.shape, scale, stated)
        if groups := state.get("weight_g_idx"):
            if len(weight.shape) != 2:
                raise refusal("group indexes for a stack of weights")
            by_group = expect_shape(scale, derive.blocks_in(weight.shape, block))
            return scaled_by_index(weight, by_group, groups, block[1], zero_point)
        blocks = derive.blocks_in(weight.shape, block)
        if context.stated.get("data_type") == "fp" and scale.shape == (prod(blocks),):
            # AutoRound lists its groups' scales row by row, along one axis.
            return scaled(weight, derive.reshaped(scale, *blocks), block, zero_point)
        return scaled(weight, as_exponents(scale), block, zero_point)

    scheme = "FP8" if weight.dtype.kind is Kind.FLOAT else "int8"
    return Quantized(
        weight.name,
        scheme,
        8,
        grouping_of(block, weight.shape),
        weight,
        (*([scale] if scale else ()), *state.values()),
        (as_exponents(scale),) if scale else (),
        weight.elements,
        decoder,
        family=scheme,
    )


def _stated_weights(module: str, scale: Tensor | None, context: QuantContext) -> Mapping[str, Any]:
    """Return a module's settings in compressed-tensors' words, whichever method states them."""
    if context.method == "modelopt":
        return layer_settings.modelopt_settings(module, context)
    if context.method == "fbgemm_fp8":
        return {"strategy": "channel"}
    if context.stated.get("data_type") == "fp":
        return layer_settings.autoround_fp8_settings(module, context)
    if sides := context.stated.get("weight_block_size"):
        # transformers gives an embedding one scale, under a name of its own.
        is_embedding = scale and scale.elements == 1 and scale.name.endswith("weight_scale")
        return {} if is_embedding else {"block_structure": sides}
    return layer_settings.compressed_tensors_settings(module, context)


def _block(shape: Shape, scale: Tensor, stated: Mapping[str, Any]) -> Shape:
    """Return the block that each scale covers: as the config says, or else as the shapes do."""
    if block := layer_settings.stated_block(shape, stated):
        return block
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
    if len(shape) == 2 and counts[0] == 1:
        raise refusal("scales by column, as a weight has that is stored transposed")
    if len(shape) == 2 and counts[1] == 1 and counts[0] != shape[0]:
        if counts[0] * _SMALLEST_BLOCK > shape[0]:
            raise wrong_shape(scale, shape_text((shape[0], 1)))
        raise UndecodableError(
            "its scales are for blocks of rows, or are too few", "put its config.json beside it"
        )
    return tuple(
        inferred_size(size, count, scale) for size, count in zip(shape, counts, strict=True)
    )


MARKS: dict[str, Recogniser] = dict.fromkeys(
    ("_scale_inv", "_scale", "scale_weight", "qscale_weight", "scale"), recognise
)
