"""Four-bit floats: NVFP4 has an FP8 scale for each 16, and MXFP4 an exponent for each 32."""

from collections.abc import Callable, Mapping

from ckptscope.model.layout import permutation
from ckptscope.model.recipes import Operation
from ckptscope.model.tensors import Tensor
from ckptscope.semantics import derive
from ckptscope.semantics.quantization import compressed_tensors
from ckptscope.semantics.quantization.records import Quantized
from ckptscope.semantics.quantization.weight import (
    E2M1,
    Recogniser,
    Surroundings,
    along_rows,
    as_exponents,
    expect_shape,
    refusing,
    required,
    scaled,
)

_NVFP4_GROUP, _MXFP4_GROUP = 16, 32


def recognise_modelopt(stem: str, marked: Tensor, around: Surroundings) -> Quantized | None:
    """NVIDIA's and ComfyUI's NVFP4, whose second scale is for the whole tensor."""
    packed, parts = (
        around.tensors.get(stem + "weight"),
        around.find(stem, "weight_scale weight_scale_2 input_scale comfy_quant"),
    )
    scale = parts.get("weight_scale")
    is_nvfp4 = "weight_scale_2" in parts or (scale and scale.dtype == "float8_e4m3fn")
    if packed is None or packed.dtype != "uint8" or not packed.shape or not is_nvfp4:
        return None

    def decoder() -> Tensor:
        if "comfy_quant" in parts or stem + "pre_quant_scale" in around.tensors:
            return refusing("NVFP4 whose scales are tiled, or that was smoothed first")()
        return _nvfp4(packed, parts, "weight_scale_2", Operation.MULTIPLY)

    scales = tuple(around.find(stem, "weight_scale weight_scale_2").values())
    return _weight(packed.name, "NVFP4", packed, parts, scales, decoder)


def recognise_compressed_tensors(
    stem: str, packed: Tensor, around: Surroundings
) -> Quantized | None:
    """Here the tensor's own scale divides."""
    parts, stated = (
        around.find(stem, compressed_tensors.PARTS),
        compressed_tensors.stated_weights(stem, around),
    )
    scale = parts.get("weight_scale")
    is_mx = (
        scale.dtype.bits == 8 and scale.dtype != "float8_e4m3fn"
        if scale
        else stated.get("group_size") == _MXFP4_GROUP
    )
    has_other_width = (
        is_mx and scale and 2 * packed.elements != _MXFP4_GROUP * scale.elements and not stated
    )
    is_float4 = (stated.get("num_bits", 4), stated.get("type", "float")) == (4, "float")
    if packed.dtype != "uint8" or not packed.shape or has_other_width or not is_float4:
        return None

    def decoder() -> Tensor:
        if around.stated.get("transform_config"):
            return refusing("weights that were transformed before they were quantized")()
        if is_mx:
            return _mxfp4(packed, required(parts, "weight_scale"))
        return _nvfp4(packed, parts, "weight_global_scale", Operation.DIVIDE)

    scales = tuple(
        map(as_exponents, around.find(stem, "weight_scale weight_global_scale").values())
    )
    return _weight(stem + "weight", "MXFP4" if is_mx else "NVFP4", packed, parts, scales, decoder)


def recognise_gpt_oss(stem: str, blocks: Tensor, around: Surroundings) -> Quantized | None:
    """`NAME_blocks` with `NAME_scales`; in the original release, with a dot for the underscore."""
    if (
        blocks.dtype != "uint8"
        or len(blocks.shape) < 2
        or blocks.shape[-1] != 16
        or stem[-1:] not in ("_", ".")
    ):
        return None
    parts = around.find(stem, "scales")

    def decoder() -> Tensor:
        *rows, groups, _ = blocks.shape
        weight = _mxfp4(derive.reshaped(blocks, *rows, 16 * groups), required(parts, "scales"))
        is_turned = stem.endswith("_") and len(rows) == 2  # transformers keeps experts as in × out
        return (
            derive.rearranged(weight, permutation(weight.shape, (0, 2, 1))) if is_turned else weight
        )

    return _weight(
        stem[:-1], "MXFP4", blocks, parts, tuple(map(as_exponents, parts.values())), decoder
    )


def _weight(
    name: str,
    scheme: str,
    packed: Tensor,
    parts: Mapping[str, Tensor],
    scales: tuple[Tensor, ...],
    decoder: Callable[[], Tensor],
) -> Quantized:
    grouping = f"group size {_MXFP4_GROUP if scheme == 'MXFP4' else _NVFP4_GROUP}"
    return Quantized(
        name,
        scheme,
        4,
        grouping,
        packed,
        tuple(parts.values()),
        scales,
        2 * packed.elements,
        decoder,
    )


def _nvfp4(
    packed: Tensor, parts: Mapping[str, Tensor], second: str, operation: Operation
) -> Tensor:
    codes = derive.unpacked(packed, 4, table=E2M1)
    block = along_rows(codes.shape, _NVFP4_GROUP)
    scale = expect_shape(required(parts, "weight_scale"), derive.blocks_in(codes.shape, block))
    return scaled(
        codes, derive.combined(scale, operation, expect_shape(required(parts, second), ())), block
    )


def _mxfp4(packed: Tensor, scale: Tensor) -> Tensor:
    codes = derive.unpacked(packed, 4, table=E2M1)
    return scaled(codes, as_exponents(scale), along_rows(codes.shape, _MXFP4_GROUP))


MARKS: dict[str, Recogniser] = {
    **dict.fromkeys(("weight_scale", "weight_scale_2"), recognise_modelopt),
    "weight_packed": recognise_compressed_tensors,
    "blocks": recognise_gpt_oss,
}
