"""MLX: codes packed along each row of a uint32 `weight`, with `scales` and `biases`."""

from ckptscope.model.dtypes import DTYPES
from ckptscope.model.errors import UndecodableError
from ckptscope.model.recipes import Operation
from ckptscope.model.tensors import Tensor
from ckptscope.model.words import clip
from ckptscope.semantics import derive
from ckptscope.semantics.quantization.records import Quantized
from ckptscope.semantics.quantization.weight import (
    E2M1,
    Recogniser,
    Surroundings,
    along_rows,
    as_exponents,
    expect_shape,
    positive,
    refusing,
    required,
    scaled,
    table_in,
)

_FLOAT8 = DTYPES["float8_e4m3fn"]
_BITS_AND_GROUP = {"mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}


def recognise(stem: str, marked: Tensor, around: Surroundings) -> Quantized | None:
    packed, parts = around.tensors.get(stem + "weight"), around.find(stem, "scales biases")
    if packed is None or packed.dtype != "uint32" or not packed.shape:
        return None
    model_wide = table_in(around.config, "quantization") or around.stated
    stated = table_in(model_wide, stem.removesuffix(".")) or model_wide  # a layer may have its own
    mode = str(stated.get("mode", "affine"))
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
        if mode == "affine":
            weight = scaled(derive.unpacked(packed, bits), scales, block)
            biases = expect_shape(required(parts, "biases"), derive.blocks_in(weight.shape, block))
            return derive.combined(weight, Operation.ADD, biases, block)
        if mode not in _BITS_AND_GROUP:
            return refusing(f"MLX's {clip(mode, 40)} mode")()
        codes = (
            derive.unpacked(packed, 4, table=E2M1)
            if bits == 4
            else derive.reinterpreted(packed, _FLOAT8)
        )
        return scaled(codes, _as_numbers(scales, mode), block)

    return Quantized(
        packed.name,
        f"MLX {mode.upper()}" if mode in _BITS_AND_GROUP else "MLX",
        bits,
        f"group size {group_size}" if group_size else None,
        packed,
        tuple(parts.values()),
        (_as_numbers(parts["scales"], mode),) if "scales" in parts else (),
        8 * packed.bytes // bits if bits else None,
        decoder,
    )


def _as_numbers(scales: Tensor, mode: str) -> Tensor:
    return (
        derive.reinterpreted(scales, _FLOAT8)
        if mode == "nvfp4" and scales.dtype == "uint8"
        else as_exponents(scales)
    )


MARKS: dict[str, Recogniser] = dict.fromkeys(("scales", "biases"), recognise)
