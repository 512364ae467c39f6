"""AWQ: in its GEMM layout, `qweight` packs eight outputs of an input into each int32 word."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import UndecodableError
from ckptscope.core.formatting import clip
from ckptscope.core.shapes import Rearrangement, Window
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.quantization.layer_settings import input_group_size
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.quantization.weight import (
    QuantContext,
    Recogniser,
    expect_shape,
    grouping_of,
    refusal,
    refusing,
    required,
    scaled,
    wrong_shape,
)

_BITS, _PER_WORD = 4, 8


def recognise(stem: str, packed: Tensor, context: QuantContext) -> Quantized | None:
    parts = context.find(stem, "scales qzeros scaled_zeros")
    layout = _layout(packed, parts, context) if len(packed.shape) == 2 else None
    if layout is None or packed.dtype.kind not in (Kind.INT, Kind.UINT):
        return None
    inputs, outputs = packed.shape[0], _PER_WORD * packed.shape[1]
    scales = parts.get("scales")
    grouping = None
    if scales and layout == "GEMM":
        with suppress(UndecodableError):  # the decoder says why
            group_size = input_group_size(stem, inputs, scales, context)
            grouping = grouping_of((1, group_size), (outputs, inputs))

    def decoder() -> Tensor:
        if "qzeros" not in parts and context.stated.get("zero_point") is False:
            raise refusal("AWQ without zero points")
        scales, zeros = required(parts, "scales"), required(parts, "qzeros")
        if context.method == "auto-round" and scales.shape[1:] != (outputs,):
            raise refusal("AWQ's layout with other than 4 bits")
        group_size = input_group_size(stem, inputs, scales, context)
        count = -(-inputs // group_size)
        scale = derive.transposed(expect_shape(scales, (count, outputs)))
        zero_point = _codes(expect_shape(zeros, (count, packed.shape[1])))
        return scaled(_codes(packed), scale, (1, group_size), zero_point)

    is_gemm = layout == "GEMM"
    return Quantized(
        stem + "weight",
        "AWQ" if is_gemm else f"AWQ ({layout})",
        _BITS,
        grouping,
        packed,
        tuple(parts.values()),
        (scales,) if scales else (),
        8 * packed.bytes // _BITS,
        decoder if is_gemm else refusing(f"AWQ's {layout} layout"),
        family="AWQ",
    )


def scaled_activations(outside: Iterable[Tensor], context: QuantContext) -> str | None:
    """Describe the scales that AutoAWQ puts after an activation, if there are any.

    The next weight makes up for them, so it is right only in a model that divides by them.
    """
    for tensor in outside if context.method == "awq" else ():
        if tensor.name.endswith(".scales") and len(tensor.shape) == 1:
            return f"AWQ with scaled activations ({clip(tensor.name)})"
    return None


def _layout(packed: Tensor, parts: Mapping[str, Tensor], context: QuantContext) -> str | None:
    """None where the tensor is GPTQ's, which has the same name."""
    scales, zeros = parts.get("scales"), parts.get("qzeros")
    version = str(context.stated.get("version") or context.stated.get("format") or "gemm").upper()
    if context.method == "gptq":
        return None
    if context.method == "auto-round" and (packing := context.stated.get("packing_format")):
        return "GEMM" if "awq" in str(packing) else None
    if packed.dtype.bits == 16 or "scaled_zeros" in parts:
        return "GEMV_FAST"
    if context.method == "awq" and version in ("GEMV", "GEMV_FAST", "MARLIN"):
        return version
    if scales and len(scales.shape) == 2 and packed.dtype.bits == 32:
        if scales.shape[1] == _PER_WORD * packed.shape[1]:
            return "GEMM"
        if scales.shape[0] == packed.shape[0] and not context.method:
            return "GEMV"
        if 2 * scales.shape[1] == packed.shape[1] and zeros is None:
            return "MARLIN"
    return "GEMM" if context.method == "awq" and packed.dtype.bits == 32 else None


def _codes(packed: Tensor) -> Tensor:
    """As outputs × rows. A word holds the outputs 0, 2, 4, 6, 1, 3, 5, 7, from its low end."""
    rows, words = packed.shape
    if packed.dtype.bits != 32:
        raise wrong_shape(packed, "one of 32-bit words")
    window = Window((words, 4, 2, rows), (_PER_WORD, 1, 4, _PER_WORD * words))
    turned = Rearrangement((_PER_WORD * words, rows), (window,))
    return derive.rearranged(derive.unpacked(packed, _BITS), turned)


MARKS: dict[str, Recogniser] = {"qweight": recognise}
