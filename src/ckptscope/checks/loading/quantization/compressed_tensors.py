"""The quantizer of compressed-tensors, whose config has a group of layers for each scheme."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from types import NoneType
from typing import ClassVar

from ckptscope.checks.loading.quantization.quantizer import (
    FUSED_WITH_SCALES,
    GROUP_SIZES,
    Layer,
    Layout,
    Options,
    OptionTypes,
    OptionValues,
    Part,
    Quantizer,
    Treatment,
    Variant,
    float_layers,
    texts_in,
)
from ckptscope.core.shapes import Shape
from ckptscope.model.quantization.context import positive
from ckptscope.model.quantization.decoding import ceil_div, packed_words
from ckptscope.model.quantization.statement import table_in
from ckptscope.model.settings.config import pattern_matches

_PATTERN = "re:"
_KINDS = ("Linear", "Embedding")
_PACKED = "pack-quantized"
_ONE_CODE_EACH = ("int-quantized", "float-quantized", "naive-quantized")
_FP4_FORMATS = ("nvfp4-pack-quantized", "mxfp4-pack-quantized")
_OTHER_WEIGHT_SETTINGS: OptionValues = {
    "num_bits": (2, 3, 4, 8),
    "type": ("int", "float"),
    "symmetric": (True, False),
    "group_size": GROUP_SIZES,
    "block_structure": [[size, size] for size in GROUP_SIZES],
}


class CompressedTensors(Quantizer):
    """compressed-tensors, for a model that was saved compressed."""

    method = "compressed-tensors"
    exempting_key = "ignore"
    option_types: ClassVar[OptionTypes] = {"config_groups": (dict,), "ignore": (list, NoneType)}

    @cached_property
    def _groups(self) -> dict[str, Options]:
        groups = table_in(self.options, "config_groups")
        return {name: table_in(groups, name) for name in groups}

    @cached_property
    def _group_by_target(self) -> dict[str, Options]:
        groups = self._groups.values()
        return {target: group for group in groups for target in texts_in(group.get("targets"))}

    @cached_property
    def _is_understood(self) -> bool:
        """Whether it is compressed, and picks layers only by their names and by known classes."""
        is_compressed = self.options.get("quantization_status") == "compressed"
        is_dense = self.options.get("format", "dense") == "dense"
        has_targets = all(texts_in(group.get("targets")) for group in self._groups.values())
        named = [*self._group_by_target, *self.exemptions]
        classes = {name for name in named if name.isidentifier() and name[0].isupper()}
        return is_compressed and not is_dense and has_targets and classes <= set(_KINDS)

    def _group_of(self, layer: Layer) -> Options | None:
        """Return the group that has a layer: by its name, else by a pattern, else by its class."""
        targets = _matching(layer, list(self._group_by_target))
        return self._group_by_target[targets[0]] if targets else None

    def treatment(self, layer: Layer) -> Treatment:
        """Replace each `Linear` and `Embedding` that a group targets, unless it is ignored."""
        if not self._is_understood:
            return Treatment.NOT_KNOWN
        if layer.is_stack_of_experts:  # transformers decodes these as it fuses them
            return Treatment.REPLACED if self._has_plain_experts else Treatment.NOT_KNOWN
        if layer.kind not in _KINDS:
            return Treatment.LEFT
        group = self._group_of(layer)
        if group is None or _matching(layer, self.exemptions):
            return Treatment.EXEMPTED
        if not table_in(group, "weights") or self._format_of(group) == "dense":
            return Treatment.NOT_KNOWN
        return Treatment.REPLACED

    @cached_property
    def _has_plain_experts(self) -> bool:
        """Whether there is one scheme, which is for all experts, and transformers decodes it."""
        if len(self._groups) != 1 or list(self._group_by_target) != ["Linear"]:
            return False
        if any("expert" in name.replace("shared_expert", "") for name in self.exemptions):
            return False
        (group,) = self._groups.values()
        is_symmetric = table_in(group, "weights").get("symmetric", True)
        return is_symmetric is True and self._format_of(group) == _PACKED

    def _format_of(self, group: Options) -> object:
        return group.get("format") or self.options.get("format")

    def layout(self, layer: Layer, shape: Shape) -> Layout | None:
        """Return the codes and scales of the layer's group, and those of its activations."""
        group = self._group_of(layer)
        if layer.is_stack_of_experts:
            group = self._group_by_target.get("Linear")
        if group is None or len(shape) != 2 or layer.is_converted != layer.is_stack_of_experts:
            return None
        weights = _weight_parts(shape, table_in(group, "weights"), self._format_of(group))
        inputs = _activation_parts("input", table_in(group, "input_activations"))
        outputs = _activation_parts("output", table_in(group, "output_activations"))
        if weights is None or inputs is None or outputs is None:
            return None
        return {**weights, **inputs, **outputs}

    def variants(self) -> Iterator[Variant]:
        """Yield the options with one setting of one group's weights changed."""
        for name, group in self._groups.items():
            weights = table_in(group, "weights")
            for key, changes in _other_weight_settings():
                changed = {**group, "weights": {**weights, **changes}}
                options = {**self.options, "config_groups": {**self._groups, name: changed}}
                yield Variant(key, weights.get(key), changes[key], options)

    def doubt(self, layers: Sequence[Layer], stored: Mapping[str, Shape]) -> str:
        """Return a doubt if the class may trip over these layers, or the cache lacks its scales."""
        if not {layer.tensor for layer in layers}.isdisjoint(self.architecture.tied):
            return "it quantizes a tied matrix, whose loading is not checked"
        is_packed = any(name.endswith(".weight_packed") for name in stored)
        if is_packed and self._initializes_linear_layers:
            return "its class may raise on a packed layer, as it looks there for `weight`"
        if self.has_fused_layers:
            return FUSED_WITH_SCALES
        cache = table_in(self.options, "kv_cache_scheme")
        if cache and not _has_cache_scales(cache, stored):
            return "the scales that its kv_cache_scheme needs could not all be found"
        return ""

    @property
    def _initializes_linear_layers(self) -> bool:
        submodels = self.architecture.skeleton.submodels
        model_types = {model.config.get("model_type") for model in submodels}
        return not model_types.isdisjoint(float_layers()["initializing_linear"])


def _other_weight_settings() -> Iterator[tuple[str, Options]]:
    """Yield each setting with another value, and with the changes that go with that."""
    ungrouped = {"group_size": None, "block_structure": None}
    for strategy in ("tensor", "channel"):
        yield "strategy", {**ungrouped, "strategy": strategy}
    for key, values in _OTHER_WEIGHT_SETTINGS.items():
        yield from ((key, {key: value}) for value in values)
    for size in GROUP_SIZES:
        yield "group_size", {**ungrouped, "strategy": "group", "group_size": size}


def _matching(layer: Layer, targets: Sequence[str]) -> list[str]:
    """Return the targets that match a layer, the closest first."""
    patterns = sorted(target for target in targets if target.startswith(_PATTERN))
    found = [layer.module] if layer.module in targets else []
    found += [own for own in patterns if pattern_matches(own.removeprefix(_PATTERN), layer.module)]
    if layer.kind in targets:
        found.append(layer.kind)
    return found


def _weight_parts(shape: Shape, settings: Options, stored_as: object) -> Layout | None:
    bits, grid = positive(settings.get("num_bits", 8)), _scale_grid(shape, settings)
    if bits is None or grid is None:
        return None
    rows, columns = shape
    is_float = settings.get("type", "int") == "float"
    parts = {"weight_scale": Part(grid)}
    zero_points = Part(grid)
    if stored_as == _PACKED and not is_float:
        parts["weight_packed"] = Part((rows, packed_words(columns, bits)), ["int32"])
        parts["weight_shape"] = Part((2,))
        if settings.get("strategy") in ("group", "channel"):
            zero_points = Part((packed_words(rows, bits), grid[1]), ["int32"])
    elif stored_as in _ONE_CODE_EACH and (bits == 8 or not is_float):
        parts["weight"] = Part(shape, ["float8_e4m3fn" if is_float else "int8"])
    elif stored_as in _FP4_FORMATS and is_float and bits == 4:
        parts["weight_packed"] = Part((rows, columns // 2), ["uint8"])
    else:
        return None
    if settings.get("strategy") == "tensor_group":
        parts["weight_global_scale"] = Part((1,))
    if settings.get("symmetric") is False:
        parts["weight_zero_point"] = zero_points
    return parts


def _scale_grid(shape: Shape, settings: Options) -> Shape | None:
    """Return the shape of a weight's scales."""
    rows, columns = shape
    group_size, block = positive(settings.get("group_size")), settings.get("block_structure")
    match settings.get("strategy"), block:
        case "tensor", None if not group_size:
            return (1,)
        case "channel", None if not group_size:
            return (rows, 1)
        case "group" | "tensor_group", None if group_size:
            return (rows, ceil_div(columns, group_size))
        case "block", [height, width] if positive(height) and positive(width) and not group_size:
            return (ceil_div(rows, height), ceil_div(columns, width))
    return None


def _activation_parts(name: str, settings: Options) -> Layout | None:
    """Return the tensors that describe a layer's inputs or outputs, or None if they're unknown."""
    if not settings or settings.get("dynamic") is True:
        return {}
    if settings.get("dynamic") == "local" and settings.get("strategy") == "tensor_group":
        return {f"{name}_global_scale": Part((1,))}
    if settings.get("strategy") != "tensor":
        return None
    parts = {f"{name}_scale": Part((1,))}
    if settings.get("symmetric") is False:
        parts[f"{name}_zero_point"] = Part((1,))
    return parts


def _has_cache_scales(settings: Options, stored: Mapping[str, Shape]) -> bool:
    """Return whether each attention layer has one scale for its keys, and one for its values."""
    if _activation_parts("k", settings) != {"k_scale": Part((1,))}:
        return False
    attentions = {name.partition(".k_proj.")[0] for name in stored if ".k_proj." in name}
    scales = [f"{own}.{name}" for own in attentions for name in ("k_scale", "v_scale")]
    return bool(scales) and all(stored.get(name) == (1,) for name in scales)
