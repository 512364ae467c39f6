"""Decodes a GGUF's weights that llama.cpp multiplies by `NAME.scale`, as NVFP4's need."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ckptscope.core.dtypes import Kind
from ckptscope.core.formatting import shape_text
from ckptscope.core.tensors import Tensor
from ckptscope.model.quantization.decoding import refusal, scaled, wrong_shape
from ckptscope.model.quantization.records import Quantization, Quantized, present
from ckptscope.model.settings.gguf import ARCHITECTURE

_LLAMA_CPP_MODULE = re.compile(r"(blk\.\d+\..+|output|token_embd)\.")
# By the start of an architecture's name: scales that the source model has as parameters too.
_LEARNED_SCALES = {"gemma4": ("ffn_gate_inp.", "ffn_down_exps.")}


def find_scaled_weights(tensors: Sequence[Tensor], metadata: Mapping[str, Any]) -> Quantization:
    """Return the weights of a GGUF that have a scale of their own."""
    by_name = {tensor.name: tensor for tensor in tensors}
    architecture = str(metadata.get(ARCHITECTURE))
    weights = []
    for scale in tensors:
        if not scale.name.endswith(".scale"):
            continue
        module = scale.name.removesuffix("scale")
        weight = by_name.get(module + "weight")
        if weight and _may_scale(module, weight, architecture):
            weights.append(_scaled_weight(module, weight, scale, by_name))
    state = frozenset(part.name for weight in weights for part in weight.companions)
    return Quantization(weights, state)


def _may_scale(module: str, weight: Tensor, architecture: str) -> bool:
    if weight.dtype == "NVFP4":
        return True
    for family, modules in _LEARNED_SCALES.items():
        if architecture.startswith(family) and module.endswith(modules):
            return False
    if len(weight.shape) < 2 or module.endswith("ffn_gate_inp."):
        return False
    return weight.dtype.kind is Kind.BLOCK or bool(_LLAMA_CPP_MODULE.fullmatch(module))


def _scaled_weight(
    module: str, weight: Tensor, scale: Tensor, tensors: Mapping[str, Tensor]
) -> Quantized:
    return Quantized(
        name=weight.name,
        scheme=str(weight.dtype),
        bits=None,
        grouping=None,
        packed=weight,
        companions=present(scale, tensors.get(module + "input_scale")),
        scales=(scale,),
        parameters=weight.elements,
        decoder=partial(_decode, module, weight, scale),
        is_always_decoded=True,
    )


def _decode(module: str, weight: Tensor, scale: Tensor) -> Tensor:
    if weight.dtype != "NVFP4" and not _LLAMA_CPP_MODULE.fullmatch(module):
        raise refusal("a scale in a module that llama.cpp doesn't have")
    if scale.elements == 1:
        return scaled(weight, scale, weight.shape)
    if len(weight.shape) == 3:  # each expert of a stack has one
        return scaled(weight, scale, (1, *weight.shape[1:]))
    if weight.dtype == "NVFP4":
        raise wrong_shape(scale, "1")
    raise refusal(f"a GGUF's scale of the shape {shape_text(scale.shape)}")
