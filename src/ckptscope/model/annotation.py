"""What each tensor of a checkpoint means, worked out once, before anything is selected."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from ckptscope.core.dtypes import Kind
from ckptscope.core.manifest import Recount, RecountKind
from ckptscope.core.tensors import Tensor
from ckptscope.formats.contents import Contents
from ckptscope.formats.registry import declared
from ckptscope.model.parameters import recount
from ckptscope.model.quantization.records import NO_QUANTIZATION, Quantization, ReadScalars
from ckptscope.model.selection import weights_entry
from ckptscope.model.trainer_state import trainer_state

_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")


class Annotations(NamedTuple):
    """Every name here is a tensor's whole path, from the file's root."""

    weights_entry: str | None  # the usual entry for the model's weights, if the file has one
    trainer_state: Mapping[str, RecountKind]  # optimizer state and averaged copies
    quantization: Quantization
    recounts: Mapping[str, Recount]  # buffers, scales, packed weights and graph plumbing


def annotate(
    contents: Contents, config: Mapping[str, Any], read: ReadScalars, entry: str | None = None
) -> Annotations:
    """Work out what each tensor means. `read` gives a small tensor's values on request."""
    tensors, entries = contents.tensors, contents.entries
    entry = entry or weights_entry(tensors, entries)
    quantization = _quantization(contents, config, read)
    return Annotations(
        entry, trainer_state(tensors, entries, entry), quantization, recount(tensors, quantization)
    )


def _quantization(contents: Contents, config: Mapping[str, Any], read: ReadScalars) -> Quantization:
    """Return the quantized weights. Most models have none, and need no scheme imported."""
    tensors, metadata = contents.tensors, contents.metadata
    if declared(contents.format).is_llama_cpp and any(t.name.endswith(".scale") for t in tensors):
        from ckptscope.model.quantization.gguf import find_scaled_weights

        return find_scaled_weights(tensors, metadata)
    if _has_narrow_tensors(tensors) or _mentions_quantization(config):
        from ckptscope.model.quantization.schemes import find_quantization

        return find_quantization(tensors, config, metadata, read)
    return NO_QUANTIZATION


def _has_narrow_tensors(tensors: Sequence[Tensor]) -> bool:
    """Counters and ggml's blocks take no scheme."""
    dtypes = set(map(attrgetter("dtype"), tensors)) - {"float16", "bfloat16", "float32", "int64"}
    dtypes -= {"int32", "bool"} if tensors and tensors[0].graph else set()  # indexes and masks
    return any(dtype.kind is not Kind.BLOCK for dtype in dtypes)


def _mentions_quantization(config: Mapping[str, Any]) -> bool:
    parts = [part for part in config.values() if isinstance(part, dict)]
    return any(key in table for table in (config, *parts) for key in _QUANTIZATION_KEYS)
