"""MLX: codes packed along each row of a uint32 `weight`, with `scales` and `biases`."""

from ckptscope.core.dtypes import DTYPES
from ckptscope.core.errors import UndecodableError
from ckptscope.core.recipes import Operation
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.quantization.fp4 import with_global_scale
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.quantization.weight import (
    E2M1,
    QuantContext,
    Recogniser,
    along_rows,
    as_exponents,
    expect_shape,
    positive,
    refusal,
    required,
    scaled,
    table_in,
)

_FLOAT8 = DTYPES["float8_e4m3fn"]
_BITS_AND_GROUP = {"mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}
_PARTS = {"affine": "scales biases", "nvfp4": "scales global_scale"}
# `global_scale` is the largest weight, which the largest FP8 scale and FP4 code stand for.
_NVFP4_RANGE = 448 * 6


def recognise(stem: str, marked: Tensor, context: QuantContext) -> Quantized | None:
    packed = context.tensors.get(stem + "weight")
    if packed is None or packed.dtype != "uint32" or not packed.shape:
        return None
    stated = table_in(context.stated, stem.removesuffix(".")) or context.stated  # or its own
    mode = str(stated.get("mode") or "affine").lower()
    parts = context.find(stem, _PARTS.get(mode, "scales"))
    bits, group_size = _BITS_AND_GROUP.get(mode) or (
        positive(stated.get("bits")),
        positive(stated.get("group_size")),
    )
    bits = bits if bits and bits <= 8 else None

    def decoder() -> Tensor:
        scales = required(parts, "scales")
        if not (bits and group_size):
            raise UndecodableError("no config.json gives its bits", "put its config.json beside it")
        block = along_rows(packed.shape, group_size)
        if (mode == "affine") != (scales.dtype.bits > 8):
            raise refusal(f"MLX's {mode} mode with scales of {scales.dtype}")
        if mode == "affine":
            weight = scaled(derive.unpacked(packed, bits), scales, block)
            biases = expect_shape(required(parts, "biases"), derive.blocks_in(weight.shape, block))
            return derive.combined(weight, Operation.ADD, biases, block)
        codes = (
            derive.unpacked(packed, 4, table=E2M1)
            if bits == 4
            else derive.reinterpreted(packed, _FLOAT8)
        )
        scale = expect_shape(_as_numbers(scales, mode), derive.blocks_in(codes.shape, block))
        if "global_scale" in parts or stated.get("global_scale") is True:
            factor = derive.combined(
                required(parts, "global_scale"), Operation.DIVIDE, _NVFP4_RANGE
            )
            scale = with_global_scale(scale, Operation.MULTIPLY, factor)
        return scaled(codes, scale, block)

    scales = [_as_numbers(parts[key], mode) for key in ("scales", "global_scale") if key in parts]
    return Quantized(
        packed.name,
        f"MLX {mode.upper()}" if mode in _BITS_AND_GROUP else "MLX",
        bits,
        f"group size {group_size}" if group_size else None,
        packed,
        tuple(parts.values()),
        tuple(scales),
        8 * packed.bytes // bits if bits else None,
        decoder,
        family="MLX",
    )


def _as_numbers(scales: Tensor, mode: str) -> Tensor:
    return (
        derive.reinterpreted(scales, _FLOAT8)
        if mode == "nvfp4" and scales.dtype == "uint8"
        else as_exponents(scales)
    )


MARKS: dict[str, Recogniser] = dict.fromkeys(("scales", "biases"), recognise)
