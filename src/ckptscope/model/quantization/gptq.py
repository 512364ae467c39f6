"""Decodes GPTQ: `qweight` packs each output's codes down a column of int32 words."""

from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any

from ckptscope.core.dtypes import DTYPES, Kind
from ckptscope.core.errors import UndecodableError
from ckptscope.core.recipes import Operation, ScaledRows
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.quantization.context import QuantContext, Recogniser
from ckptscope.model.quantization.decoding import (
    MissingScaleError,
    ceil_div,
    codes_in,
    expect_shape,
    middle_code,
    refusal,
    refusing,
    required,
    scaled,
    scaled_by_index,
    wrong_shape,
)
from ckptscope.model.quantization.layer_settings import (
    group_count,
    input_group_size,
    input_group_text,
)
from ckptscope.model.quantization.records import Quantized, present
from ckptscope.model.quantization.statement import table_in

_UINT32 = DTYPES["uint32"]
_PARTS = ("scales", "qzeros", "g_idx")
_DECODED_BITS = (2, 3, 4, 8)
_OTHER_LAYOUTS = {"marlin": "Marlin", "bitblas": "BitBLAS"}
# The original format stores each zero point less one, and later ones store it as it is.
_ZERO_POINT_OFFSETS = {
    "gptq": 1,
    "gptq_v2": 0,
    "auto_round": 0,
    "auto_round:gptqmodel": 0,
    "auto_round:auto_gptq": 1,
    "auto_round:gptq": 1,
}
_WORDS_AT_ONCE = 1 << 16


def recognise(stem: str, packed: Tensor, context: QuantContext) -> Quantized | None:
    """Return the weight that a `qweight` holds, if it is a matrix of integers."""
    if len(packed.shape) != 2 or packed.dtype.kind not in (Kind.INT, Kind.UINT):
        return None
    parts = context.find(stem, _PARTS)
    scales = parts.get("scales")
    bits = _bits(packed, parts, context)

    grouping = None
    if inputs := _inputs(packed, bits):
        grouping = input_group_text(stem, (packed.shape[1], inputs), scales, context)
    weight = Quantized(
        name=stem + "weight",
        scheme="GPTQ",
        bits=bits,
        grouping=grouping,
        packed=packed,
        companions=tuple(parts.values()),
        scales=present(scales),
        parameters=codes_in(packed, bits),
        # Cached, since telling the version may read the zero points.
        decoder=cache(partial(_decode, stem, packed, parts, bits, context)),
        family="GPTQ",
    )
    if layout := _OTHER_LAYOUTS.get(_stated_format(context)):
        decoder = refusing(f"GPTQ in {layout}'s layout")
        return weight._replace(scheme=f"GPTQ ({layout})", grouping=None, decoder=decoder)
    return weight


def _word_bits(tensor: Tensor) -> int:
    return 8 * tensor.dtype.block_bytes


def _inputs(packed: Tensor, bits: int | None) -> int | None:
    if not bits:
        return None
    return _word_bits(packed) * packed.shape[0] // bits


def _bits(packed: Tensor, parts: Mapping[str, Tensor], context: QuantContext) -> int | None:
    """Return the width of a code, which may differ from layer to layer.

    A `g_idx` or `qzeros` that is cut short implies a wrong width. So one of them counts only if
    the other agrees, or if the config gives some layer that width.
    """
    implied = _implied_bits(packed, parts)
    if len(implied) == 2 and implied[0] == implied[1]:
        return implied[0]
    default = _widths([context.options.get("bits")])
    expected = {*default, *context.layer_overrides("bits")}
    if expected.isdisjoint(_DECODED_BITS):  # then no config of GPTQ's narrows it down
        expected.update(_DECODED_BITS)
    likely = [bits for bits in implied if bits in expected]
    return next(iter([*likely, *default, *implied]), None)


def _implied_bits(packed: Tensor, parts: Mapping[str, Tensor]) -> list[int]:
    """Return the width that the shape of `g_idx` implies, and the one that `qzeros` does."""
    words, outputs = packed.shape
    ratios = []
    indexes = parts.get("g_idx")
    if indexes and indexes.elements:
        ratios.append(_word_bits(packed) * words / indexes.elements)
    zeros = parts.get("qzeros")
    if zeros and zeros.shape and outputs:
        ratios.append(_word_bits(zeros) * zeros.shape[-1] / outputs)
    return _widths(ratios)


def _widths(values: Iterable[Any]) -> list[int]:
    """Return those of the values that can be the width of a code."""
    return [int(value) for value in values if value in (2, 3, 4, 5, 6, 7, 8)]


def _stated_format(context: QuantContext) -> str:
    """Return the format that the config gives, or nothing if it leaves that open."""
    options = context.options
    if options.get("is_marlin_format"):
        return "marlin"
    if context.method == "auto-round":
        return str(options.get("packing_format")).lower()
    if context.method == "gptq":
        return str(options.get("format") or options.get("checkpoint_format") or "gptq").lower()
    return ""


def _decode(
    stem: str, packed: Tensor, parts: Mapping[str, Tensor], bits: int | None, context: QuantContext
) -> Tensor:
    scales = required(parts, "scales")
    zeros = required(parts, "qzeros")
    inputs = _inputs(packed, bits)
    outputs = packed.shape[1]
    if not bits or not inputs:
        raise wrong_shape(zeros, "a whole number of bits for each output")
    if bits not in _DECODED_BITS:
        raise refusal(f"GPTQ with {bits} bits")
    indexes = parts.get("g_idx")
    if indexes and not indexes.elements:
        indexes = None
    if indexes:
        indexes = expect_shape(indexes, (inputs,))

    if indexes and not context.method:  # the indexes make the size needless
        group_size = None
        groups = group_count(scales)
    else:
        group_size = input_group_size(stem, inputs, scales, context)
        groups = ceil_div(inputs, group_size)
    scales = expect_shape(scales, (groups, outputs))
    zeros = expect_shape(zeros, (groups, ceil_div(outputs * bits, _word_bits(zeros) or 1)))
    if indexes is None and groups > 1:
        _expect_inputs_in_order(context)

    zero_points = _zero_points(zeros, bits, outputs, context)
    scale, zero_point = derive.transposed(scales), derive.transposed(zero_points)
    codes = derive.unpacked(derive.transposed(packed), bits, inputs)
    if indexes:
        weight = scaled_by_index(codes, scale, indexes, group_size, zero_point)
    else:
        weight = scaled(codes, scale, (1, group_size or inputs), zero_point)
    if 8 % bits or packed.dtype.bits != 32:  # codes of three bits lie across words
        return weight
    parts_by_input = present(derive.unpacked_down(packed, bits), zero_points, scales, indexes)
    return derive.with_stored_order(weight, ScaledRows(bits, group_size), *parts_by_input)


def _expect_inputs_in_order(context: QuantContext) -> None:
    """Raise if the groups follow the activations' order, which only `g_idx` records."""
    options = context.options
    if options.get("static_groups") or table_in(options, "meta").get("static_groups"):
        return
    orders = {bool(options.get("desc_act")), *context.layer_overrides("desc_act")}
    if len(orders) > 1:
        raise UndecodableError("it has no g_idx, and the config gives some layers desc_act")
    if orders == {True}:
        raise MissingScaleError("it has no g_idx, which desc_act needs")


def _zero_points(zeros: Tensor, bits: int, outputs: int, context: QuantContext) -> Tensor:
    """Return the true zero points, as groups × outputs."""
    offset = _ZERO_POINT_OFFSETS.get(_stated_format(context))
    if offset is None:
        offset = _proven_offset(zeros, bits, outputs, context)
    if offset == 0:
        return derive.unpacked(zeros, bits, outputs)

    if bits == 3 or zeros.dtype.bits != 32:
        levels = 1 << bits
        plus_one = derive.constant(*range(1, levels), 0)
        return derive.unpacked(zeros, bits, outputs, plus_one)
    # Writers subtract from whole words, so a zero point of 0 has borrowed from its neighbour.
    one_in_each_code = sum(1 << shift for shift in range(0, 32, bits))
    words = derive.reinterpreted(zeros, _UINT32)
    words = derive.combined(words, Operation.ADD, one_in_each_code, dtype=_UINT32)
    return derive.unpacked(words, bits, outputs)


def _proven_offset(zeros: Tensor, bits: int, outputs: int, context: QuantContext) -> int:
    """Return the offset that only symmetric zero points show: all at the middle, or one below."""
    first_row = derive.narrowed(zeros, 0, 0, 1)
    codes = set(context.read(derive.unpacked(first_row, bits, outputs)) or ())
    middle = middle_code(bits)
    if codes in ({middle}, {middle - 1}) and _has_equal_rows(zeros, context):
        return middle - int(codes.pop())
    raise UndecodableError(
        "no config gives its GPTQ version, and its zero points fit either",
        "put its config.json or quantize_config.json beside it",
    )


def _has_equal_rows(zeros: Tensor, context: QuantContext) -> bool:
    rows, words = zeros.shape
    first_row = context.read(derive.narrowed(zeros, 0, 0, 1)) or []
    step = max(1, _WORDS_AT_ONCE // words)
    for start in range(0, rows, step):
        count = min(step, rows - start)
        if context.read(derive.narrowed(zeros, 0, start, count)) != first_row * count:
            return False
    return True


RECOGNISERS: dict[str, Recogniser] = {"qweight": recognise}
