"""Four-bit floats: NVFP4 has an FP8 scale for each 16, and MXFP4 an exponent for each 32."""

from collections.abc import Callable, Mapping

from ckptscope.core.recipes import Operation
from ckptscope.core.shapes import permutation
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.quantization import compressed_tensors, layer_settings
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.quantization.weight import (
    E2M1,
    QuantContext,
    Recogniser,
    along_rows,
    as_exponents,
    expect_shape,
    per_matrix,
    refusal,
    required,
    scaled,
)

_NVFP4_GROUP, _MXFP4_GROUP = 16, 32


def recognise_modelopt(stem: str, marked: Tensor, context: QuantContext) -> Quantized | None:
    """NVIDIA's and ComfyUI's NVFP4, whose second scale is for the whole tensor."""
    packed, parts = (
        context.tensors.get(stem + "weight"),
        context.find(stem, "weight_scale weight_scale_2 input_scale comfy_quant"),
    )
    scale = parts.get("weight_scale")
    is_nvfp4 = "weight_scale_2" in parts or (scale and scale.dtype == "float8_e4m3fn")
    if packed is None or packed.dtype != "uint8" or not packed.shape or not is_nvfp4:
        return None

    def decoder() -> Tensor:
        group_size = layer_settings.modelopt_settings(stem, context).get("group_size")
        if group_size is None and scale and packed.elements == _NVFP4_GROUP * scale.elements:
            group_size = 2 * _NVFP4_GROUP  # as ModelOpt's W4A8 has
        if group_size not in (None, _NVFP4_GROUP):
            raise refusal("NVFP4 in groups of other than 16")
        return _nvfp4(packed, parts, "weight_scale_2", Operation.MULTIPLY)

    scales = tuple(context.find(stem, "weight_scale weight_scale_2").values())
    return _weight(packed.name, "NVFP4", "ModelOpt NVFP4", packed, parts, scales, decoder)


def recognise_compressed_tensors(
    stem: str, packed: Tensor, context: QuantContext
) -> Quantized | None:
    """Here the tensor's own scale divides."""
    stated = layer_settings.compressed_tensors_settings(stem, context)
    scale = context.tensors.get(stem + "weight_scale")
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

    scale_names = "weight_scale" if is_mx else "weight_scale weight_global_scale"
    parts = context.find(stem, f"{scale_names} weight_shape {compressed_tensors.ACTIVATION_PARTS}")

    def decoder() -> Tensor:
        usual_size = _MXFP4_GROUP if is_mx else _NVFP4_GROUP
        if stated.get("group_size", usual_size) != usual_size:
            raise refusal(f"this FP4 in groups of other than {usual_size}")
        if is_mx:
            return _mxfp4(packed, required(parts, "weight_scale"))
        return _nvfp4(packed, parts, "weight_global_scale", Operation.DIVIDE)

    scales = tuple(map(as_exponents, context.find(stem, scale_names).values()))
    scheme = "MXFP4" if is_mx else "NVFP4"
    return _weight(stem + "weight", scheme, "packed floats", packed, parts, scales, decoder)


def recognise_gpt_oss(stem: str, blocks: Tensor, context: QuantContext) -> Quantized | None:
    """`NAME_blocks` with `NAME_scales`; in the original release, with a dot for the underscore."""
    if (
        blocks.dtype != "uint8"
        or len(blocks.shape) < 2
        or blocks.shape[-1] != 16
        or stem[-1:] not in ("_", ".")
    ):
        return None
    parts = context.find(stem, "scales")

    def decoder() -> Tensor:
        *rows, groups, _ = blocks.shape
        weight = _mxfp4(derive.reshaped(blocks, *rows, 16 * groups), required(parts, "scales"))
        is_turned = stem.endswith("_") and len(rows) == 2  # transformers keeps experts as in × out
        return (
            derive.rearranged(weight, permutation(weight.shape, (0, 2, 1))) if is_turned else weight
        )

    return _weight(
        stem[:-1],
        "MXFP4",
        "MXFP4 blocks",
        blocks,
        parts,
        tuple(map(as_exponents, parts.values())),
        decoder,
    )


def _weight(
    name: str,
    scheme: str,
    family: str,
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
        family=family,
    )


def _nvfp4(
    packed: Tensor, parts: Mapping[str, Tensor], second: str, operation: Operation
) -> Tensor:
    codes = derive.unpacked(packed, 4, table=E2M1)
    block = along_rows(codes.shape, _NVFP4_GROUP)
    scale = expect_shape(required(parts, "weight_scale"), derive.blocks_in(codes.shape, block))
    return scaled(codes, with_global_scale(scale, operation, required(parts, second)), block)


def with_global_scale(scale: Tensor, operation: Operation, factor: Tensor) -> Tensor:
    """Return NVFP4's block scales, with the tensor's or each expert's own scale applied."""
    block = per_matrix(scale.shape, factor)
    factor = expect_shape(factor, derive.blocks_in(scale.shape, block))
    return derive.combined(scale, operation, factor, block)


def _mxfp4(packed: Tensor, scale: Tensor) -> Tensor:
    codes = derive.unpacked(packed, 4, table=E2M1)
    return scaled(codes, as_exponents(scale), along_rows(codes.shape, _MXFP4_GROUP))


MARKS: dict[str, Recogniser] = {
    **dict.fromkeys(("weight_scale", "weight_scale_2"), recognise_modelopt),
    "weight_packed": recognise_compressed_tensors,
    "blocks": recognise_gpt_oss,
}
