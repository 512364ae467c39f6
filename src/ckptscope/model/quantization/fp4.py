"""Decodes four-bit floats: NVFP4 has an FP8 scale for each 16, and MXFP4 an exponent for 32."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from ckptscope.core.recipes import Operation
from ckptscope.core.shapes import permutation
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.quantization.compressed_tensors import ACTIVATION_PARTS
from ckptscope.model.quantization.context import QuantContext, Recogniser
from ckptscope.model.quantization.decoding import (
    E2M1,
    along_rows,
    as_exponents,
    expect_shape,
    group_text,
    in_each_matrix,
    refusal,
    required,
    scaled,
)
from ckptscope.model.quantization.layer_settings import (
    LayerSettings,
    compressed_tensors_settings,
    modelopt_settings,
)
from ckptscope.model.quantization.records import Quantized

_NVFP4 = "NVFP4"
_MXFP4 = "MXFP4"
_GROUP_SIZES = {_NVFP4: 16, _MXFP4: 32}
_MXFP4_GROUP_BYTES = 16
_MODELOPT_SCALES = ("weight_scale", "weight_scale_2")
_COMPRESSED_SCALES = {_NVFP4: ("weight_scale", "weight_global_scale"), _MXFP4: ("weight_scale",)}


def recognise_modelopt(stem: str, found: Tensor, context: QuantContext) -> Quantized | None:
    """Return a module's NVFP4 weight as NVIDIA and ComfyUI store it, with a `weight_scale_2`."""
    packed = context.tensors.get(stem + "weight")
    if packed is None or packed.dtype != "uint8" or not packed.shape:
        return None
    parts = context.find(stem, (*_MODELOPT_SCALES, "input_scale", "comfy_quant"))
    scale = parts.get("weight_scale")
    has_fp8_scale = scale is not None and scale.dtype == "float8_e4m3fn"
    if not has_fp8_scale and "weight_scale_2" not in parts:
        return None
    return _weight(
        name=packed.name,
        scheme=_NVFP4,
        family="ModelOpt NVFP4",
        packed=packed,
        parts=parts,
        scales=context.find(stem, _MODELOPT_SCALES).values(),
        decoder=partial(_decode_modelopt, stem, packed, parts, context),
    )


def _decode_modelopt(
    stem: str, packed: Tensor, parts: Mapping[str, Tensor], context: QuantContext
) -> Tensor:
    group_size = modelopt_settings(stem, context).get("group_size")
    if group_size is None and _has_groups_of(32, packed, parts.get("weight_scale")):
        group_size = 32  # as ModelOpt's W4A8 has
    if group_size not in (None, _GROUP_SIZES[_NVFP4]):
        raise refusal("NVFP4 in groups of other than 16")
    return _nvfp4(packed, parts, Operation.MULTIPLY, "weight_scale_2")


def _has_groups_of(size: int, packed: Tensor, scale: Tensor | None) -> bool:
    return scale is not None and 2 * packed.elements == size * scale.elements


def recognise_compressed_tensors(
    stem: str, packed: Tensor, context: QuantContext
) -> Quantized | None:
    """Return the NVFP4 or MXFP4 weight that a `weight_packed` of bytes holds."""
    if packed.dtype != "uint8" or not packed.shape:
        return None
    settings = compressed_tensors_settings(stem, context)
    if settings.get("num_bits", 4) != 4 or settings.get("type", "float") != "float":
        return None
    scale = context.tensors.get(stem + "weight_scale")
    scheme = _compressed_scheme(scale, settings)
    is_unstated_mx = scheme == _MXFP4 and not settings
    if is_unstated_mx and not _has_groups_of(_GROUP_SIZES[_MXFP4], packed, scale):
        return None  # its codes have another width, as MXFP6's do

    scale_names = _COMPRESSED_SCALES[scheme]
    parts = context.find(stem, (*scale_names, "weight_shape", *ACTIVATION_PARTS))
    return _weight(
        name=stem + "weight",
        scheme=scheme,
        family="packed floats",
        packed=packed,
        parts=parts,
        scales=map(as_exponents, context.find(stem, scale_names).values()),
        decoder=partial(_decode_compressed_tensors, scheme, packed, parts, settings),
    )


def _compressed_scheme(scale: Tensor | None, settings: LayerSettings) -> str:
    """Tell the two schemes apart by the type of the scales, or by the config if they are lost."""
    if scale:
        is_mx = scale.dtype.bits == 8 and scale.dtype != "float8_e4m3fn"
    else:
        is_mx = settings.get("group_size") == _GROUP_SIZES[_MXFP4]
    if is_mx:
        return _MXFP4
    return _NVFP4


def _decode_compressed_tensors(
    scheme: str, packed: Tensor, parts: Mapping[str, Tensor], settings: LayerSettings
) -> Tensor:
    group_size = _GROUP_SIZES[scheme]
    if settings.get("group_size", group_size) != group_size:
        raise refusal(f"this FP4 in groups of other than {group_size}")
    if scheme == _MXFP4:
        return _mxfp4(packed, required(parts, "weight_scale"))
    return _nvfp4(packed, parts, Operation.DIVIDE, "weight_global_scale")


def recognise_gpt_oss(stem: str, blocks: Tensor, context: QuantContext) -> Quantized | None:
    """Return the weight in `NAME_blocks` and `NAME_scales`, or with dots as OpenAI names them."""
    has_whole_groups = len(blocks.shape) >= 2 and blocks.shape[-1] == _MXFP4_GROUP_BYTES
    if blocks.dtype != "uint8" or not has_whole_groups or not stem.endswith(("_", ".")):
        return None
    parts = context.find(stem, ("scales",))
    return _weight(
        name=stem[:-1],
        scheme=_MXFP4,
        family="MXFP4 blocks",
        packed=blocks,
        parts=parts,
        scales=map(as_exponents, parts.values()),
        decoder=partial(_decode_gpt_oss, stem, blocks, parts),
    )


def _decode_gpt_oss(stem: str, blocks: Tensor, parts: Mapping[str, Tensor]) -> Tensor:
    *rows, groups, _ = blocks.shape
    packed = derive.reshaped(blocks, *rows, groups * _MXFP4_GROUP_BYTES)
    weight = _mxfp4(packed, required(parts, "scales"))
    if stem.endswith("_") and len(rows) == 2:  # transformers keeps experts as inputs × outputs
        return derive.rearranged(weight, permutation(weight.shape, (0, 2, 1)))
    return weight


def _weight(
    *,
    name: str,
    scheme: str,
    family: str,
    packed: Tensor,
    parts: Mapping[str, Tensor],
    scales: Iterable[Tensor],
    decoder: Callable[[], Tensor],
) -> Quantized:
    return Quantized(
        name=name,
        scheme=scheme,
        bits=4,
        grouping=group_text(_GROUP_SIZES[scheme]),
        packed=packed,
        companions=tuple(parts.values()),
        scales=tuple(scales),
        parameters=2 * packed.elements,
        decoder=decoder,
        family=family,
    )


def _nvfp4(
    packed: Tensor, parts: Mapping[str, Tensor], operation: Operation, global_scale: str
) -> Tensor:
    """Decode NVFP4. The part named `global_scale` multiplies or divides the blocks' scales."""
    codes = derive.unpacked(packed, 4, table=E2M1)
    block = along_rows(codes.shape, _GROUP_SIZES[_NVFP4])
    scale = expect_shape(required(parts, "weight_scale"), derive.blocks_in(codes.shape, block))
    scale = with_global_scale(scale, operation, required(parts, global_scale))
    return scaled(codes, scale, block)


def with_global_scale(scale: Tensor, operation: Operation, factor: Tensor) -> Tensor:
    """Return NVFP4's block scales, with the tensor's or each expert's own scale applied."""
    block = scale.shape
    if factor.elements != 1 and len(scale.shape) > 2:
        block = in_each_matrix(scale.shape, *scale.shape[-2:])
    factor = expect_shape(factor, derive.blocks_in(scale.shape, block))
    return derive.combined(scale, operation, factor, block)


def _mxfp4(packed: Tensor, scale: Tensor) -> Tensor:
    codes = derive.unpacked(packed, 4, table=E2M1)
    return scaled(codes, as_exponents(scale), along_rows(codes.shape, _GROUP_SIZES[_MXFP4]))


RECOGNISERS: dict[str, Recogniser] = {
    **dict.fromkeys(_MODELOPT_SCALES, recognise_modelopt),
    "weight_packed": recognise_compressed_tensors,
    "blocks": recognise_gpt_oss,
}
