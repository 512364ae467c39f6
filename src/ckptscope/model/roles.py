"""Distinguishes buffers from parameters, and adapters from models, by names and shapes."""

import re
from collections.abc import Sequence
from functools import lru_cache

from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Role, Tensor

# Buffers that a model makes anew from its settings, or that only count steps.
_RECOMPUTED = (
    r"num_batches_tracked|n_averaged|_float_tensor|_extra_state"
    r"|(causal|attn|attention|future|subsequent)_mask|masked_bias|tril"
    r"|position_ids|token_type_ids|relative_position_index|relative_coords_table"
    r"|(original_)?inv_freq|_?(cos|sin)_cached|freqs_(cis|cos|sin)|rope_(freqs|factors_\w+)"
)
# Buffers that training filled, and that nothing can bring back.
_LEARNED = (
    r"running_(mean|var)|moving_(mean|variance)"
    r"|embed_(avg|sum)|cluster_(size|usage)|initt?ed"  # those of a codebook
    r"|e_score_correction_bias"  # a router's running balance
    r"|(weight|bias)_mask"  # pruning's
    r"|_baked_embedding_[TD]|\w+_embedding_len"
)
_COUNTED = r"(steps?|count(er)?|tracked|averaged|updates|iter(ation)?s?|epoch)"
_INTEGER_COUNTERS = rf"(\w*_)?{_COUNTED}"
_FLOAT_COUNTERS = rf"(global_|num_|n_)?{_COUNTED}"  # `log_step` and `time_step` are learned

_ADAPTER_MARKS = ("lora", "base_model.", "hada_", "lokr_", "ia3_", "oft_", "prompt_embeddings")
_NAMES_SAMPLED = 64

_WEIGHT = Role.WEIGHT  # looking a member up takes as long as the rest of the test


@lru_cache(maxsize=4096)
def _is_named(pattern: str, leaf: str) -> bool:
    return re.fullmatch(pattern, leaf) is not None


def looks_like_buffer(tensor: Tensor) -> bool:
    """Return whether a tensor's name and shape are those of a well-known buffer."""
    name = tensor.name
    if name.endswith(".weight") and tensor.role is _WEIGHT and not name.startswith("rope_f"):
        return False  # most tensors leave here
    stem, _, leaf = name.rpartition(".")
    if leaf in ("weight_u", "weight_v"):  # spectral norm's; weight norm's `v` is not a vector
        return len(tensor.shape) == 1
    if leaf == "embed":  # updated by averaging, not by gradients
        return stem.endswith("codebook")
    return _is_named(_LEARNED, leaf) or _looks_recomputed(tensor)


def is_buffer(tensor: Tensor) -> bool:
    """Return whether the file says that a tensor is a buffer, or it looks like one."""
    return tensor.role is Role.BUFFER or looks_like_buffer(tensor)


def is_recomputed(tensor: Tensor) -> bool:
    """Return whether a model makes it anew: a mask, positions, a rotary table or a counter."""
    if tensor.role is Role.PLUMBING or _looks_recomputed(tensor):
        return True
    if not tensor.is_in_graph or tensor.role is not Role.BUFFER or tensor.is_statistic:
        return False
    return tensor.is_anonymous or not tensor.dtype.holds_reals  # what a tracer left in the graph


def _looks_recomputed(tensor: Tensor) -> bool:
    stem, _, leaf = tensor.name.rpartition(".")
    if leaf == "weight":  # GGUF gives every tensor this suffix
        return stem.startswith("rope_f") and _is_named(_RECOMPUTED, stem)
    may_be_mask = leaf in ("bias", "mask") or tensor.role is Role.CONSTANT  # GPT-2's is a "bias"
    if may_be_mask and _is_mask_shaped(tensor.shape):
        return True
    return _is_named(_RECOMPUTED, leaf)


def _is_mask_shaped(shape: Shape) -> bool:
    """Return whether a shape is 1 × 1 × N × N, as that of a causal mask is."""
    return len(shape) == 4 and shape[:2] == (1, 1) and shape[2] == shape[3] > 1


def may_be_adapter(tensors: Sequence[Tensor]) -> bool:
    """Return whether a sample of the names shows an adapter. Every listing asks this."""
    return sample_mentions(tensors, _ADAPTER_MARKS, _NAMES_SAMPLED)


def sample_mentions(tensors: Sequence[Tensor], words: Sequence[str], count: int) -> bool:
    """Return whether any of about `count` evenly spaced names has one of these words."""
    stride = len(tensors) // count | 1  # odd, so it meets both of each pair of tensors
    names = " ".join(tensor.name for tensor in tensors[::stride])
    return any(word in names for word in words)


def is_counter(tensor: Tensor) -> bool:
    """Return whether a tensor counts steps or batches, so that how far it moves means nothing."""
    names = _FLOAT_COUNTERS if tensor.dtype.holds_reals else _INTEGER_COUNTERS
    return tensor.elements == 1 and _is_named(names, tensor.name.rpartition(".")[2])
