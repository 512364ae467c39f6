"""Decodes MLX's weights: codes packed along each row of a uint32 `weight`, with `scales`."""

from collections.abc import Mapping
from functools import partial

from ckptscope.core.dtypes import DTYPES
from ckptscope.core.errors import UndecodableError
from ckptscope.core.recipes import Operation
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.quantization.context import QuantContext, Recogniser
from ckptscope.model.quantization.decoding import (
    E2M1,
    NEEDS_CONFIG,
    along_rows,
    as_exponents,
    codes_in,
    expect_shape,
    group_text,
    refusal,
    required,
    scaled,
    wrong_shape,
)
from ckptscope.model.quantization.fp4 import with_global_scale
from ckptscope.model.quantization.mlx_packing import AFFINE, Packing, packing_of
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.quantization.statement import table_in
from ckptscope.model.quantization.undecoded import undecoded

_FLOAT8 = DTYPES["float8_e4m3fn"]
_SCHEMES = {"mxfp4": "MLX MXFP4", "mxfp8": "MLX MXFP8", "nvfp4": "MLX NVFP4"}
_PARTS = {AFFINE: ("scales", "biases"), "nvfp4": ("scales", "global_scale")}
# `global_scale` is the largest weight, which the largest FP8 scale and FP4 code stand for.
_NVFP4_RANGE = 448 * 6


def recognise(stem: str, found: Tensor, context: QuantContext) -> Quantized | None:
    """Return the weight that a module's `scales` or `biases` belong to, if it is MLX's."""
    packed = context.tensors.get(stem + "weight")
    if packed is None or packed.dtype != "uint32" or not packed.shape:
        return None
    try:
        packing = packing_of(stem, context)
    except UndecodableError as doubt:
        return _of_unknown_packing(stem, packed, doubt, context)
    parts = context.find(stem, _PARTS.get(packing.mode, ("scales",)))
    stated = table_in(context.options, stem.removesuffix(".")) or context.options
    needs_global_scale = stated.get("global_scale") is True and packing.mode == "nvfp4"

    multipliers = [parts[key] for key in ("scales", "global_scale") if key in parts]
    return Quantized(
        name=packed.name,
        scheme=_SCHEMES.get(packing.mode, "MLX"),
        bits=packing.bits,
        grouping=group_text(packing.group_size),
        packed=packed,
        companions=tuple(parts.values()),
        scales=tuple(_as_numbers(scale, packing.mode) for scale in multipliers),
        parameters=codes_in(packed, packing.bits),
        decoder=partial(_decode, packed, parts, packing, needs_global_scale),
        family="MLX",
    )


def _of_unknown_packing(
    stem: str, packed: Tensor, doubt: UndecodableError, context: QuantContext
) -> Quantized:
    """Return a weight that is refused, and that fails if no packing could make it sound."""
    parts = context.find(stem, ("scales", "biases", "global_scale"))
    scales = parts["scales"]
    is_affine = scales.dtype != "uint8"

    def decoder() -> Tensor:
        if is_affine:
            expect_shape(required(parts, "biases"), scales.shape)
        raise doubt

    weight = undecoded(packed.name, "MLX", None, packed, parts.values())
    if is_affine:  # only the mode says what numbers a scale's byte stands for
        weight = weight._replace(scales=(scales,))
    return weight._replace(decoder=decoder, family="MLX")


def _decode(
    packed: Tensor, parts: Mapping[str, Tensor], packing: Packing, needs_global_scale: bool
) -> Tensor:
    scales = required(parts, "scales")
    mode, bits, group_size = packing
    if not (bits and group_size):
        raise UndecodableError("no config.json gives its bits", NEEDS_CONFIG)
    if bits == 1:
        raise refusal("MLX with 1 bit")
    if 32 * packed.shape[-1] % (bits * group_size):
        raise wrong_shape(packed, f"one of whole groups of {group_size} codes of {bits} bits")
    groups = 32 * packed.shape[-1] // (bits * group_size)
    scales = expect_shape(scales, (*packed.shape[:-1], groups))
    if (mode == AFFINE) != (scales.dtype.bits > 8):
        raise refusal(f"MLX's {mode} mode with scales of {scales.dtype}")
    block = along_rows(packed.shape, group_size)

    if mode == AFFINE:
        weight = scaled(derive.unpacked(packed, bits), scales, block)
        biases = expect_shape(required(parts, "biases"), scales.shape)
        return derive.combined(weight, Operation.ADD, biases, block)

    if bits == 4:
        codes = derive.unpacked(packed, 4, table=E2M1)
    else:
        codes = derive.reinterpreted(packed, _FLOAT8)
    scale = _as_numbers(scales, mode)
    if needs_global_scale or "global_scale" in parts:
        factor = derive.combined(required(parts, "global_scale"), Operation.DIVIDE, _NVFP4_RANGE)
        scale = with_global_scale(scale, Operation.MULTIPLY, factor)
    return scaled(codes, scale, block)


def _as_numbers(scales: Tensor, mode: str) -> Tensor:
    """Return scales that are stored as bytes in the type that those bytes have."""
    if mode == "nvfp4" and scales.dtype == "uint8":
        return derive.reinterpreted(scales, _FLOAT8)
    return as_exponents(scales)


RECOGNISERS: dict[str, Recogniser] = dict.fromkeys(("scales", "biases"), recognise)
