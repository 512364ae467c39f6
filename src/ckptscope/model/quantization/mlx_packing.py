"""Works out the bits, group size and mode of each of MLX's layers.

A config lists the layers that differ from its default, but need not: mlx-lm infers those from the
width of the layer's input, which its model classes know. The stored shapes give only the product
of bits and group size, so 8 bits in groups of 32 look like 4 bits in groups of 64. Even shapes
that fit one packing alone prove nothing: NVFP4 that has lost half of its scales looks like MXFP4.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptscope.core.errors import UndecodableError
from ckptscope.model.quantization.context import QuantContext, positive
from ckptscope.model.quantization.statement import table_in

AFFINE = "affine"


class Packing(NamedTuple):
    """How a layer is quantized. A number is None where nothing gives it."""

    mode: str
    bits: int | None
    group_size: int | None

    def __str__(self) -> str:
        return f"{self.bits} bits in groups of {self.group_size}"


_FLOAT_PACKINGS = {
    "mxfp4": Packing("mxfp4", 4, 32),
    "mxfp8": Packing("mxfp8", 8, 32),
    "nvfp4": Packing("nvfp4", 4, 16),
}
_AFFINE_PACKINGS = [
    Packing(AFFINE, bits, group_size)
    for bits in (1, 2, 3, 4, 5, 6, 8)
    for group_size in (32, 64, 128)
]
_IN_A_LAYER = re.compile(r"(?P<layer>(?:.*\.)?layers\.\d+\.)(?P<block>.+\.)(?P<name>\w+)\.")
_EMBEDDING_OR_HEAD = re.compile(r"(?P<root>(?:.*?\.)??)(?:model\.embed_tokens|lm_head)\.")
_TAKE_HIDDEN_STATES = ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate", "router")


def packing_of(stem: str, context: QuantContext) -> Packing:
    """Return a layer's packing.

    Where none fits its shapes, return the stated one, under which its scales are then at fault.

    Raises:
        UndecodableError: Its shapes fit a packing for which there is no other evidence.
    """
    if own := table_in(context.options, stem.removesuffix(".")):
        return _stated_packing(own)
    default = _stated_packing(context.options)
    fitting = _fitting_shapes(stem, context)
    if not fitting or default.group_size is None:
        return default

    if proven := _proven_packing(stem, fitting, context):
        return proven
    if default in fitting:
        is_in_doubt = len(fitting) > 1 and context.cached(_has_layer_that_mimics_default)
    else:
        is_in_doubt = _input_width(stem, context) is None
    if is_in_doubt:
        readings = " or ".join(map(str, fitting))
        raise UndecodableError(
            f"the config doesn't list it, and nothing proves that it has {readings}",
            "list its bits and group_size under `quantization` in config.json",
        )
    return default


def _stated_packing(options: Mapping[str, Any]) -> Packing:
    mode = str(options.get("mode") or AFFINE).lower()
    if mode in _FLOAT_PACKINGS:
        return _FLOAT_PACKINGS[mode]
    bits = positive(options.get("bits"))
    if bits and bits > 8:
        bits = None
    return Packing(mode, bits, positive(options.get("group_size")))


def _fitting_shapes(stem: str, context: QuantContext) -> list[Packing]:
    """Return each of MLX's packings that gives a layer's codes and scales their shapes."""
    packed = context.tensors.get(stem + "weight")
    scales = context.tensors.get(stem + "scales")
    if packed is None or scales is None or not packed.shape or not scales.elements:
        return []
    if len(scales.shape) != len(packed.shape) or scales.shape[:-1] != packed.shape[:-1]:
        return []
    candidates = _AFFINE_PACKINGS
    if scales.dtype == "uint8":
        candidates = list(_FLOAT_PACKINGS.values())
    bits_in_group = 32 * packed.shape[-1] / scales.shape[-1]
    return [item for item in candidates if _bits_in_group(item) == bits_in_group]


def _bits_in_group(packing: Packing) -> int:
    return (packing.bits or 0) * (packing.group_size or 0)


def _proven_packing(stem: str, fitting: list[Packing], context: QuantContext) -> Packing | None:
    """Return the packing that gives a layer the width that the model needs there."""
    width = _input_width(stem, context)
    if width is None:
        return None
    groups = context.tensors[stem + "scales"].shape[-1]
    for packing in fitting:
        if packing.group_size == width / groups:
            return packing
    return None


def _has_layer_that_mimics_default(context: QuantContext) -> bool:
    """Return whether an unlisted layer has the default's shapes, and provably another packing.

    Then those shapes no longer show that any other layer has the default.
    """
    default = _stated_packing(context.options)
    for name in context.tensors:
        stem = name.removesuffix("scales")
        if stem == name or table_in(context.options, stem.removesuffix(".")):
            continue
        fitting = _fitting_shapes(stem, context)
        if default in fitting and _proven_packing(stem, fitting, context) not in (None, default):
            return True
    return False


def _input_width(stem: str, context: QuantContext) -> int | None:
    """Return how many inputs a layer has, where two facts about the model agree on that."""
    if outer := _EMBEDDING_OR_HEAD.fullmatch(stem):
        return _hidden_size(outer["root"] + "model.norm.", context)
    inner = _IN_A_LAYER.fullmatch(stem)
    if inner is None:
        return None
    layer, name = inner["layer"], inner["name"]
    block = layer + inner["block"]

    if name == "down_proj":
        return _agreed(_rows(block + "gate_proj.", context), _rows(block + "up_proj.", context))
    if name in ("gate_proj", "up_proj"):
        hidden_size = _hidden_size(layer + "input_layernorm.", context)
        return _agreed(hidden_size, _rows(block + "down_proj.", context))
    if inner["block"] not in ("self_attn.", "mlp.", "block_sparse_moe."):
        return None
    if name == "o_proj":
        return _attention_width(block, context)
    # An EAGLE draft model's attention takes two normalized inputs, side by side.
    if name in _TAKE_HIDDEN_STATES and layer + "hidden_norm.weight" not in context.tensors:
        return _hidden_size(layer + "input_layernorm.", context)
    return None


def _hidden_size(norm: str, context: QuantContext) -> int | None:
    """Return the config's hidden size, if a norm has it too and so is in the same part."""
    weight = context.tensors.get(norm + "weight")
    if weight is None:
        return None
    return _agreed(weight.elements, positive(_text_config(context).get("hidden_size")))


def _attention_width(block: str, context: QuantContext) -> int | None:
    """Return the heads' total size, where queries, keys and values have heads of one size."""
    if _agreed(_rows(block + "k_proj.", context), _rows(block + "v_proj.", context)) is None:
        return None
    config = _text_config(context)
    heads, head_size = positive(config.get("num_attention_heads")), positive(config.get("head_dim"))
    width = positive(config.get("hidden_size"))
    if heads and head_size:
        width = heads * head_size
    return _agreed(width, _rows(block + "q_proj.", context))


def _text_config(context: QuantContext) -> Mapping[str, Any]:
    return table_in(context.config, "text_config") or context.config


def _rows(stem: str, context: QuantContext) -> int | None:
    """Return a layer's number of outputs, which packing doesn't change."""
    weight = context.tensors.get(stem + "weight")
    if weight is None or len(weight.shape) < 2:
        return None
    return weight.shape[-2]


def _agreed(first: int | None, second: int | None) -> int | None:
    if first == second:
        return first
    return None
