"""Decodes AWQ: in its GEMM layout, `qweight` packs eight outputs of an input into each int32."""

from collections.abc import Iterable, Mapping
from functools import partial

from ckptscope.core.dtypes import Kind
from ckptscope.core.formatting import clip
from ckptscope.core.recipes import ScaledRows
from ckptscope.core.shapes import Rearrangement, Window
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.quantization.context import QuantContext, Recogniser
from ckptscope.model.quantization.decoding import (
    ceil_div,
    codes_in,
    expect_shape,
    refusal,
    refusing,
    required,
    scaled,
    wrong_shape,
)
from ckptscope.model.quantization.layer_settings import input_group_size, input_group_text
from ckptscope.model.quantization.records import Quantized, present

_BITS = 4
_CODES_PER_WORD = 8
_PARTS = ("scales", "qzeros", "scaled_zeros")


def recognise(stem: str, packed: Tensor, context: QuantContext) -> Quantized | None:
    """Return the weight that a `qweight` holds, if it is AWQ's."""
    if len(packed.shape) != 2 or packed.dtype.kind not in (Kind.INT, Kind.UINT):
        return None
    parts = context.find(stem, _PARTS)
    layout = _layout(packed, parts, context)
    if layout is None:
        return None

    scales = parts.get("scales")
    weight = Quantized(
        name=stem + "weight",
        scheme="AWQ",
        bits=_BITS,
        grouping=None,
        packed=packed,
        companions=tuple(parts.values()),
        scales=present(scales),
        parameters=codes_in(packed, _BITS),
        decoder=partial(_decode, stem, packed, parts, context),
        family="AWQ",
    )
    if layout != "GEMM":
        return weight._replace(scheme=f"AWQ ({layout})", decoder=refusing(f"AWQ's {layout} layout"))
    inputs, words = packed.shape
    grouping = input_group_text(stem, (_CODES_PER_WORD * words, inputs), scales, context)
    return weight._replace(grouping=grouping)


def scaled_activations(outside: Iterable[Tensor], context: QuantContext) -> str | None:
    """Describe the scales that AutoAWQ puts after an activation, if there are any.

    The next weight makes up for them, so it is right only in a model that divides by them.
    """
    if context.method != "awq":
        return None
    for tensor in outside:
        if tensor.name.endswith(".scales") and len(tensor.shape) == 1:
            return f"AWQ with scaled activations ({clip(tensor.name)})"
    return None


def _layout(packed: Tensor, parts: Mapping[str, Tensor], context: QuantContext) -> str | None:
    """Return the name of AWQ's layout, or None for GPTQ's, whose tensors have the same names."""
    if context.method == "gptq":
        return None
    packing = context.options.get("packing_format")
    if context.method == "auto-round" and packing:
        if "awq" in str(packing):
            return "GEMM"
        return None
    if packed.dtype.bits == 16 or "scaled_zeros" in parts:
        return "GEMV_FAST"
    version = str(context.options.get("version") or context.options.get("format")).upper()
    if context.method == "awq" and version in ("GEMV", "GEMV_FAST", "MARLIN"):
        return version
    if packed.dtype.bits != 32:
        return None
    return _layout_of_words(packed, parts, context)


def _layout_of_words(
    packed: Tensor, parts: Mapping[str, Tensor], context: QuantContext
) -> str | None:
    """Return the layout of a `qweight` of 32-bit words, as the shape of its scales shows it."""
    rows, words = packed.shape
    scales = parts.get("scales")
    if scales and len(scales.shape) == 2:
        if scales.shape[1] == _CODES_PER_WORD * words:
            return "GEMM"
        if scales.shape[0] == rows and not context.method:
            return "GEMV"
        if 2 * scales.shape[1] == words and "qzeros" not in parts:
            return "MARLIN"
    if context.method == "awq":
        return "GEMM"
    return None


def _decode(
    stem: str, packed: Tensor, parts: Mapping[str, Tensor], context: QuantContext
) -> Tensor:
    if "qzeros" not in parts and context.options.get("zero_point") is False:
        raise refusal("AWQ without zero points")
    scales = required(parts, "scales")
    zeros = required(parts, "qzeros")
    inputs, words = packed.shape
    outputs = _CODES_PER_WORD * words
    if context.method == "auto-round" and scales.shape[1:] != (outputs,):
        raise refusal("AWQ's layout with other than 4 bits")

    group_size = input_group_size(stem, inputs, scales, context)
    groups = ceil_div(inputs, group_size)
    scales = expect_shape(scales, (groups, outputs))
    zeros = expect_shape(zeros, (groups, words))
    codes, zero_point = _codes_by_output(packed), _codes_by_output(zeros)
    weight = scaled(codes, derive.transposed(scales), (1, group_size), zero_point)
    parts_by_input = _codes_by_nibble(packed), _codes_by_nibble(zeros), _scales_by_nibble(scales)
    return derive.with_stored_order(weight, ScaledRows(_BITS, group_size), *parts_by_input)


def _codes_by_nibble(packed: Tensor) -> Tensor:
    """Unpack in the quickest order: each row has all its low nibbles, and then its high ones."""
    rows, words = packed.shape
    nibbles = derive.unpacked_down(derive.reinterpreted(packed, derive.UINT8), _BITS)
    return derive.reshaped(nibbles, rows, _CODES_PER_WORD * words)


def _scales_by_nibble(scales: Tensor) -> Tensor:
    """Put scales in that order. A word's low nibbles are of the outputs 0, 4, 1, 5."""
    groups, outputs = scales.shape
    shape = (groups, 2, outputs // _CODES_PER_WORD, 2, 2)
    window = Window(shape, strides=(outputs, 2, _CODES_PER_WORD, 1, 4))
    return derive.rearranged(scales, Rearrangement((groups, outputs), (window,)))


def _codes_by_output(packed: Tensor) -> Tensor:
    """Unpack and transpose. A word holds the outputs 0, 2, 4, 6, 1, 3, 5, 7, from its low end."""
    rows, words = packed.shape
    if packed.dtype.bits != 32:
        raise wrong_shape(packed, "one of 32-bit words")
    outputs = _CODES_PER_WORD * words
    window = Window(shape=(words, 4, 2, rows), strides=(_CODES_PER_WORD, 1, 4, outputs))
    in_order = Rearrangement((outputs, rows), (window,))
    return derive.rearranged(derive.unpacked(packed, _BITS), in_order)


RECOGNISERS: dict[str, Recogniser] = {"qweight": recognise}
