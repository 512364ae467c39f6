"""How two models' settings differ. What only one of them states is not compared."""

import difflib
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from math import isclose, isnan
from typing import Any, NamedTuple, TypeGuard

from ckptscope.core.errors import CkptscopeError
from ckptscope.core.formatting import clip, plural
from ckptscope.model.settings.gguf import ARCHITECTURE
from ckptscope.model.settings.record import Settings
from ckptscope.model.settings.tokenizer import Tokenizer

_NOISE = re.compile(
    r"(.*\.)?(_(?!class_name).*|\w*_version|(torch_)?dtype|use_cache|gradient_checkpointing"
    r"|name_or_path|auto_map|return_dict|output_(attentions|hidden_states))"
)
# What a config and its GGUF must agree on. The converter reworks other settings, such as sizes.
_CONVERTED_AS_IT_IS = re.compile(
    r"num_(hidden_layers|attention_heads|key_value_heads|experts|experts_per_tok)|hidden_size"
    r"|(original_)?max_position_embeddings|rms_norm_eps|layer_norm_epsilon|sliding_window"
    r"|rope_(theta|local_base_freq|type|factor)|(bos|eos|pad|unk)_token_id|add_[be]os_token"
    r"|tokens|chat_template"
)
_WORTH_MENTION = ("rope_theta", "eos_token_id", "chat_template", "tokens")
_ROPE_DEFAULTS = {"rope_theta": 10_000.0, "rope_type": "default"}  # llama.cpp's, and Llama's
_GENERATION_DEFAULTS = {
    "do_sample": False,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 50,
    "repetition_penalty": 1.0,
    "num_beams": 1,
}
_ROPE_TYPES_IN_METADATA = ("default", "linear", "yarn")  # a GGUF holds the others as a tensor
_MOST_LINES = 12


class ModelConfig(NamedTuple):
    """All that a model says of itself."""

    settings: Settings
    tokenizer: Tokenizer | None = None
    generation: Mapping[str, Any] = {}
    unread: Sequence[CkptscopeError] = ()  # for each file that is there, and can't be read


class SettingDifference(NamedTuple):
    name: str
    a: Any
    b: Any
    lines: list[str]  # of a text or a list, where the two part


class SettingsComparison(NamedTuple):
    differences: list[SettingDifference]
    compared: int
    one_sided: list[str]  # weighty settings that only one side states


def compare_settings(first: ModelConfig, second: ModelConfig) -> SettingsComparison:
    is_converted = (ARCHITECTURE in first.settings.values) != (
        ARCHITECTURE in second.settings.values
    )
    a, b = (_flattened(side, is_converted) for side in (first, second))
    if is_converted:
        _align(*((b, a) if ARCHITECTURE in first.settings.values else (a, b)))
    shared = [name for name in a if name in b]
    return SettingsComparison(
        list(filter(None, (_difference(name, a[name], b[name]) for name in shared))),
        len(shared),
        [name for name in _WORTH_MENTION if shared and (name in a) != (name in b)],
    )


def _flattened(stated: ModelConfig, is_converted: bool) -> dict[str, Any]:
    """The language model's settings have no prefix."""
    settings, tokenizer, generation, _ = stated
    values = {**_with_parts(settings, settings.text, ""), **settings.text.values}
    if ARCHITECTURE in values:
        values = (
            _ROPE_DEFAULTS | {"num_key_value_heads": values.get("num_attention_heads")} | values
        )
        if isinstance(tokens := values.get("tokens"), list):
            values["tokens"] = dict(enumerate(tokens))
    if settings.text.model_type == "llama":
        values = _ROPE_DEFAULTS | values
    if tokenizer:
        own = {**tokenizer.special_ids, **tokenizer.flags}
        # The converter takes the tokenizer's ids before the config's.
        values |= {
            name if is_converted or name not in values else f"tokenizer.{name}": value
            for name, value in own.items()
        }
        values |= {"tokens": tokenizer.tokens} if tokenizer.has_vocabulary else {}
        values |= {"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}
    generation = {**_GENERATION_DEFAULTS, **generation} if generation else {}
    values |= {f"generation_config.{name}": value for name, value in generation.items()}
    values |= {
        name: ids[0]
        for name, ids in values.items()
        if name.endswith("_id") and isinstance(ids, list) and len(ids) == 1
    }
    if is_converted:
        return {
            name: value
            for name, value in values.items()
            if _is_carried_over(name, value, settings.text)
        }
    return {name: value for name, value in values.items() if not _NOISE.fullmatch(name)}


def _with_parts(settings: Settings, left_out: Settings, prefix: str) -> dict[str, Any]:
    values = (
        {}
        if settings is left_out
        else {prefix + name: value for name, value in settings.values.items()}
    )
    for key, part in settings.parts.items():
        values |= _with_parts(part, left_out, f"{prefix}{key}.")
    return values


def _is_carried_over(name: str, value: Any, settings: Settings) -> bool:
    if name == "num_key_value_heads" and (
        settings.number("kv_lora_rank") or "multi_query" in settings.values
    ):
        return False
    if name == "num_hidden_layers" and settings.number("num_nextn_predict_layers"):
        return False
    if name.endswith(("_id", "_token")):
        return value is not None and _CONVERTED_AS_IT_IS.fullmatch(name) is not None
    return bool(value and not isinstance(value, list) and _CONVERTED_AS_IT_IS.fullmatch(name))


def _align(original: dict[str, Any], converted: dict[str, Any]) -> None:
    """Allows for what the converter does by design."""
    if original.get("rope_type") not in _ROPE_TYPES_IN_METADATA:
        original.pop("rope_type", None)
    if "rope_theta" not in original and converted["rope_theta"] == _ROPE_DEFAULTS["rope_theta"]:
        del converted["rope_theta"]
    for name, value in original.items():
        if (
            isinstance(value, list) and name in converted and converted[name] in value
        ):  # one of several end tokens
            original[name] = converted[name]
    tokens, theirs = original.get("tokens"), converted.get("tokens")
    if _is_token_list(tokens) and _is_token_list(theirs):
        converted["tokens"] = {
            number: tokens[number] if tokens.get(number, "").replace("▁", " ") == token else token
            for number, token in theirs.items()
            if number in tokens or not str(token).startswith("[PAD")
        }


def _difference(name: str, a: Any, b: Any) -> SettingDifference | None:
    if a == b or ((isinstance(a, float) or isinstance(b, float)) and _is_same_number(a, b)):
        return None
    if name == "tokens" and _is_token_list(a) and _is_token_list(b):
        ids = [number for number in sorted(a.keys() | b.keys()) if a.get(number) != b.get(number)]
        lines = [
            f"id {number}: {a.get(number, 'none')!r} → {b.get(number, 'none')!r}"
            for number in ids[:3]
        ]
        return SettingDifference(
            name,
            plural(len(a), "token"),
            plural(len(b), "token"),
            [f"{plural(len(ids), 'id differs', 'ids differ')}", *lines],
        )
    is_text = isinstance(a, str) and isinstance(b, str) and name.endswith("chat_template")
    return SettingDifference(name, a, b, _text_difference(a, b) if is_text else [])


def _is_token_list(value: object) -> TypeGuard[dict[int, str]]:
    """A config may have a `tokens` of its own."""
    return isinstance(value, dict) and all(type(number) is int for number in islice(value, 1))


def _is_same_number(a: object, b: object) -> bool:
    """A GGUF keeps its numbers as float32."""
    if (
        not (isinstance(a, int | float) and isinstance(b, int | float))
        or max(abs(a), abs(b)) > 1e300
    ):
        return False
    return isclose(a, b, rel_tol=2e-7) or (isnan(a) and isnan(b))


def _text_difference(a: str, b: str) -> list[str]:
    """Templates are often one long line, so each tag counts as a line."""
    pieces = (re.split(r"(?<=\n)|(?<=%\})(?!\n)|(?<=\}\})(?!\n)", text)[:2000] for text in (a, b))
    changed = [
        line
        for line in list(difflib.unified_diff(next(pieces), next(pieces), n=0))[2:]
        if line[0] != "@"
    ]
    more = (
        [f"and {plural(len(changed) - _MOST_LINES, 'more line')}"] if changed[_MOST_LINES:] else []
    )
    return [f"{line[0]} {clip(line[1:])}" for line in changed[:_MOST_LINES]] + more
