"""Distinguishes the changes of settings that a release is expected to have from mistakes."""

from ckptscope.compare.settings.difference import SettingDifference
from ckptscope.compare.settings.model_config import IDS_IN_CONFIG, ModelConfig
from ckptscope.compare.settings.vocabulary import VocabularyChange
from ckptscope.layouts.names import GENERATION_CONFIG
from ckptscope.model.quantization.config_files import QUANTIZATION_KEYS


def why_expected(
    difference: SettingDifference, base: ModelConfig, release: ModelConfig, change: VocabularyChange
) -> str:
    """Return why a release may differ from its base in this way, or "" if it may not."""
    name = difference.name.rpartition(".")[2]
    if name in QUANTIZATION_KEYS:
        return "it follows the weights"
    if name == "vocab_size" and _has_row_for_each_token(difference.b, release):
        return "every token has its row"
    if name == "tie_word_embeddings" and not difference.b and release.has_own_head:
        return "it stores a head of its own"
    is_new_token = difference.a is None or _ids(difference.b) & change.added.keys()
    if name == "pad_token_id" and is_new_token:
        return "it was given a token to pad with"
    if name in IDS_IN_CONFIG and _follows_tokenizer(difference, name, base, release):
        return "the base's tokenizer says so, and a Trainer makes the configs agree"
    return ""


def _has_row_for_each_token(rows: object, release: ModelConfig) -> bool:
    tokenizer = release.tokenizer
    if tokenizer is None or not tokenizer.has_vocabulary or not isinstance(rows, int):
        return False
    return max(tokenizer.tokens) < rows


def _follows_tokenizer(
    difference: SettingDifference, name: str, base: ModelConfig, release: ModelConfig
) -> bool:
    """Return whether a config's special id has become the tokenizer's, with no stop token lost."""
    if base.tokenizer is None or release.is_gguf:
        return False
    old, new = _ids(difference.a), _ids(difference.b)
    own = _ids(base.tokenizer.special_ids.get(name))
    stop_setting = "eos_token_id"  # the one at which generation stops
    if GENERATION_CONFIG in release.files:
        stop_setting = "generation_config.eos_token_id"
    if difference.name == stop_setting:
        return new == old | own
    return new == own and (name != "eos_token_id" or bool(new))


def _ids(value: object) -> set[int]:
    return {item for item in (value if isinstance(value, list) else [value]) if type(item) is int}
