"""Decodes compressed-tensors' integers, which are packed along each row of `weight_packed`."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from math import prod

from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import UndecodableError
from ckptscope.core.recipes import Operation
from ckptscope.core.shapes import Shape, permutation
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.quantization.context import QuantContext, Recogniser, positive
from ckptscope.model.quantization.decoding import (
    NEEDS_CONFIG,
    MissingScaleError,
    along_rows,
    block_text,
    codes_in,
    expect_shape,
    middle_code,
    packed_words,
    refusal,
    required,
    scaled,
    scaled_by_index,
)
from ckptscope.model.quantization.layer_settings import (
    LayerSettings,
    compressed_tensors_settings,
    expect_group_indexes,
    inferred_size,
    stated_block,
)
from ckptscope.model.quantization.records import Quantized, present

ACTIVATION_PARTS = ("input_scale", "input_zero_point", "input_global_scale")
_PARTS = ("weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx", *ACTIVATION_PARTS)
_WORD_BITS = 32


def recognise(stem: str, packed: Tensor, context: QuantContext) -> Quantized | None:
    """Return the weight that a `weight_packed` of int32 holds."""
    if packed.dtype != "int32" or len(packed.shape) < 2:
        return None
    parts = context.find(stem, _PARTS)
    scale = parts.get("weight_scale")
    settings = compressed_tensors_settings(stem, context)
    shape = _implied_shape(packed, scale, settings) or _read_shape(packed, parts, context)
    bits = positive(settings.get("num_bits")) or _implied_bits(packed, shape)

    parameters = codes_in(packed, bits)
    if shape:
        parameters = prod(shape)
    grouping = None
    if shape and scale:
        with suppress(UndecodableError):  # the decoder says why
            grouping = block_text(_block(shape, scale, settings), shape)
    return Quantized(
        name=stem + "weight",
        scheme="compressed-tensors",
        bits=bits,
        grouping=grouping,
        packed=packed,
        companions=tuple(parts.values()),
        scales=present(scale),
        parameters=parameters,
        decoder=partial(_decode, packed, parts, settings, shape, bits),
        family="packed integers",
    )


def _implied_shape(packed: Tensor, scale: Tensor | None, settings: LayerSettings) -> Shape | None:
    """Return the weight's shape if its groups fill its words exactly, which saves a read."""
    bits = positive(settings.get("num_bits"))
    group_size = positive(settings.get("group_size"))
    if not bits or not group_size or scale is None or not scale.shape:
        return None
    columns = group_size * scale.shape[-1]
    if bits * columns != _WORD_BITS * packed.shape[-1]:
        return None
    return (*packed.shape[:-1], columns)


def _read_shape(packed: Tensor, parts: Mapping[str, Tensor], context: QuantContext) -> Shape | None:
    """Return the shape that `weight_shape` records, if it fits the packed tensor."""
    tensor = parts.get("weight_shape")
    if tensor is None or tensor.dtype.kind is not Kind.INT or tensor.elements != len(packed.shape):
        return None
    shape = tuple(map(int, context.read(tensor) or ()))
    if shape[:-1] == packed.shape[:-1] and 0 < shape[-1] <= _WORD_BITS * packed.shape[-1]:
        return shape
    return None


def _implied_bits(packed: Tensor, shape: Shape | None) -> int | None:
    """Return 4 or 8, if codes of that width fill the words exactly."""
    for bits in (4, 8):
        if shape and bits * shape[-1] == _WORD_BITS * packed.shape[-1]:
            return bits
    return None


def _block(shape: Shape, scale: Tensor, settings: LayerSettings) -> Shape:
    """Return the block that each scale covers: as the config says, or else as the shapes do."""
    if block := stated_block(shape, settings):
        return block
    if scale.elements == 1:
        return shape
    groups = 1
    if len(scale.shape) > 1:
        groups = scale.shape[-1]
    return along_rows(shape, inferred_size(shape[-1], groups, scale))


def _decode(
    packed: Tensor,
    parts: Mapping[str, Tensor],
    settings: LayerSettings,
    shape: Shape | None,
    bits: int | None,
) -> Tensor:
    scale = required(parts, "weight_scale")
    if shape is None:
        raise MissingScaleError("it has no weight_shape that fits it")
    if bits is None or bits > 8:
        raise UndecodableError("no config.json gives its bits", NEEDS_CONFIG)
    columns = shape[-1]
    words = packed.shape[-1]
    if packed_words(columns, bits) != words:
        raise refusal(f"{columns:,} weights of {bits} bits in {words:,} words")
    if settings.get("type", "int") != "int":
        raise refusal("floats that are packed into int32")
    expect_group_indexes(parts, settings)

    codes = derive.unpacked(packed, bits, columns)
    block = _block(shape, scale, settings)
    scale = expect_shape(scale, derive.blocks_in(shape, block))
    zero_point = _zero_point(parts, settings, scale.shape, bits)
    if indexes := parts.get("weight_g_idx"):
        return scaled_by_index(codes, scale, indexes, block[-1], zero_point, may_be_unset=True)
    return scaled(codes, scale, block, zero_point)


def _zero_point(
    parts: Mapping[str, Tensor], settings: LayerSettings, blocks: Shape, bits: int
) -> Tensor | float:
    """Return the zero points for the codes, which are stored unsigned."""
    if "weight_zero_point" not in parts and settings.get("symmetric") is not False:
        return middle_code(bits)
    zeros = required(parts, "weight_zero_point")
    if zeros.dtype != "int32":
        return derive.combined(expect_shape(zeros, blocks), Operation.ADD, middle_code(bits))

    # Packed zero points are unsigned already, and go down the columns.
    *experts, rows, groups = blocks
    words = expect_shape(zeros, (*experts, packed_words(rows, bits), groups))
    return _swap_last_axes(derive.unpacked(_swap_last_axes(words), bits, rows))


def _swap_last_axes(tensor: Tensor) -> Tensor:
    *outer, rows, columns = range(len(tensor.shape))
    return derive.rearranged(tensor, permutation(tensor.shape, (*outer, columns, rows)))


RECOGNISERS: dict[str, Recogniser] = {"weight_packed": recognise}
