"""The files in which a quantizer states its settings apart from `config.json`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ckptscope.core.tensors import Tensor
from ckptscope.layouts.companions import Companions

# By the end of a name that its weights have: each file, and the method that it implies.
_FILES: dict[str, dict[str, str | None]] = {
    "qweight": {
        "quantize_config.json": "gptq",
        "quant_config.json": "awq",
        "quantization_config.json": None,
    },
    "weight_scale": {"hf_quant_config.json": "modelopt"},
}
_MARKS = tuple(_FILES)


def with_quantizer_config(
    config: Mapping[str, Any], tensors: Sequence[Tensor], companions: Companions
) -> Mapping[str, Any]:
    """Return the model's config, with a quantizer's own file as its `quantization_config`."""
    if config.get("quantization_config"):
        return config
    # safetensors sorts by dtype, so the packed weights may come first or last.
    sample = (*tensors[:500], *tensors[-500:])
    marked = [tensor.name for tensor in sample if tensor.name.endswith(_MARKS)]
    for mark, files in _FILES.items():
        if not any(name.endswith(mark) for name in marked):
            continue
        for name, method in files.items():
            if stated := _read(name, method, companions):
                return {**config, "quantization_config": stated}
    return config


def _read(name: str, method: str | None, companions: Companions) -> Mapping[str, Any]:
    document = companions.json(name)
    if not document:
        return {}
    nested = document.get("quantization")  # as ModelOpt has it
    options = nested if isinstance(nested, dict) else document
    return {"quant_method": method, **options}
