"""Allows for what llama.cpp's converter changes in a model's settings by design."""

from collections.abc import Iterator

from ckptscope.compare.settings.difference import SettingDifference
from ckptscope.compare.settings.model_config import (
    ROPE_DEFAULTS,
    ROPE_TENSOR,
    TOKENIZER,
    ModelConfig,
    Values,
)
from ckptscope.model.settings.config import from_config
from ckptscope.model.tokenizer.from_gguf import GgufTokenizer

_ROPE_TYPES_IN_METADATA = ("default", "linear", "yarn")
_ROPE_TYPES_IN_TENSOR = ("llama3", "longrope")
_FOR_EACH_TOKEN = ("tokenizer.ggml.scores", "tokenizer.ggml.token_type")


def make_comparable(first: ModelConfig, second: ModelConfig, a: Values, b: Values) -> None:
    """Edit both sides' settings, so that what a GGUF only stores differently compares equal."""
    if first.is_gguf and second.is_gguf:
        _cut_to_shared_tokens(a, b)
    elif second.is_gguf:
        _allow_for_converter(a, b, has_rope_tensor=ROPE_TENSOR in second.settings.values)
    elif first.is_gguf:
        _allow_for_converter(b, a, has_rope_tensor=ROPE_TENSOR in first.settings.values)


def _cut_to_shared_tokens(a: Values, b: Values) -> None:
    for name in _FOR_EACH_TOKEN:
        if isinstance(a.get(name), list) and isinstance(b.get(name), list):
            shared = min(len(a[name]), len(b[name]))
            a[name], b[name] = a[name][:shared], b[name][:shared]


def _allow_for_converter(original: Values, converted: Values, has_rope_tensor: bool) -> None:
    rope_type = original.get("rope_type")
    has_lost_tensor = rope_type in _ROPE_TYPES_IN_TENSOR and not has_rope_tensor
    if rope_type not in _ROPE_TYPES_IN_METADATA and not has_lost_tensor:
        original.pop("rope_type", None)
    if rope_type not in _ROPE_TYPES_IN_METADATA or converted.get("rope_type") != rope_type:
        original.pop("rope_factor", None)
    if "rope_theta" not in original and converted.get("rope_theta") == ROPE_DEFAULTS["rope_theta"]:
        del converted["rope_theta"]
    for name, value in original.items():
        if isinstance(value, list) and name in converted and converted[name] in value:
            original[name] = converted[name]  # it keeps one of several end tokens


def must_keep(name: str, source: ModelConfig, release: ModelConfig) -> bool:
    """Return whether a GGUF that lacks a setting has lost it. It has no use for most."""
    if name == "eos_token_id":  # the converter takes it from the tokenizer
        return release.is_gguf and all(TOKENIZER in side.files for side in (source, release))
    return release.is_gguf and name in ("rope_factor", "pooling")


def other_stop_tokens(source: ModelConfig, release: ModelConfig) -> Iterator[SettingDifference]:
    """Yield a folder's stop tokens, if llama.cpp misses one or also stops at an ordinary token."""
    original, converted = source.tokenizer, release.tokenizer
    if source.is_gguf or original is None or not isinstance(converted, GgufTokenizer):
        return
    stated = from_config(source.generation).ids("eos_token_id")
    special = {*stated, *original.special_ids.values(), *converted.whole_tokens.values()}
    if not (set(stated) <= converted.stop_ids <= special):
        yield SettingDifference(
            "generation_config.eos_token_id", stated, sorted(converted.stop_ids)
        )
