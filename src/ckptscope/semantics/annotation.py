"""What each tensor of a checkpoint means, worked out once, before anything is selected."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ckptscope.model.manifest import Recount, RecountKind
from ckptscope.model.tensors import Tensor
from ckptscope.semantics.parameters import recount
from ckptscope.semantics.quantization.schemes import Quantization, find_quantization
from ckptscope.semantics.quantization.weight import ReadScalars
from ckptscope.semantics.selection import weights_entry
from ckptscope.semantics.trainer_state import trainer_state


class Annotations(NamedTuple):
    """Every name here is a tensor's whole path, from the file's root."""

    weights_entry: str | None  # the usual entry for the model's weights, if the file has one
    trainer_state: Mapping[str, RecountKind]  # optimizer state and averaged copies
    quantization: Quantization
    recounts: Mapping[str, Recount]  # buffers, scales, packed weights and graph plumbing


def annotate(
    tensors: Sequence[Tensor],
    entries: Collection[str],
    config: Mapping[str, Any],
    read: ReadScalars,
    entry: str | None = None,
) -> Annotations:
    """`entries` are the file's containers. `read` gives a small tensor's values on request."""
    entry = entry or weights_entry(tensors, entries)
    quantization = find_quantization(tensors, config, read)
    return Annotations(
        entry, trainer_state(tensors, entries, entry), quantization, recount(tensors, quantization)
    )
