"""What each tensor of a checkpoint means, worked out once, before anything is selected."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from ckptscope.formats.contents import Contents
from ckptscope.model.dtypes import Kind
from ckptscope.model.manifest import Recount, RecountKind
from ckptscope.model.tensors import Tensor
from ckptscope.semantics.parameters import recount
from ckptscope.semantics.quantization.records import NO_QUANTIZATION, Quantization, ReadScalars
from ckptscope.semantics.selection import weights_entry
from ckptscope.semantics.trainer_state import trainer_state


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
    quantization = NO_QUANTIZATION
    if _may_be_quantized(tensors, config):
        from ckptscope.semantics.quantization.schemes import find_quantization

        quantization = find_quantization(tensors, config, read)
    return Annotations(
        entry, trainer_state(tensors, entries, entry), quantization, recount(tensors, quantization)
    )


def _may_be_quantized(tensors: Sequence[Tensor], config: Mapping[str, Any]) -> bool:
    """Most models need no scheme loaded. Counters and ggml's blocks take none either."""
    dtypes = set(map(attrgetter("dtype"), tensors)) - {"float16", "bfloat16", "float32", "int64"}
    dtypes -= {"int32", "bool"} if tensors and tensors[0].graph else set()  # indexes and masks
    is_stated = any("quantization" in str(key) or key == "text_config" for key in config)
    return is_stated or any(dtype.kind is not Kind.BLOCK for dtype in dtypes)
