"""Looks up what a config states for one layer, and above all how many weights share a scale."""

from collections.abc import Mapping
from typing import Any

from ckptscope.core.errors import UndecodableError
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.model.names import is_embedding
from ckptscope.model.quantization.context import LAYER_TABLES, QuantContext, positive
from ckptscope.model.quantization.decoding import (
    NEEDS_CONFIG,
    MissingScaleError,
    along_rows,
    block_text,
    ceil_div,
    in_each_matrix,
    next_power_of_two,
    wrong_shape,
)
from ckptscope.model.quantization.statement import table_in
from ckptscope.model.settings.config import pattern_matches

# A layer's settings in compressed-tensors' words, whichever method states them.
LayerSettings = Mapping[str, Any]

_WHOLE_ROW = -1
_WHOLE_TENSOR = 0
_MODELOPT_BLOCK = 128
# How a target of compressed-tensors may match a module. The lowest number wins.
_BY_NAME, _BY_PATTERN, _BY_CLASS = range(3)


def compressed_tensors_settings(stem: str, context: QuantContext) -> LayerSettings:
    """Return the settings of the group that has a module: by name, else pattern, else class."""
    module = stem.removesuffix(".")
    groups = table_in(context.options, "config_groups")
    by_match: dict[int, LayerSettings] = {}
    for key in groups:
        group = table_in(groups, key)
        targets = group.get("targets")
        if not isinstance(targets, list):
            targets = ["Linear"]
        for target in targets:
            match = _match_of(str(target), module)
            if match is not None:
                by_match.setdefault(match, table_in(group, "weights"))
    if not by_match:
        return {}
    return by_match[min(by_match)]


def _match_of(target: str, module: str) -> int | None:
    if target.startswith("re:"):
        if pattern_matches(target.removeprefix("re:"), module):
            return _BY_PATTERN
        return None
    if target == module:
        return _BY_NAME
    is_class = target[:1].isupper() and "." not in target
    if is_class and ("Embedding" in target) == is_embedding(module):
        return _BY_CLASS
    return None


def modelopt_settings(stem: str, context: QuantContext) -> LayerSettings:
    """Return what the algorithm implies that ModelOpt names for a module or the whole model."""
    layers = table_in(context.options, "quantized_layers")
    stated = table_in(layers, stem.removesuffix(".")) or context.options
    group_size = stated.get("group_size")
    match str(stated.get("quant_algo")).upper():
        case "FP8_PER_CHANNEL_PER_TOKEN" | "W8A16":
            return {"strategy": "channel"}
        case "FP8_PB_WO":
            return {"block_structure": [group_size or _MODELOPT_BLOCK] * 2}
        case "MXFP8":
            return {"group_size": group_size or 32}
        case "NVFP4" | "W4A16_NVFP4":
            return {"group_size": group_size or 16}
    return {}


def autoround_fp8_settings(stem: str, context: QuantContext) -> LayerSettings:
    """Return what AutoRound's `group_size` says of a module in FP8."""
    own = table_in(table_in(context.options, "extra_config"), stem.removesuffix("."))
    usual = context.options.get("weight_block_size") or context.options.get("group_size")
    size = own.get("group_size", usual)
    if isinstance(size, list):
        return {"block_structure": size}
    if size == _WHOLE_ROW:
        return {"strategy": "channel"}
    if size == _WHOLE_TENSOR:
        return {"strategy": "tensor"}
    return {"group_size": size}


def stated_block(shape: Shape, settings: LayerSettings) -> Shape | None:
    """Return the block that each scale covers, if a module's settings give it."""
    sides = settings.get("block_structure")
    has_two_sides = isinstance(sides, list) and len(sides) == 2 and all(map(positive, sides))
    if has_two_sides and len(shape) >= 2:
        return in_each_matrix(shape, *settings["block_structure"])
    group_size = positive(settings.get("group_size"))
    if group_size and shape:
        return along_rows(shape, group_size)
    if settings.get("strategy") == "channel" and len(shape) == 2:
        return (1, shape[1])
    if settings.get("strategy") == "tensor" and len(shape) == 2:
        return shape
    return None


def expect_group_indexes(parts: Mapping[str, Tensor], settings: LayerSettings) -> None:
    """Raise if the groups follow the activations' order, and nothing records that order."""
    is_reordered = settings.get("actorder") in (True, "group", "dynamic")
    if is_reordered and positive(settings.get("group_size")) and "weight_g_idx" not in parts:
        raise MissingScaleError("it has no weight_g_idx, which actorder needs")


def group_count(scales: Tensor) -> int:
    """Return how many groups a `qweight` has, whose scales have a row for each."""
    if len(scales.shape) > 1:
        return scales.shape[0]
    return 1


def input_group_text(
    stem: str, shape: Shape, scales: Tensor | None, context: QuantContext
) -> str | None:
    """Describe the groups of a `qweight` that decodes to this shape, if they can be told."""
    if scales is None:
        return None
    try:
        group_size = input_group_size(stem, shape[1], scales, context)
    except UndecodableError:  # the decoder says why
        return None
    return block_text((1, group_size), shape)


def input_group_size(stem: str, inputs: int, scales: Tensor, context: QuantContext) -> int:
    """Return how many inputs of a `qweight` share a scale. Raise if that can't be told."""
    groups = group_count(scales)
    sizes = set()
    for stated in _stated_sizes(stem, context):
        size = min(stated, inputs)
        if stated == _WHOLE_ROW:
            size = inputs
        if size > 0:
            sizes.add(size)
    if not sizes:
        return inferred_size(inputs, groups, scales)
    fitting = {size for size in sizes if ceil_div(inputs, size) == groups}
    if len(fitting) > 1:
        raise UndecodableError("its groups could have either of two sizes that the config gives")
    return min(fitting or sizes)  # where none fits, the scales are found to have the wrong shape


def _stated_sizes(stem: str, context: QuantContext) -> set[int]:
    """Return the sizes that a module may have: its own, or any that is given to a pattern."""
    name = stem.removesuffix(".")
    for key in LAYER_TABLES:
        own = table_in(table_in(context.options, key), name).get("group_size")
        if type(own) is int:
            return {own}
    usual = context.options.get("group_size", context.options.get("q_group_size"))
    if type(usual) is not int:
        return set()
    return {usual, *context.layer_overrides("group_size")}


def inferred_size(size: int, count: int, scale: Tensor) -> int:
    """Return the length of the `count` groups along an axis, where no config gives it.

    Groups divide an axis evenly, or are a power of two long and end in a partial one.
    """
    sides = set()
    if count and size:
        power_of_two = next_power_of_two(ceil_div(size, count))
        candidates = (size // count, min(power_of_two, size))
        sides = {side for side in candidates if side and ceil_div(size, side) == count}
    if not sides:
        raise wrong_shape(scale, f"one that fits {size:,} weights")
    if len(sides) > 1:
        raise UndecodableError("its blocks could have either of two sizes", NEEDS_CONFIG)
    return sides.pop()
