"""The files in which a quantizer states its settings apart from `config.json`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ckptscope.loading.companions import Companions
from ckptscope.model.tensors import Tensor

_GPTQ_AND_AWQ = ("quantize_config.json", "quant_config.json")  # of older models


def with_quantizer_config(
    config: Mapping[str, Any], tensors: Sequence[Tensor], companions: Companions
) -> Mapping[str, Any]:
    """Return the model's config, with a quantizer's own file as its `quantization_config`."""
    has_packed_integers = any(tensor.name.endswith("qweight") for tensor in tensors[:1000])
    if "quantization_config" in config or not has_packed_integers:
        return config
    for name in _GPTQ_AND_AWQ:
        if stated := companions.json(name):
            return {**config, "quantization_config": stated}
    return config
