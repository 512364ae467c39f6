"""Tensors that are no parameters, going by their names and shapes."""

import re
from functools import lru_cache

from ckptscope.model.tensors import Role, Tensor

_BUFFER = (
    r"running_(mean|var)|moving_(mean|variance)|num_batches_tracked"  # running statistics
    r"|embed_(avg|sum)|cluster_(size|usage)|initt?ed"  # those of a codebook
    r"|(causal|attn|attention|future|subsequent|weight|bias)_mask|masked_bias|tril"  # masks
    r"|position_ids|token_type_ids|relative_position_index|relative_coords_table"
    r"|(original_)?inv_freq|_?(cos|sin)_cached|freqs_(cis|cos|sin)"  # rotary tables
    r"|rope_(freqs|factors_\w+)"
    r"|_float_tensor|_extra_state|n_averaged|_baked_embedding_[TD]|\w+_embedding_len"
)


@lru_cache(maxsize=4096)
def _may_be_buffer(leaf: str) -> bool:
    return re.fullmatch(_BUFFER, leaf) is not None


def looks_like_buffer(tensor: Tensor) -> bool:
    stem, _, leaf = tensor.name.rpartition(".")
    if leaf == "weight":  # GGUF gives every tensor this suffix
        return stem.startswith("rope_f") and _may_be_buffer(stem)
    if leaf in ("weight_u", "weight_v"):  # spectral norm's; weight norm's `v` is no vector
        return len(tensor.shape) == 1
    if leaf == "embed":  # updated by averaging, not by gradients
        return stem.endswith("codebook")
    if leaf in ("bias", "mask") or tensor.role is Role.CONSTANT:  # GPT-2 calls its mask a bias
        shape = tensor.shape
        return len(shape) == 4 and shape[:2] == (1, 1) and shape[2] == shape[3] > 1
    return _may_be_buffer(leaf)


def is_buffer(tensor: Tensor) -> bool:
    return tensor.role is Role.BUFFER or looks_like_buffer(tensor)
