"""Reads the settings in a GGUF's metadata, under transformers' names for them."""

from collections.abc import Callable, Mapping
from typing import Any

from ckptscope.core.manifest import LongArray
from ckptscope.model.settings.record import Settings

# Keys, without the architecture before them, and the settings that they are.
_NAMES = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "moe_intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "v_head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.q_lora_rank": "q_lora_rank",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "pooling_type": "pooling",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "rope_factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "tokenizer.ggml.bos_token_id": "bos_token_id",
    "tokenizer.ggml.eos_token_id": "eos_token_id",
    "tokenizer.ggml.padding_token_id": "pad_token_id",
    "tokenizer.ggml.unknown_token_id": "unk_token_id",
    "tokenizer.ggml.add_bos_token": "add_bos_token",
    "tokenizer.ggml.add_eos_token": "add_eos_token",
    "tokenizer.ggml.tokens": "tokens",
    "tokenizer.chat_template": "chat_template",
}
_POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # as sentence-transformers names them
ARCHITECTURE = "general.architecture"
_ABOUT_THE_FILE = ("general.", "split.", "quantize.")


def from_gguf(metadata: Mapping[str, Any], read_whole: Callable[[str], list[Any]]) -> Settings:
    """Return the settings in a GGUF's metadata.

    Args:
        metadata: Its keys and values.
        read_whole: Reads the long array under a key. Only the architecture's own are read; the
            tokenizer's stay in the file.
    """
    architecture = str(metadata.get(ARCHITECTURE, ""))
    values: dict[str, Any] = {ARCHITECTURE: architecture}
    for key, value in metadata.items():
        if key.startswith(_ABOUT_THE_FILE):
            continue
        bare_key = key.removeprefix(f"{architecture}.")
        if isinstance(value, LongArray) and bare_key != key:  # it has an item for each layer
            value = read_whole(key)
        name = _NAMES.get(bare_key, bare_key)
        values[name] = setting_as_shared(name, value)
    return Settings(values, {})


def is_shared_name(name: str) -> bool:
    """Return whether a name is that of a setting which both a config and a GGUF have."""
    return name in _NAMES.values()


def key_of_setting(name: str, architecture: str) -> str | None:
    """Return the key under which a GGUF has a setting, if the setting has a shared name."""
    for key, setting in _NAMES.items():
        if setting == name:
            return key if key.startswith("tokenizer.") else f"{architecture}.{key}"
    return None


def setting_as_shared(name: str, value: Any) -> Any:
    """Return a GGUF's value for a setting as a config has it, where that has other words for it."""
    if name == "rope_type" and value == "none":
        return "default"
    if name == "pooling" and type(value) is int:
        return _POOLING_MODES.get(value, value)
    return value


def setting_as_stored(name: str, value: Any) -> Any:
    """Return a setting's value as a GGUF has it, where that has other words for it."""
    if name == "rope_type" and value == "default":
        return "none"
    if name == "pooling":
        return next((number for number, mode in _POOLING_MODES.items() if mode == value), value)
    return value
