"""bitsandbytes: NF4 and FP4, which look each code up in a table, and its int8."""

import json
from collections.abc import Mapping
from contextlib import suppress
from math import prod
from typing import NamedTuple

from ckptscope.core.errors import UndecodableError
from ckptscope.core.formatting import shape_text, some_of
from ckptscope.core.limits import MAX_RANK
from ckptscope.core.recipes import Operation
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.quantization.weight import (
    MissingScaleError,
    QuantContext,
    Recogniser,
    expect_shape,
    positive,
    refusal,
    required,
    scaled,
)

_STATES = {".quant_state.bitsandbytes__nf4": "NF4", ".quant_state.bitsandbytes__fp4": "FP4"}
_PARTS = " ".join([".absmax .quant_map .nested_absmax .nested_quant_map", *_STATES])
_STATE_FIELDS = {
    "quant_type", "blocksize", "dtype", "shape", "nested_blocksize", "nested_dtype",
    "nested_offset",
}  # fmt: skip
_USUAL_BLOCK = 64
_INT8_RANGE = 127


class _State(NamedTuple):
    """The JSON that is stored, as bytes, beside each 4-bit weight."""

    shape: Shape
    block: int
    nested_block: int | None
    nested_offset: float


def recognise_four_bits(stem: str, marked: Tensor, context: QuantContext) -> Quantized | None:
    packed, parts = context.tensors.get(stem), context.find(stem, _PARTS)
    if packed is None:
        return None
    state_key = next((key for key in _STATES if key in parts), None)
    stated_kind = (
        str(context.stated.get("bnb_4bit_quant_type", "4-bit")).upper().replace("BIT", "bit")
    )
    absmax, count = parts.get(".absmax"), 2 * packed.bytes
    block = absmax and absmax.elements and 1 << (-(-count // absmax.elements) - 1).bit_length()

    def state() -> _State:
        if state_key is None:
            raise MissingScaleError("it has no quant_state, which gives its shape")
        return _read_state(parts[state_key], count, context)

    def decoder() -> Tensor:
        shape, block, nested_block, nested_offset = state()
        scale = expect_shape(required(parts, ".absmax"), (-(-prod(shape) // block),))
        if bool(nested_block) != (scale.dtype == "uint8"):
            raise MissingScaleError(
                "its absmax and its quant_state disagree on double quantization"
            )
        if nested_block:
            nested_table = expect_shape(required(parts, ".nested_quant_map"), (256,))
            scale = derive.unpacked(scale, 8, table=nested_table)
            scale = scaled(scale, required(parts, ".nested_absmax"), (nested_block,))
            scale = derive.combined(scale, Operation.ADD, nested_offset)
        flat = derive.reshaped(packed, packed.elements)
        table = expect_shape(required(parts, ".quant_map"), (16,))
        codes = derive.unpacked(flat, 4, prod(shape), table, high_first=True)
        return derive.reshaped(scaled(codes, scale, (block,)), *shape)

    if absmax and _USUAL_BLOCK * absmax.elements != count:  # an odd count is padded by one
        with suppress(UndecodableError):
            count, block = prod(state().shape), state().block
    return Quantized(
        stem,
        f"bitsandbytes {_STATES[state_key] if state_key else stated_kind}",
        4,
        f"group size {block}" if block else None,
        packed,
        tuple(parts.values()),
        _scales(parts),
        count,
        decoder,
        family="bitsandbytes",
    )


def _scales(parts: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    """With double quantization `absmax` holds codes, and a lone block has a nested scale of 0."""
    absmax = parts.get(".absmax")
    scales = parts.get(".nested_absmax", absmax)
    return (scales,) if scales and absmax and (scales is absmax or absmax.elements > 1) else ()


def _read_state(tensor: Tensor, most: int, context: QuantContext) -> _State:
    try:
        fields = json.loads(bytes(map(int, context.read(tensor) or ())))
        state = _State(
            tuple(fields["shape"]),
            fields["blocksize"],
            fields.get("nested_blocksize"),
            float(fields.get("nested_offset", 0)),
        )
        if (
            not all(map(positive, (*state.shape, state.block, state.nested_block or 1)))
            or len(state.shape) > MAX_RANK
        ):
            raise ValueError
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise MissingScaleError("its quant_state can't be read") from None
    if unknown := sorted(fields.keys() - _STATE_FIELDS):
        raise refusal(f"a quant_state that has {some_of(unknown)}")
    if prod(state.shape) not in (most - 1, most):
        raise MissingScaleError(
            f"its quant_state gives the shape {shape_text(state.shape)}, for {most:,} weights"
        )
    return state


def recognise_int8(stem: str, marked: Tensor, context: QuantContext) -> Quantized | None:
    packed, parts = context.tensors.get(stem + "weight"), context.find(stem, "SCB weight_format")
    if packed is None or packed.dtype != "int8" or len(packed.shape) != 2:
        return None

    def decoder() -> Tensor:
        if "weight_format" in parts and any(context.read(parts["weight_format"]) or ()):
            raise refusal("bitsandbytes' int8 in a GPU's tiled order")
        by_row = scaled(packed, required(parts, "SCB"), (1, packed.shape[1]))
        return derive.combined(by_row, Operation.MULTIPLY, 1 / _INT8_RANGE)

    scales = tuple(context.find(stem, "SCB").values())
    return Quantized(
        packed.name,
        "bitsandbytes int8",
        8,
        "per channel",
        packed,
        tuple(parts.values()),
        scales,
        packed.elements,
        decoder,
        family="bitsandbytes",
    )


MARKS: dict[str, Recogniser] = {
    **dict.fromkeys((".absmax", *_STATES), recognise_four_bits),
    **dict.fromkeys(("SCB", "weight_format"), recognise_int8),
}
