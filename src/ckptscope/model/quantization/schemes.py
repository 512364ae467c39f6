"""Finds a checkpoint's quantized weights, by asking each scheme about the names that it knows."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ckptscope.core.dtypes import Kind
from ckptscope.core.tensors import Role, Tensor
from ckptscope.model.quantization import (
    awq,
    bitsandbytes,
    comfyui,
    compressed_tensors,
    eight_bit,
    fp4,
    gptq,
    leftovers,
    mlx,
    onnx,
    undecoded,
)
from ckptscope.model.quantization.allow_list import vetted
from ckptscope.model.quantization.combining import combine
from ckptscope.model.quantization.context import QuantContext, Recogniser
from ckptscope.model.quantization.modules import Modules, is_activation_state
from ckptscope.model.quantization.records import (
    NO_QUANTIZATION,
    Quantization,
    Quantized,
    ReadScalars,
)
from ckptscope.model.quantization.statement import (
    NOTHING_STATED,
    Statement,
    statements_in_config,
    statements_in_header,
)

# The end of a name, and the scheme to ask. Of two that claim one tensor, the earlier has it.
_RECOGNISERS: list[tuple[str, Recogniser]] = [
    *undecoded.LAYOUT_RECOGNISERS,
    *awq.RECOGNISERS.items(),
    *gptq.RECOGNISERS.items(),
    *bitsandbytes.RECOGNISERS.items(),
    *compressed_tensors.RECOGNISERS.items(),
    *fp4.RECOGNISERS.items(),
    *mlx.RECOGNISERS.items(),
    *undecoded.SCALE_RECOGNISERS.items(),
    *eight_bit.RECOGNISERS.items(),
]
_SUFFIXES = tuple({suffix for suffix, _ in _RECOGNISERS} | {"zero_point"})
_LONGEST_SUFFIX = max(map(len, _SUFFIXES))
# Scales of activations and of the attention cache, and ComfyUI's markers.
_OTHER_STATE = re.compile(
    r"(.*\.)?([kvq]_(scale|zero_point)|kv_scale|prob_scale|scaled_fp8|comfy_quant)"
)


def find_quantization(
    tensors: Sequence[Tensor],
    config: Mapping[str, Any],
    metadata: Mapping[str, Any],
    read: ReadScalars,
) -> Quantization:
    """Return the quantized weights among some tensors, and the tensors that describe them."""
    if tensors and tensors[0].graph:
        context = QuantContext(tensors, config, NOTHING_STATED, None, read)
        weights = list(onnx.find_weights(context))
        return Quantization(weights, frozenset(_state_of(weights, tensors)))

    comfy_layers = comfyui.layers_in_header(metadata)
    weights = []
    state: set[str] = set()
    unknown = None
    for statement, own_tensors in _parts_of_model(tensors, config, metadata):
        part = _find_in_part(QuantContext(own_tensors, config, statement, comfy_layers, read))
        weights += part.weights
        state |= part.state
        unknown = unknown or part.unknown
    return Quantization(weights, frozenset(state), unknown)


def _parts_of_model(
    tensors: Sequence[Tensor], config: Mapping[str, Any], metadata: Mapping[str, Any]
) -> Iterator[tuple[Statement, Sequence[Tensor]]]:
    """Yield each part of a model: all that is stated about it, and its tensors."""
    found = list(statements_in_config(config))
    found += [([], statement) for statement in statements_in_header(metadata)]

    by_prefix: dict[str, list[Statement]] = defaultdict(list)
    for path, statement in found:
        if statement.may_be_about_other_things and not leftovers.has_codes(tensors):
            continue
        by_prefix[_prefix_of_part(path, tensors)].append(statement)

    # An inner part comes first, and takes its tensors out of the parts around it.
    for prefix in sorted(by_prefix.keys() - {""}, reverse=True):
        statements = []
        for outer_prefix, outer_statements in by_prefix.items():
            if prefix.startswith(outer_prefix):
                statements += outer_statements
        yield combine(statements), [item for item in tensors if item.name.startswith(prefix)]
        tensors = [item for item in tensors if not item.name.startswith(prefix)]
    yield combine(by_prefix[""]), tensors


def _prefix_of_part(path: Sequence[str], tensors: Sequence[Tensor]) -> str:
    """Return how the names start that a part of a config describes.

    `NAME_config` is for the tensors under `NAME`, as in a pipeline. If there are none, as with
    `text_config`, it is for all that the config around it is for.
    """
    prefix = ""
    for key in path:
        longer = prefix + key.removesuffix("_config") + "."
        if any(tensor.name.startswith(longer) for tensor in tensors):
            prefix = longer
    return prefix


def _find_in_part(context: QuantContext) -> Quantization:
    tensors = list(context.tensors.values())
    candidates = [tensor for tensor in tensors if tensor.name.endswith(_SUFFIXES)]
    if not candidates and not context.method and not comfyui.wrote_the_file(context):
        return NO_QUANTIZATION

    # Each search sees only the tensors that those before it have left.
    modules = Modules(tensors)
    modules.add(_recognised(candidates, context))
    modules.add(leftovers.without_scales(modules, context))
    modules.add(leftovers.in_unknown_layouts(modules, context))
    modules.add(leftovers.lost_weights(modules, context))

    extras = modules.extras()
    weights = [vetted(weight, extras[name], context) for name, weight in modules.weights.items()]
    state = {*_state_of(weights, tensors), *_torch_output_state(candidates, context)}
    for others in extras.values():
        state.update(part.name for ending, part in others.items() if is_activation_state(ending))
    unknown = context.statement.unknown or awq.scaled_activations(modules.outside(), context)
    return Quantization(weights, frozenset(state), unknown)


def _recognised(candidates: Sequence[Tensor], context: QuantContext) -> Iterator[Quantized]:
    # Few names end differently, though a model may have 100,000 of them.
    endings = {tensor.name[-_LONGEST_SUFFIX:] for tensor in candidates}
    for suffix, recognise in _RECOGNISERS:
        if not any(ending.endswith(suffix) for ending in endings):
            continue
        for tensor in candidates:
            if not tensor.name.endswith(suffix):
                continue
            if weight := recognise(tensor.name.removesuffix(suffix), tensor, context):
                yield weight


def _state_of(weights: Sequence[Quantized], tensors: Iterable[Tensor]) -> Iterator[str]:
    """Yield the names of the weights' companions, and of a quantized model's other scales."""
    if not weights:
        return
    for weight in weights:
        yield from (part.name for part in weight.companions)
    for tensor in tensors:
        if tensor.role is Role.QUANTIZATION or _OTHER_STATE.fullmatch(tensor.name):
            yield tensor.name


def _torch_output_state(candidates: Iterable[Tensor], context: QuantContext) -> Iterator[str]:
    """Yield the `scale` and `zero_point` that torch's quantized modules keep for their output."""
    for tensor in candidates:
        if not tensor.name.endswith("zero_point") or tensor.dtype.kind is not Kind.INT:
            continue
        scale = tensor.name.removesuffix("zero_point") + "scale"
        if scale in context.tensors:
            yield tensor.name
            yield scale
