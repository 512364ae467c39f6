"""NVIDIA's ModelOpt names an algorithm, for the whole model or for each layer."""

from collections.abc import Mapping
from typing import Any

from ckptscope.model.quantization.weight import QuantContext, table_in

_USUAL_BLOCK = 128


def stated_weights(stem: str, context: QuantContext) -> Mapping[str, Any]:
    """Return a module's settings, in compressed-tensors' words."""
    layers = table_in(context.stated, "quantized_layers")
    stated = table_in(layers, stem.removesuffix(".")) or context.stated
    group_size = stated.get("group_size")
    match str(stated.get("quant_algo")).upper():
        case "FP8_PER_CHANNEL_PER_TOKEN" | "W8A16":
            return {"strategy": "channel"}
        case "FP8_PB_WO":
            return {"block_structure": [group_size or _USUAL_BLOCK] * 2}
        case "MXFP8":
            return {"group_size": group_size or 32}
        case "NVFP4" | "W4A16_NVFP4":
            return {"group_size": group_size or 16}
    return {}
