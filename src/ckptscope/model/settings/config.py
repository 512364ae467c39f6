"""Settings from a `config.json`."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ckptscope.core.errors import malformed
from ckptscope.core.formatting import clip
from ckptscope.model.settings.record import Settings

# Other architectures' keys for each setting, in order of preference.
_SYNONYMS = {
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
_NO_PART = ("quantization_config", "compression_config", "attn_config", "ffn_config")
_DEEPEST = 3
_PATIENCE_SECONDS = 0.2


def from_config(config: Mapping[str, Any], depth: int = 0) -> Settings:
    values, spelled = dict(config), {}
    parts = {
        key: from_config(values.pop(key), depth + 1)
        for key, value in config.items()
        if isinstance(value, dict)
        and _PART.fullmatch(key)
        and key not in _NO_PART
        and depth < _DEEPEST
    }
    for name, synonyms in _SYNONYMS.items():
        own = next((key for key in (name, *synonyms) if values.get(key) is not None), name)
        if own != name:
            values[name], spelled[name] = values.pop(own), own
    return Settings(values | _rope(values), spelled, parts)


def with_changes(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config with these settings changed, in its language model's part too."""
    if not config:
        return {}
    changed = {**config, **changes}
    if isinstance(text_config := config.get("text_config"), dict):
        changed["text_config"] = {**text_config, **changes}
    return changed


def _rope(values: dict[str, Any]) -> dict[str, Any]:
    """Takes out `rope_scaling` or the newer `rope_parameters`, and gives their settings."""
    tables = [values.pop(key, None) for key in ("rope_scaling", "rope_parameters")]
    table = {
        key: value for table in tables if isinstance(table, dict) for key, value in table.items()
    }
    local = table.pop("sliding_attention", None)
    table |= table.pop("full_attention") if isinstance(table.get("full_attention"), dict) else {}
    found = {"rope_local_base_freq": local.get("rope_theta")} if isinstance(local, dict) else {}
    if table or "rope_theta" in values:
        kinds = [table.pop(key, None) for key in ("rope_type", "type")]
        found["rope_type"] = next(filter(None, kinds), "default")
    as_named = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    return found | {
        key if key in as_named else f"rope_{key}": value for key, value in table.items()
    }


def pattern_matches(pattern: str, text: str) -> bool:
    """As `re.match`. Raises DamageError for a pattern that is not valid or takes too long."""
    import regex

    try:
        return _compiled(pattern).match(text, timeout=_PATIENCE_SECONDS) is not None
    except (regex.error, TimeoutError, RecursionError, OverflowError):
        raise malformed(
            "the config", f"its pattern {clip(pattern, 60)!r} is not valid, or never ends"
        ) from None


@lru_cache(maxsize=50_000)  # regex's own cache holds 500, and a config may have one for each layer
def _compiled(pattern: str) -> Any:
    import regex

    return regex.compile(pattern)
