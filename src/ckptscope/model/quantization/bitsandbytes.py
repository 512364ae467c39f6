"""Decodes bitsandbytes: NF4 and FP4, which look each code up in a table, and its int8."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from math import prod
from typing import NamedTuple

from ckptscope.core.errors import UndecodableError
from ckptscope.core.formatting import shape_text, some_of
from ckptscope.core.limits import MAX_RANK
from ckptscope.core.recipes import Operation
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.quantization.context import QuantContext, Recogniser, positive
from ckptscope.model.quantization.decoding import (
    MissingScaleError,
    ceil_div,
    expect_shape,
    group_text,
    next_power_of_two,
    refusal,
    required,
    scaled,
)
from ckptscope.model.quantization.records import Quantized, present

# The suffix of each kind's state, and the kind.
_STATES = {".quant_state.bitsandbytes__nf4": "NF4", ".quant_state.bitsandbytes__fp4": "FP4"}
FOUR_BIT_PARTS = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", *_STATES)
_STATE_FIELDS = {
    "quant_type", "blocksize", "dtype", "shape", "nested_blocksize", "nested_dtype",
    "nested_offset",
}  # fmt: skip
_USUAL_BLOCK = 64
_INT8_RANGE = 127


class _State(NamedTuple):
    """The JSON that is stored, as bytes, beside each 4-bit weight.

    With double quantization the scales are codes too, and the nested fields describe those.
    """

    shape: Shape
    block: int
    nested_block: int | None
    nested_offset: float


def recognise_four_bits(stem: str, found: Tensor, context: QuantContext) -> Quantized | None:
    """Return the weight named `stem`, whose codes are one flat column of bytes."""
    packed = context.tensors.get(stem)
    if packed is None:
        return None
    parts = context.find(stem, FOUR_BIT_PARTS)
    parameters, block = _count_and_block(packed, parts, context)
    return Quantized(
        name=stem,
        scheme=f"bitsandbytes {_kind(parts, context)}",
        bits=4,
        grouping=group_text(block),
        packed=packed,
        companions=tuple(parts.values()),
        scales=_scales(parts),
        parameters=parameters,
        decoder=partial(_decode_four_bits, packed, parts, context),
        family="bitsandbytes",
    )


def _kind(parts: Mapping[str, Tensor], context: QuantContext) -> str:
    for suffix, kind in _STATES.items():
        if suffix in parts:
            return kind
    if stated := context.options.get("bnb_4bit_quant_type"):
        return str(stated).upper()
    return "4-bit"


def _count_and_block(
    packed: Tensor, parts: Mapping[str, Tensor], context: QuantContext
) -> tuple[int, int | None]:
    """Return the number of weights and the block size. The usual shapes save reading the state."""
    count = 2 * packed.bytes
    absmax = parts.get(".absmax")
    if absmax is None:
        return count, None
    if _USUAL_BLOCK * absmax.elements != count:
        with suppress(UndecodableError):  # the decoder says why
            state = _read_state(packed, parts, context)
            return prod(state.shape), state.block
    if not absmax.elements:
        return count, None
    return count, next_power_of_two(ceil_div(count, absmax.elements))


def _scales(parts: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    """Return the companion that holds scales as numbers, and must not be all zero."""
    absmax = parts.get(".absmax")
    nested = parts.get(".nested_absmax")
    if nested is None:
        return present(absmax)
    if absmax is None or absmax.elements <= 1:  # a lone block has a nested scale of 0
        return ()
    return (nested,)


def _decode_four_bits(packed: Tensor, parts: Mapping[str, Tensor], context: QuantContext) -> Tensor:
    state = _read_state(packed, parts, context)
    count = prod(state.shape)
    scale = expect_shape(required(parts, ".absmax"), (ceil_div(count, state.block),))
    if bool(state.nested_block) != (scale.dtype == "uint8"):
        raise MissingScaleError("its absmax and its quant_state disagree on double quantization")
    if state.nested_block:
        nested_table = expect_shape(required(parts, ".nested_quant_map"), (256,))
        scale = derive.unpacked(scale, 8, table=nested_table)
        scale = scaled(scale, required(parts, ".nested_absmax"), (state.nested_block,))
        scale = derive.combined(scale, Operation.ADD, state.nested_offset)

    table = expect_shape(required(parts, ".quant_map"), (16,))
    flat = derive.reshaped(packed, packed.elements)
    codes = derive.unpacked(flat, 4, count, table, high_first=True)
    return derive.reshaped(scaled(codes, scale, (state.block,)), *state.shape)


def _read_state(packed: Tensor, parts: Mapping[str, Tensor], context: QuantContext) -> _State:
    tensor = next((parts[suffix] for suffix in _STATES if suffix in parts), None)
    if tensor is None:
        raise MissingScaleError("it has no quant_state, which gives its shape")
    unreadable = MissingScaleError("its quant_state can't be read")
    try:
        fields = json.loads(bytes(map(int, context.read(tensor) or ())))
        state = _State(
            shape=tuple(fields["shape"]),
            block=fields["blocksize"],
            nested_block=fields.get("nested_blocksize"),
            nested_offset=float(fields.get("nested_offset", 0)),
        )
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise unreadable from None
    sizes = (*state.shape, state.block, state.nested_block or 1)
    if len(state.shape) > MAX_RANK or not all(map(positive, sizes)):
        raise unreadable

    if unknown := sorted(fields.keys() - _STATE_FIELDS):
        raise refusal(f"a quant_state that has {some_of(unknown)}")
    codes = 2 * packed.bytes
    if prod(state.shape) not in (codes - 1, codes):  # an odd count is padded by one
        raise MissingScaleError(
            f"its quant_state gives the shape {shape_text(state.shape)}, for {codes:,} weights"
        )
    return state


def recognise_int8(stem: str, found: Tensor, context: QuantContext) -> Quantized | None:
    """Return a module's LLM.int8() weight, whose `SCB` has the largest value of each row."""
    packed = context.tensors.get(stem + "weight")
    if packed is None or packed.dtype != "int8" or len(packed.shape) != 2:
        return None
    parts = context.find(stem, ("SCB", "weight_format"))
    return Quantized(
        name=packed.name,
        scheme="bitsandbytes int8",
        bits=8,
        grouping="per channel",
        packed=packed,
        companions=tuple(parts.values()),
        scales=present(parts.get("SCB")),
        parameters=packed.elements,
        decoder=partial(_decode_int8, packed, parts, context),
        family="bitsandbytes",
    )


def _decode_int8(packed: Tensor, parts: Mapping[str, Tensor], context: QuantContext) -> Tensor:
    if "weight_format" in parts and any(context.read(parts["weight_format"]) or ()):
        raise refusal("bitsandbytes' int8 in a GPU's tiled order")
    by_row = scaled(packed, required(parts, "SCB"), (1, packed.shape[1]))
    return derive.combined(by_row, Operation.MULTIPLY, 1 / _INT8_RANGE)


RECOGNISERS: dict[str, Recogniser] = {
    **dict.fromkeys((".absmax", *_STATES), recognise_four_bits),
    **dict.fromkeys(("SCB", "weight_format"), recognise_int8),
}
