"""Reads the settings in a `config.json`, and matches the patterns that a config may have."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ckptscope.core.errors import malformed
from ckptscope.core.formatting import clip
from ckptscope.model.settings.record import Settings

# Other architectures' keys for each setting, in order of preference.
SYNONYMS = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers", "depth", "num_blocks"),
    "hidden_size": ("n_embd", "d_model", "dim", "emb_dim", "embed_dim"),
    "num_attention_heads": (
        "n_head",
        "n_heads",
        "num_heads",
        "attention_heads",
        "decoder_attention_heads",
    ),
    "num_key_value_heads": ("num_kv_heads", "n_kv_heads", "n_head_kv", "kv_n_heads"),
    "head_dim": ("d_kv", "d_head", "kv_channels", "attention_head_dim"),
    "intermediate_size": ("n_inner", "d_ff", "ffn_dim", "ffn_hidden_size", "d_inner"),
    "max_position_embeddings": (
        "n_positions",
        "max_seq_len",
        "max_target_positions",
        "seq_length",
        "n_ctx",
    ),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "moe_topk", "moe_top_k", "moe_k", "top_k_experts"),
    "num_nextn_predict_layers": ("num_mtp_layers", "mtp_num_layers", "num_mtp_modules"),
    "rms_norm_eps": ("norm_eps",),
    "rope_theta": ("rotary_emb_base",),
    "dtype": ("torch_dtype",),
    "state_size": ("mamba_d_state", "ssm_state_size"),
    "conv_kernel": ("mamba_d_conv",),
    "expand": ("mamba_expand",),
    "n_groups": ("mamba_n_groups",),
}
_PART = re.compile(r"\w+_config|encoder|decoder")
_NOT_PARTS = ("quantization_config", "compression_config", "attn_config", "ffn_config")
_DEEPEST = 3
_OWN_MODEL = ("AutoConfig", "AutoModel")  # other keys are for a tokenizer or a processor
PIPELINE_PART = "pipeline_config"  # a config with this part has a whole config in each other part
# The keys of a rope table that need no `rope_` before them.
_ROPE_AS_NAMED = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
_TIMEOUT_SECONDS = 0.2  # a config's pattern may be slow, on purpose or by mistake


def from_config(config: Mapping[str, Any], depth: int = 0) -> Settings:
    """Return the settings that a config states. `depth` is how deeply it is nested in its file."""
    values = {}
    parts = {}
    for key, value in config.items():
        if depth < _DEEPEST and _is_part(key, value):
            parts[key] = from_config(value, depth + 1)
        else:
            values[key] = value
    _rename_synonyms(values)
    _flatten_rope(values)
    return Settings(values, parts)


def _is_part(key: str, value: object) -> bool:
    """Return whether an entry is the config of a part of the model, such as its vision tower."""
    return isinstance(value, dict) and _PART.fullmatch(key) is not None and key not in _NOT_PARTS


def _rename_synonyms(values: dict[str, Any]) -> None:
    """Give each setting Llama's name for it."""
    for name, synonyms in SYNONYMS.items():
        stated = [key for key in synonyms if values.get(key) is not None]
        if stated and values.get(name) is None:
            values[name] = values.pop(stated[0])


def _flatten_rope(values: dict[str, Any]) -> None:
    """Replace `rope_scaling` and the newer `rope_parameters` by the settings in them."""
    rope: dict[str, Any] = {}
    for key in ("rope_scaling", "rope_parameters"):
        table = values.pop(key, None)
        if isinstance(table, dict):
            rope |= table

    # A model with two types of layer has a table for each.
    sliding = rope.pop("sliding_attention", None)
    if isinstance(sliding, dict):
        values["rope_local_base_freq"] = sliding.get("rope_theta")
    if isinstance(rope.get("full_attention"), dict):
        rope |= rope.pop("full_attention")

    if rope or "rope_theta" in values:
        rope_type = rope.pop("rope_type", None)
        older_type = rope.pop("type", None)
        values["rope_type"] = rope_type or older_type or "default"
    for key, value in rope.items():
        name = key if key in _ROPE_AS_NAMED else f"rope_{key}"
        values[name] = value


def names_library_class(config: Mapping[str, Any]) -> bool:
    """Return whether a config is for a class of transformers or diffusers, and not its own code."""
    own_classes = config.get("auto_map")
    if isinstance(own_classes, dict) and any(key.startswith(_OWN_MODEL) for key in own_classes):
        return False
    return "model_type" in config or "_class_name" in config


def with_changes(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config with these settings changed, in its language model's part too.

    That part keeps its own class.
    """
    if not config:
        return {}
    changed = {**config, **changes}
    text_config = config.get("text_config")
    if isinstance(text_config, dict):
        of_text = {key: value for key, value in changes.items() if key != "architectures"}
        changed["text_config"] = {**text_config, **of_text}
    return changed


def pattern_matches(pattern: str, text: str) -> bool:
    """Return whether a config's regular expression matches the start of a text, as `re.match`.

    Raises:
        DamageError: The pattern is not valid, or takes too long.
    """
    import regex

    try:
        return _compiled(pattern).match(text, timeout=_TIMEOUT_SECONDS) is not None
    except (regex.error, TimeoutError, RecursionError, OverflowError):
        why = f"its pattern {clip(pattern, 60)!r} is not valid, or never ends"
        raise malformed("the config", why) from None


@lru_cache(maxsize=50_000)  # regex's own cache holds 500, and a config may have one for each layer
def _compiled(pattern: str) -> Any:
    import regex

    return regex.compile(pattern)
