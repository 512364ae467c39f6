"""Finds how two models' settings differ. What only one of them has is not compared."""

import difflib
import re
from dataclasses import dataclass, field
from itertools import islice
from math import isclose, isnan
from typing import Any, TypeGuard

from ckptscope.compare.model_config import ROPE_DEFAULTS, ModelConfig
from ckptscope.core.formatting import clip, plural

_WORTH_MENTION = ("rope_theta", "eos_token_id", "chat_template", "tokens")
_ROPE_TYPES_IN_METADATA = ("default", "linear", "yarn")  # a GGUF holds the others as a tensor
# Templates are often one long line, so each tag counts as a line.
_END_OF_LINE_OR_TAG = re.compile(r"(?<=\n)|(?<=%\})(?!\n)|(?<=\}\})(?!\n)")
_MOST_LINES_COMPARED = 2000
_MOST_LINES_SHOWN = 12
_MOST_IDS_SHOWN = 3
_FLOAT32_PRECISION = 2e-7
_LARGEST_COMPARED = 1e300  # a larger integer may overflow a float


@dataclass(frozen=True)
class SettingDifference:
    """A setting with its value on each side, and for a text or a list, where the two part."""

    name: str
    a: Any
    b: Any
    lines: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class SettingsComparison:
    """The settings that differ, how many were compared, and weighty ones that one side lacks."""

    differences: list[SettingDifference]
    compared: int
    one_sided: list[str]


def compare_settings(first: ModelConfig, second: ModelConfig) -> SettingsComparison:
    """Compare the settings that both models have, whether stated or by their class's default."""
    across_formats = first.is_gguf != second.is_gguf
    a = first.flattened(across_formats)
    b = second.flattened(across_formats)
    if across_formats and second.is_gguf:
        _allow_for_converter(original=a, converted=b)
    elif across_formats:
        _allow_for_converter(original=b, converted=a)

    stated = [*first.stated_names(across_formats), *second.stated_names(across_formats)]
    shared = [name for name in dict.fromkeys([*stated, *a]) if name in a and name in b]
    differing = [name for name in shared if not _is_same(a[name], b[name])]
    # A default that both leave unsaid is not worth counting.
    compared = len(set(shared).intersection([*stated, *differing]))
    if not compared:
        return SettingsComparison([], 0, [])
    differences = [_difference(name, a[name], b[name]) for name in differing]
    one_sided = [name for name in _WORTH_MENTION if (name in a) != (name in b)]
    one_sided += sorted(name for name in a.keys() ^ b.keys() if name.endswith(".tokens"))
    return SettingsComparison(differences, compared, one_sided)


def _allow_for_converter(original: dict[str, Any], converted: dict[str, Any]) -> None:
    """Remove from both sides' settings what llama.cpp's converter changes by design."""
    if original.get("rope_type") not in _ROPE_TYPES_IN_METADATA:
        original.pop("rope_type", None)
    if "rope_theta" not in original and converted["rope_theta"] == ROPE_DEFAULTS["rope_theta"]:
        del converted["rope_theta"]
    for name, value in original.items():
        if isinstance(value, list) and name in converted and converted[name] in value:
            original[name] = converted[name]  # it keeps one of several end tokens
    tokens, converted_tokens = original.get("tokens"), converted.get("tokens")
    if _is_vocabulary(tokens) and _is_vocabulary(converted_tokens):
        converted["tokens"] = _as_before_conversion(converted_tokens, tokens)


def _as_before_conversion(converted: dict[int, str], original: dict[int, str]) -> dict[int, str]:
    """Return a GGUF's tokens without its padding, and with `▁` where it wrote a space for one."""
    tokens = {}
    for token_id, token in converted.items():
        if token_id not in original:
            if not str(token).startswith("[PAD"):
                tokens[token_id] = token
        elif original[token_id].replace("▁", " ") == token:
            tokens[token_id] = original[token_id]
        else:
            tokens[token_id] = token
    return tokens


def _is_vocabulary(value: object) -> TypeGuard[dict[int, str]]:
    """Return whether this is tokens by id. A config may have a `tokens` of its own."""
    return isinstance(value, dict) and all(type(key) is int for key in islice(value, 1))


def _is_same(a: object, b: object) -> bool:
    """Return whether two values are equal. A GGUF keeps its numbers as float32."""
    if a == b:
        return True
    if not (isinstance(a, int | float) and isinstance(b, int | float)):
        return False
    are_integers = isinstance(a, int) and isinstance(b, int)
    if are_integers or max(abs(a), abs(b)) > _LARGEST_COMPARED:
        return False
    return isclose(a, b, rel_tol=_FLOAT32_PRECISION) or (isnan(a) and isnan(b))


def _difference(name: str, a: Any, b: Any) -> SettingDifference:
    if name.endswith("tokens") and _is_vocabulary(a) and _is_vocabulary(b):
        sizes = (plural(len(a), "token"), plural(len(b), "token"))
        return SettingDifference(name, *sizes, _differing_tokens(a, b))
    if name.endswith("chat_template") and isinstance(a, str) and isinstance(b, str):
        return SettingDifference(name, a, b, _differing_lines(a, b))
    return SettingDifference(name, a, b)


def _differing_tokens(a: dict[int, str], b: dict[int, str]) -> list[str]:
    every_id = sorted(a.keys() | b.keys())
    ids = [token_id for token_id in every_id if a.get(token_id) != b.get(token_id)]
    lines = [plural(len(ids), "id differs", "ids differ")]
    for token_id in ids[:_MOST_IDS_SHOWN]:
        lines.append(f"id {token_id}: {a.get(token_id, 'none')!r} → {b.get(token_id, 'none')!r}")
    return lines


def _differing_lines(a: str, b: str) -> list[str]:
    lines_a = _END_OF_LINE_OR_TAG.split(a)[:_MOST_LINES_COMPARED]
    lines_b = _END_OF_LINE_OR_TAG.split(b)[:_MOST_LINES_COMPARED]
    hunks = islice(difflib.unified_diff(lines_a, lines_b, n=0), 2, None)  # after the files' names
    changed = [line for line in hunks if not line.startswith("@")]
    shown = [f"{line[0]} {clip(line[1:])}" for line in changed[:_MOST_LINES_SHOWN]]
    if len(changed) > _MOST_LINES_SHOWN:
        shown.append(f"and {plural(len(changed) - _MOST_LINES_SHOWN, 'more line')}")
    return shown
