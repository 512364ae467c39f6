"""Finds a checkpoint's quantized weights, by asking each scheme about the names that it marks."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptscope.core.dtypes import Kind
from ckptscope.core.tensors import Role, Tensor
from ckptscope.model.quantization import (
    awq,
    bitsandbytes,
    comfyui,
    compressed_tensors,
    fp4,
    gptq,
    mlx,
    onnx,
    scaled,
    undecoded,
    unmarked,
)
from ckptscope.model.quantization.combining import combine
from ckptscope.model.quantization.gate import Gate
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
from ckptscope.model.quantization.weight import QuantContext, Recogniser

# The end of a name, and the scheme to ask. Of two that claim one tensor, the earlier has it.
_RECOGNISERS: list[tuple[str, Recogniser]] = [
    *undecoded.LAYOUT_MARKS,
    *(
        item
        for scheme in (awq, gptq, bitsandbytes, compressed_tensors, fp4, mlx)
        for item in scheme.MARKS.items()
    ),
    *undecoded.SCALE_MARKS.items(),
    *scaled.MARKS.items(),
]
_MARKS = tuple({mark for mark, _ in _RECOGNISERS} | {"zero_point"})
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
        context = QuantContext(_by_name(tensors), config, NOTHING_STATED, None, read)
        weights = list(_in_graph(context))
        return Quantization(weights, frozenset(_state_of(weights, tensors)))
    comfy_layers = comfyui.layers_in_header(metadata)
    parts = [
        _find_in_part(QuantContext(_by_name(own), config, statement, comfy_layers, read))
        for statement, own in _divided(tensors, config, metadata)
    ]
    return Quantization(
        [weight for part in parts for weight in part.weights],
        frozenset(name for part in parts for name in part.state),
        next((part.unknown for part in parts if part.unknown), None),
    )


def _by_name(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {tensor.name: tensor for tensor in tensors}


def _divided(
    tensors: Sequence[Tensor], config: Mapping[str, Any], metadata: Mapping[str, Any]
) -> Iterator[tuple[Statement, Sequence[Tensor]]]:
    """Yield the tensors of each part of a model, after all that is stated about them."""
    found = list(statements_in_config(config))
    found += [([], statement) for statement in statements_in_header(metadata)]

    by_prefix: dict[str, list[Statement]] = defaultdict(list)
    for path, statement in found:
        if statement.may_be_about_other_things and not unmarked.has_codes(tensors):
            continue
        by_prefix[_prefix_of_part(path, tensors)].append(statement)

    # An inner part comes first, and takes its tensors out of the parts around it.
    for prefix in sorted(by_prefix.keys() - {""}, reverse=True):
        outer = [other for other in by_prefix if prefix.startswith(other)]
        statements = [statement for other in outer for statement in by_prefix[other]]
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
    marked = [tensor for tensor in tensors if tensor.name.endswith(_MARKS)]
    is_announced = context.method or comfyui.wrote_the_file(context)
    if not (marked or is_announced):
        return NO_QUANTIZATION
    gate, modules = Gate(context), Modules(tensors)
    modules.add(_marked(marked, context))
    modules.add(unmarked.without_scales(modules.unclaimed(), modules.weights.values(), context))
    modules.add(
        unmarked.in_unknown_layouts(modules.outside(), context, bool(context.statement.unknown))
    )
    modules.add(unmarked.lost_weights(modules.outside(), context, bool(modules.weights)))
    extras = modules.extras()
    weights = [gate.passed(weight, extras[name]) for name, weight in modules.weights.items()]
    state = {*_state_of(weights, tensors), *_activation_state(marked, context)}
    for others in extras.values():
        state.update(part.name for ending, part in others.items() if is_activation_state(ending))
    unknown = context.statement.unknown or awq.scaled_activations(modules.outside(), context)
    return Quantization(weights, frozenset(state), unknown)


def _state_of(weights: Sequence[Quantized], tensors: Sequence[Tensor]) -> Iterator[str]:
    for weight in weights:
        yield from (part.name for part in weight.companions)
    for tensor in tensors if weights else ():
        if tensor.role is Role.QUANTIZATION or _OTHER_STATE.fullmatch(tensor.name):
            yield tensor.name


def _in_graph(context: QuantContext) -> Iterator[Quantized]:
    narrow = (
        t
        for t in context.tensors.values()
        if t.dtype.bits <= 8 or t.dtype.kind in (Kind.INT, Kind.UINT)
    )
    return filter(
        None, (onnx.recognise(t, context) for t in narrow if t.role is not Role.QUANTIZATION)
    )


def _marked(marked: Sequence[Tensor], context: QuantContext) -> Iterator[Quantized]:
    for mark, recognise in _RECOGNISERS:
        for tensor in marked:
            if tensor.name.endswith(mark) and (
                weight := recognise(tensor.name.removesuffix(mark), tensor, context)
            ):
                yield weight


def _activation_state(marked: Sequence[Tensor], context: QuantContext) -> Iterator[str]:
    """torch's own quantized modules keep their output's `scale` and `zero_point`."""
    for tensor in marked:
        scale = tensor.name.removesuffix("zero_point") + "scale"
        if (
            tensor.name.endswith("zero_point")
            and tensor.dtype.kind is Kind.INT
            and scale in context.tensors
        ):
            yield from (tensor.name, scale)
