"""GPTQ: `qweight` packs each output's codes down a column of int32 words."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from ckptscope.core.dtypes import DTYPES, Kind
from ckptscope.core.errors import UndecodableError
from ckptscope.core.recipes import Operation
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.quantization.layer_settings import input_group_size
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.quantization.weight import (
    MissingScaleError,
    QuantContext,
    Recogniser,
    expect_shape,
    grouping_of,
    refusal,
    refusing,
    required,
    scaled,
    scaled_by_index,
    table_in,
    wrong_shape,
)

_UINT32 = DTYPES["uint32"]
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
    if len(packed.shape) != 2 or packed.dtype.kind not in (Kind.INT, Kind.UINT):
        return None
    parts = context.find(stem, "scales qzeros g_idx")
    words, outputs = packed.shape
    bits = _bits(packed, parts, context)
    inputs = 8 * packed.dtype.block_bytes * words // bits if bits else None
    scales = parts.get("scales")
    layout = _stated_layout(context)
    grouping = None
    if scales and inputs:
        with suppress(UndecodableError):  # the decoder says why
            group_size = input_group_size(stem, inputs, scales, context)
            grouping = grouping_of((1, group_size), (outputs, inputs))

    @cache
    def decoder() -> Tensor:
        scales, zeros = required(parts, "scales"), required(parts, "qzeros")
        if not (bits and inputs):
            raise wrong_shape(zeros, "a whole number of bits for each output")
        if bits not in (2, 3, 4, 8):
            raise refusal(f"GPTQ with {bits} bits")
        indexes = parts.get("g_idx")
        if indexes and not indexes.elements:
            indexes = None
        if indexes and not context.method:
            group_size, count = 0, (*scales.shape, 1)[0]  # the indexes make the size needless
        else:
            group_size = input_group_size(stem, inputs, scales, context)
            count = -(-inputs // group_size)
        scale = derive.transposed(expect_shape(scales, (count, outputs)))
        zeros = expect_shape(
            zeros, (count, -(-outputs * bits // (8 * zeros.dtype.block_bytes or 1)))
        )
        if indexes is None and count > 1:
            _expect_inputs_in_order(context)
        offset = _ZERO_POINT_OFFSETS.get(layout)
        if offset is None:
            offset = _proven_offset(zeros, bits, outputs, context)
        zero_point = derive.transposed(_zero_points(zeros, bits, outputs, offset))
        codes = derive.unpacked(derive.transposed(packed), bits, inputs)
        if indexes:
            return scaled_by_index(codes, scale, indexes, group_size or None, zero_point)
        return scaled(codes, scale, (1, group_size), zero_point)

    other = _OTHER_LAYOUTS.get(layout)
    return Quantized(
        stem + "weight",
        f"GPTQ ({other})" if other else "GPTQ",
        bits,
        None if other else grouping,
        packed,
        tuple(parts.values()),
        (scales,) if scales else (),
        8 * packed.bytes // bits if bits else None,
        refusing(f"GPTQ in {other}'s layout") if other else decoder,
        family="GPTQ",
    )


def _stated_layout(context: QuantContext) -> str:
    """Return the format that the config gives, or nothing if it leaves that open."""
    stated = context.stated
    if stated.get("is_marlin_format"):
        return "marlin"
    if context.method == "auto-round":
        return str(stated.get("packing_format")).lower()
    if context.method == "gptq":
        return str(stated.get("format") or stated.get("checkpoint_format") or "gptq").lower()
    return ""


def _expect_inputs_in_order(context: QuantContext) -> None:
    """Raise if the groups follow the activations' order, which only `g_idx` records."""
    stated = context.stated
    if stated.get("static_groups") or table_in(stated, "meta").get("static_groups"):
        return
    orders = {bool(stated.get("desc_act")), *context.layers_values("desc_act")}
    if len(orders) > 1:
        raise UndecodableError("it has no g_idx, and the config gives some layers desc_act")
    if orders == {True}:
        raise MissingScaleError("it has no g_idx, which desc_act needs")


def _bits(packed: Tensor, parts: Mapping[str, Tensor], context: QuantContext) -> int | None:
    """Layers may differ, so the shapes come before the config."""
    words, outputs = packed.shape
    indexes, zeros = parts.get("g_idx"), parts.get("qzeros")
    candidates = [
        indexes and indexes.elements and 8 * packed.dtype.block_bytes * words / indexes.elements,
        zeros
        and zeros.shape
        and outputs
        and 8 * zeros.dtype.block_bytes * zeros.shape[-1] / outputs,
        context.stated.get("bits"),
    ]
    return next((int(bits) for bits in candidates if bits in (2, 3, 4, 5, 6, 7, 8)), None)


def _zero_points(zeros: Tensor, bits: int, outputs: int, offset: int) -> Tensor:
    if not offset:
        return derive.unpacked(zeros, bits, outputs)
    if 32 % bits or zeros.dtype.bits != 32:
        table = derive.constant(*((code + 1) % (1 << bits) for code in range(1 << bits)))
        return derive.unpacked(zeros, bits, outputs, table)
    # Writers subtract from whole words, so a zero point of 0 has borrowed from its neighbour.
    ones = ((1 << 32) - 1) // ((1 << bits) - 1)
    words = derive.combined(
        derive.reinterpreted(zeros, _UINT32), Operation.ADD, ones, dtype=_UINT32
    )
    return derive.unpacked(words, bits, outputs)


def _proven_offset(zeros: Tensor, bits: int, outputs: int, context: QuantContext) -> int:
    """Return the offset that only symmetric zero points show: all at the middle, or one below."""
    first_row = derive.narrowed(zeros, 0, 0, 1)
    codes = set(context.read(derive.unpacked(first_row, bits, outputs)) or ())
    middle = 1 << bits - 1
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


MARKS: dict[str, Recogniser] = {"qweight": recognise}
