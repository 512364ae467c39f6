"""Quantized weights that no scheme recognises: those that lost a part, and unknown layouts."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from operator import attrgetter

from ckptscope.core.dtypes import Kind
from ckptscope.core.tensors import Tensor
from ckptscope.model.quantization import bitsandbytes, comfyui, mlx, scaled
from ckptscope.model.quantization.config_files import may_hold_codes
from ckptscope.model.quantization.modules import module_of
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.quantization.statement import UNKNOWN_SCHEME
from ckptscope.model.quantization.undecoded import undecoded
from ckptscope.model.quantization.weight import MissingScaleError, QuantContext
from ckptscope.model.roles import looks_like_buffer

_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
# What schemes keep beside a module's weight.
_COMPANIONS = (
    *_WEIGHT_SCALES, "weight_scale_2", "weight_global_scale", "weight_zero_point", "weight_shape",
    "weight_g_idx", "scale_weight", "qscale_weight", "qzeros", "g_idx", "SCB", "weight_format",
    "weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map",
    "weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4",
)  # fmt: skip
# Ordinary models have these names too, so they count only beside one of the above.
_COMMON_COMPANIONS = ("scales", "biases", "global_scale")
# For a weight that is not called `weight`: what follows its name.
_ENDINGS = ("_proj_scale_inv", "_proj_scales", "weight_scales", "weight.scales")
# No ordinary model has these, so they show a lost weight though nothing else is quantized.
_UNMISTAKABLE = ("qzeros", ".SCB", "bitsandbytes__nf4", "bitsandbytes__fp4")


def without_scales(
    unclaimed: Iterable[Tensor], found: Collection[Quantized], context: QuantContext
) -> Iterator[Quantized]:
    """Yield the narrow matrices for which the config or the other weights promise a scale.

    A plain cast to FP8 has no scales at all, and ComfyUI takes any layer that it isn't told of
    for such a one.
    """
    promised = {weight.packed.dtype for weight in found if weight.name == weight.packed.name}
    is_comfy = comfyui.wrote_the_file(context)
    for tensor in unclaimed:
        if len(tensor.shape) < 2 or not tensor.name.endswith(("weight", "_proj")):
            continue
        if is_comfy:
            is_promised = comfyui.lists(module_of(tensor.name), context)
        else:
            is_promised = bool(context.method) or tensor.dtype in promised
        if is_promised and (weight := _without_scale(tensor, context)):
            yield weight


def _without_scale(tensor: Tensor, context: QuantContext) -> Quantized | None:
    if scaled.has_eight_bits(tensor):
        return scaled.without_scale(tensor, context)
    if not _holds_codes(tensor):
        return None
    if tensor.shape[1:] == (1,):
        known = bitsandbytes.recognise_four_bits(tensor.name, tensor, context)
    else:
        known = mlx.recognise(tensor.name.removesuffix("weight"), tensor, context)
    return known or undecoded(tensor.name, UNKNOWN_SCHEME, None, tensor)


def in_unknown_layouts(
    outside: Iterable[Tensor], context: QuantContext, is_unknown: bool
) -> Iterator[Quantized]:
    """Yield a weight for each other module that the stated method has evidently changed.

    Under a method that `is_unknown`, any codes or scales are evidence. Under a known one, only a
    weight's scale beside floats is: nothing says whether it has been applied.
    """
    if not context.method:
        return
    for module, members in _by_module(outside).items():
        matrices = [tensor for tensor in members.values() if len(tensor.shape) > 1]
        codes = [tensor for tensor in matrices if is_unknown and _holds_codes(tensor)]
        if is_unknown:
            has_scale = any("scale" in ending for ending in members if "weight" in members)
        else:
            has_scale = any(ending in members for ending in _WEIGHT_SCALES)
        weight = members.get("weight")
        if weight in matrices and weight and (codes or has_scale):
            yield undecoded(weight.name, UNKNOWN_SCHEME, None, weight)
        elif codes and weight is None:
            packed = max(codes, key=attrgetter("bytes"))
            yield undecoded(module + "weight", UNKNOWN_SCHEME, None, packed)


def lost_weights(
    outside: Iterable[Tensor], context: QuantContext, has_others: bool
) -> Iterator[Quantized]:
    """Yield a weight for each set of scales that has none. A scale stands in for its tensor.

    `has_others` tells whether any other weight is quantized.
    """
    tensors = {tensor.name: tensor for tensor in outside}
    if not (context.method or has_others or any(name.endswith(_UNMISTAKABLE) for name in tensors)):
        return
    modules: dict[str, None] = {}
    for name, tensor in tensors.items():
        if name.endswith(_ENDINGS):
            weight_name = name.removesuffix("_scale_inv").removesuffix("scales").rstrip("_.")
            if weight_name not in context.tensors:
                yield _lost(weight_name, [tensor], context)
        elif name.endswith((*_COMPANIONS, "scales")):
            before, is_nested, _ = name.rpartition(".weight.")
            modules[before + "." if is_nested else module_of(name)] = None
    for module in modules:
        parts = _present(module, _COMPANIONS, tensors)
        common = _present(module, _COMMON_COMPANIONS, tensors)
        is_mlx = context.method == "mlx" or module + "biases" in tensors
        has_matrix = any(len(tensor.shape) > 1 for tensor in common)
        if (parts or (is_mlx and has_matrix)) and module + "weight" not in context.tensors:
            yield _lost(module + "weight", [*parts, *common], context)


def _lost(name: str, parts: list[Tensor], context: QuantContext) -> Quantized:
    def decoder() -> Tensor:
        raise MissingScaleError("its scales are there, but the weight itself is missing")

    scheme = context.statement.name
    return undecoded(name, scheme, None, parts[0], parts)._replace(decoder=decoder, is_lost=True)


def _present(module: str, endings: Iterable[str], tensors: Mapping[str, Tensor]) -> list[Tensor]:
    return [tensors[module + ending] for ending in endings if module + ending in tensors]


def has_codes(tensors: Iterable[Tensor]) -> bool:
    """Return whether any of the tensors may be a quantized matrix."""
    return any(len(tensor.shape) > 1 and _holds_codes(tensor) for tensor in tensors)


def _holds_codes(tensor: Tensor) -> bool:
    """Return whether a tensor is narrow enough to be a quantized weight, and no mask or index."""
    if not may_hold_codes(tensor.dtype):
        return False
    return tensor.dtype.kind is Kind.FLOAT or not looks_like_buffer(tensor)


def _by_module(tensors: Iterable[Tensor]) -> dict[str, dict[str, Tensor]]:
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for tensor in tensors:
        module = module_of(tensor.name)
        modules[module][tensor.name.removeprefix(module)] = tensor
    return modules
