"""Decodes FP8 and int8 weights, with a scale for the tensor, each channel or each block."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from math import prod

from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import UndecodableError
from ckptscope.core.formatting import shape_text
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.quantization import layer_settings
from ckptscope.model.quantization.context import QuantContext, Recogniser
from ckptscope.model.quantization.decoding import (
    NEEDS_CONFIG,
    MissingScaleError,
    as_exponents,
    block_text,
    expect_shape,
    in_each_matrix,
    refusal,
    required,
    scaled,
    scaled_by_index,
    wrong_shape,
)
from ckptscope.model.quantization.layer_settings import LayerSettings, inferred_size
from ckptscope.model.quantization.modules import is_module_prefix
from ckptscope.model.quantization.records import Quantized, present

_OTHER_PARTS = (
    "weight_zero_point", "weight_g_idx", "input_scale", "input_zero_point", "scale_input",
    "qscale_act", "activation_scale", "comfy_quant",
)  # fmt: skip
_USUAL_BLOCK = 128
_SMALLEST_BLOCK = 16


def recognise(stem: str, scale: Tensor, context: QuantContext) -> Quantized | None:
    """Return the weight of a scale that is named after it, or that lies in its module."""
    name = stem
    if is_module_prefix(stem):
        name += "weight"
    codes = context.tensors.get(name)
    if codes is None or not has_eight_bits(codes) or scale.dtype.kind is Kind.INT:
        return None
    return quantized(codes, scale, context)


def has_eight_bits(tensor: Tensor) -> bool:
    """Return whether each byte of a tensor is one FP8 or int8 value."""
    is_number = tensor.dtype.kind in (Kind.FLOAT, Kind.INT)
    return is_number and tensor.dtype.bits == 8 and tensor.value_shape == tensor.shape


def quantized(codes: Tensor, scale: Tensor | None, context: QuantContext) -> Quantized:
    """Return the weight that eight-bit codes make with their scale, which may be lost."""
    module = codes.name.removesuffix("weight")
    parts = context.find(module, _OTHER_PARTS)
    if zero_point := context.tensors.get(codes.name + "_zero_point"):
        parts["weight_zero_point"] = zero_point
    settings = _settings(module, scale, context)

    scheme = "int8"
    if codes.dtype.kind is Kind.FLOAT:
        scheme = "FP8"
    grouping = None
    if scale:
        with suppress(UndecodableError):  # the decoder says why
            grouping = block_text(_block(codes.shape, scale, settings), codes.shape)
    return Quantized(
        name=codes.name,
        scheme=scheme,
        bits=8,
        grouping=grouping,
        packed=codes,
        companions=present(scale, *parts.values()),
        scales=tuple(map(as_exponents, present(scale))),
        parameters=codes.elements,
        decoder=partial(_decode, codes, scale, parts, settings, context),
        family=scheme,
    )


def _is_autoround(context: QuantContext) -> bool:
    return context.options.get("data_type") == "fp"


def _settings(module: str, scale: Tensor | None, context: QuantContext) -> LayerSettings:
    """Return a module's settings, whichever method states them."""
    if context.method == "modelopt":
        return layer_settings.modelopt_settings(module, context)
    if context.method == "fbgemm_fp8":
        return {"strategy": "channel"}
    if _is_autoround(context):
        return layer_settings.autoround_fp8_settings(module, context)
    if sides := context.options.get("weight_block_size"):
        # transformers gives an embedding one scale, under a name of its own.
        if scale and scale.elements == 1 and scale.name.endswith("weight_scale"):
            return {}
        return {"block_structure": sides}
    return layer_settings.compressed_tensors_settings(module, context)


def _decode(
    codes: Tensor,
    scale: Tensor | None,
    parts: Mapping[str, Tensor],
    settings: LayerSettings,
    context: QuantContext,
) -> Tensor:
    if scale is None:
        raise MissingScaleError("it has no scale")
    if codes.dtype.kind is Kind.INT and scale.name == codes.name.removesuffix("weight") + "scale":
        raise refusal("int8 beside a bare `scale`, which several libraries lay out differently")
    if codes.name.endswith(("/kernel", "/embeddings")):
        raise refusal("Keras's int8, whose scale divides, outside its own file")
    if codes.dtype.kind is Kind.FLOAT and settings.get("num_bits", 8) != 8:
        raise refusal("FP8 whose config states a width other than 8 bits")
    if not context.method and _may_list_groups(scale, codes.shape):
        raise UndecodableError("its scales are one list, with several for each row", NEEDS_CONFIG)
    layer_settings.expect_group_indexes(parts, settings)
    zero_point: Tensor | float = 0
    if "weight_zero_point" in parts or settings.get("symmetric") is False:
        zero_point = required(parts, "weight_zero_point")

    block = _block(codes.shape, scale, settings)
    blocks = derive.blocks_in(codes.shape, block)
    scale = as_exponents(scale)
    if _is_autoround(context) and scale.shape == (prod(blocks),):
        scale = derive.reshaped(scale, *blocks)  # it lists them row by row, along one axis
    indexes = parts.get("weight_g_idx")
    if indexes and block:
        scale = expect_shape(scale, blocks)
        return scaled_by_index(codes, scale, indexes, block[-1], zero_point, may_be_unset=True)
    return scaled(codes, scale, block, zero_point)


def _may_list_groups(scale: Tensor, shape: Shape) -> bool:
    """Return whether a vector may hold the scales of each row's groups, as AutoRound's does."""
    if len(scale.shape) != 1 or len(shape) != 2:
        return False
    rows, _ = shape
    return 0 < rows < scale.elements and scale.elements % rows == 0


def _block(shape: Shape, scale: Tensor, settings: LayerSettings) -> Shape:
    """Return the block that each scale covers: as the config says, or else as the shapes do."""
    if block := layer_settings.stated_block(shape, settings):
        return block
    if scale.elements == 1:
        return shape

    padded = scale.shape + (1,) * len(shape)
    counts = padded[: len(shape)]  # of scales along each of the weight's axes
    if prod(counts) != scale.elements or not shape or 0 in counts:
        raise wrong_shape(scale, f"one that fits {shape_text(shape)}")
    if len(scale.shape) == 1 or len(shape) == 1:
        return (1, *shape[1:])
    usual = in_each_matrix(shape, _USUAL_BLOCK, _USUAL_BLOCK)
    if derive.blocks_in(shape, usual) == counts:
        return usual
    if len(shape) == 2:
        _refuse_ambiguous_scales(shape[0], counts, scale)
    sides = [inferred_size(size, count, scale) for size, count in zip(shape, counts, strict=True)]
    return tuple(sides)


def _refuse_ambiguous_scales(rows: int, counts: Shape, scale: Tensor) -> None:
    """Raise for a matrix's scales that are one row, or one column that is too short."""
    scale_rows, scale_columns = counts
    if scale_rows == 1:
        raise refusal("scales by column, as a weight has that is stored transposed")
    if scale_columns != 1 or scale_rows == rows:
        return
    if scale_rows * _SMALLEST_BLOCK > rows:
        raise wrong_shape(scale, shape_text((rows, 1)))
    raise UndecodableError("its scales are for blocks of rows, or are too few", NEEDS_CONFIG)


RECOGNISERS: dict[str, Recogniser] = dict.fromkeys(
    ("_scale_inv", "_scale", "scale_weight", "qscale_weight", "scale"), recognise
)
