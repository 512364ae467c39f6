"""Finds the quantized weights that no scheme recognises: damaged ones, and unknown layouts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter

from ckptscope.core.dtypes import Kind
from ckptscope.core.tensors import Tensor
from ckptscope.model.quantization import bitsandbytes, comfyui, eight_bit, mlx
from ckptscope.model.quantization.config_files import may_hold_codes
from ckptscope.model.quantization.context import QuantContext
from ckptscope.model.quantization.decoding import MissingScaleError
from ckptscope.model.quantization.modules import Modules, module_of
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.quantization.statement import UNKNOWN_SCHEME
from ckptscope.model.quantization.undecoded import undecoded
from ckptscope.model.roles import looks_like_buffer

_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
# What schemes keep beside a module's weight.
_COMPANIONS = (
    *_WEIGHT_SCALES, "weight_scale_2", "weight_global_scale", "weight_zero_point", "weight_shape",
    "weight_g_idx", "scale_weight", "qscale_weight", "qzeros", "g_idx", "SCB", "weight_format",
    *(f"weight{part}" for part in bitsandbytes.FOUR_BIT_PARTS),
)  # fmt: skip
# Ordinary models have these names too, so they count only beside one of the above.
_COMMON_COMPANIONS = ("scales", "biases", "global_scale")
# For a weight that is not called `weight`: what follows its name.
_SCALES_OF_OTHER_WEIGHTS = ("_proj_scale_inv", "_proj_scales", "weight_scales", "weight.scales")
# No ordinary model has these, so they show a lost weight though nothing else is quantized.
_UNMISTAKABLE = ("qzeros", ".SCB", "bitsandbytes__nf4", "bitsandbytes__fp4")


def without_scales(modules: Modules, context: QuantContext) -> Iterator[Quantized]:
    """Yield the narrow matrices for which the config or the other weights promise a scale.

    A plain cast to FP8 has no scales at all. ComfyUI treats any layer that it isn't told of as
    such a cast.
    """
    found = modules.weights.values()
    scaled_dtypes = {weight.packed.dtype for weight in found if weight.name == weight.packed.name}
    is_comfy = comfyui.wrote_the_file(context)
    for tensor in modules.unclaimed():
        if len(tensor.shape) < 2 or not tensor.name.endswith(("weight", "_proj")):
            continue
        if is_comfy:
            is_promised = comfyui.is_listed(module_of(tensor.name), context)
        else:
            is_promised = bool(context.method) or tensor.dtype in scaled_dtypes
        if is_promised and (weight := _without_scale(tensor, context)):
            yield weight


def _without_scale(tensor: Tensor, context: QuantContext) -> Quantized | None:
    if eight_bit.has_eight_bits(tensor):
        return eight_bit.quantized(tensor, None, context)
    if not _holds_codes(tensor):
        return None
    if tensor.shape[1:] == (1,):
        known = bitsandbytes.recognise_four_bits(tensor.name, tensor, context)
    else:
        known = mlx.recognise(tensor.name.removesuffix("weight"), tensor, context)
    return known or undecoded(tensor.name, UNKNOWN_SCHEME, None, tensor)


def in_unknown_layouts(modules: Modules, context: QuantContext) -> Iterator[Quantized]:
    """Yield a weight for each other module that the stated method has evidently changed."""
    if not context.method:
        return
    for module, members in _by_module(modules.outside()).items():
        if context.statement.unknown:
            packed = _changed_by_unknown_method(members)
        else:
            packed = _floats_with_scale(members)
        if packed:
            yield undecoded(module + "weight", UNKNOWN_SCHEME, None, packed)


def _changed_by_unknown_method(members: Mapping[str, Tensor]) -> Tensor | None:
    """Return the tensor that holds a module's weight, if the module has any codes or scales."""
    codes = [item for item in members.values() if len(item.shape) > 1 and _holds_codes(item)]
    weight = members.get("weight")
    if weight is None:
        return max(codes, key=attrgetter("bytes"), default=None)
    has_scale = any("scale" in ending for ending in members)
    if len(weight.shape) > 1 and (codes or has_scale):
        return weight
    return None


def _floats_with_scale(members: Mapping[str, Tensor]) -> Tensor | None:
    """Return a module's weight if it has a scale. Nothing says whether that has been applied."""
    weight = members.get("weight")
    if weight and len(weight.shape) > 1 and any(ending in members for ending in _WEIGHT_SCALES):
        return weight
    return None


def lost_weights(modules: Modules, context: QuantContext) -> Iterator[Quantized]:
    """Yield a placeholder for each weight that is missing, though its scales are there."""
    tensors = {tensor.name: tensor for tensor in modules.outside()}
    is_quantized = context.method or modules.weights
    if not is_quantized and not any(name.endswith(_UNMISTAKABLE) for name in tensors):
        return

    modules_with_scales = []
    for name, tensor in tensors.items():
        if name.endswith(_SCALES_OF_OTHER_WEIGHTS):
            weight_name = name.removesuffix("_scale_inv").removesuffix("scales").rstrip("_.")
            if weight_name not in context.tensors:
                yield _lost(weight_name, [tensor], context)
        elif name.endswith((*_COMPANIONS, "scales")):
            modules_with_scales.append(_module_of_companion(name))
    for module in dict.fromkeys(modules_with_scales):
        parts = _companions_in(module, tensors, context)
        if parts and module + "weight" not in context.tensors:
            yield _lost(module + "weight", parts, context)


def _module_of_companion(name: str) -> str:
    """Return a companion's module. bitsandbytes puts its own under the name of the weight."""
    if ".weight." in name:
        return name.rpartition(".weight.")[0] + "."
    return module_of(name)


def _companions_in(
    module: str, tensors: Mapping[str, Tensor], context: QuantContext
) -> list[Tensor]:
    """Return a module's scales and other state, if they show that its weight was quantized."""
    distinctive = [tensors[module + end] for end in _COMPANIONS if module + end in tensors]
    common = [tensors[module + end] for end in _COMMON_COMPANIONS if module + end in tensors]
    is_mlx = context.method == "mlx" or module + "biases" in tensors
    has_mlx_scales = is_mlx and any(len(tensor.shape) > 1 for tensor in common)
    if distinctive or has_mlx_scales:
        return distinctive + common
    return []


def _lost(name: str, parts: list[Tensor], context: QuantContext) -> Quantized:
    def decoder() -> Tensor:
        raise MissingScaleError("its scales are there, but the weight itself is missing")

    weight = undecoded(name, context.statement.name, None, parts[0], parts)
    return weight._replace(decoder=decoder, is_lost=True)


def has_codes(tensors: Iterable[Tensor]) -> bool:
    """Return whether any of the tensors may be a quantized matrix."""
    return any(len(tensor.shape) > 1 and _holds_codes(tensor) for tensor in tensors)


def _holds_codes(tensor: Tensor) -> bool:
    """Return whether a tensor is narrow enough to hold codes, and is not a mask or an index."""
    if not may_hold_codes(tensor.dtype):
        return False
    return tensor.dtype.kind is Kind.FLOAT or not looks_like_buffer(tensor)


def _by_module(tensors: Iterable[Tensor]) -> dict[str, dict[str, Tensor]]:
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for tensor in tensors:
        module = module_of(tensor.name)
        modules[module][tensor.name.removeprefix(module)] = tensor
    return modules
