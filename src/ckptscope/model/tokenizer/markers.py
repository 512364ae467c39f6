"""Finds the markers in a chat prompt: the tokens, or would-be tokens, that set its turns apart."""

import re
from collections.abc import Iterable

from ckptscope.model.tokenizer.tokenizer import Tokenizer

_BRACKETED = re.compile(r"<<?[^<>\s]{1,60}>>?|\[/?[A-Z_]{2,40}\]")
# A prompt may also have tags such as <think>, which many models read as plain text.
_MEANT_AS_TOKEN = re.compile(
    r"<[|｜].+>|<.+[|｜]>|</?s>|<[be]os>|<(start|begin|end)_of_\w+>|<[A-Z_]+_TOKEN>"
)
# Zephyr, TinyLlama, Tülu, OLMo and Falcon 3 were trained on these in pieces.
_TRAINED_AS_TEXT = ("<|system|>", "<|user|>", "<|assistant|>")


def markers_in(text: str, tokenizer: Tokenizer) -> list[str]:
    """Return a text's markers in their order: its whole tokens, and what should be such."""
    whole = [token for token in tokenizer.whole_tokens if token.strip() and token in text]
    pattern = _any_of(whole, _BRACKETED.pattern)
    return [found for found in pattern.findall(text) if _is_marker(found, tokenizer)]


def _any_of(texts: Iterable[str], otherwise: str) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join([*map(re.escape, longest_first), otherwise]))


def _is_marker(text: str, tokenizer: Tokenizer) -> bool:
    if text in tokenizer.whole_tokens:
        # An ordinary word can be an added token too.
        return not text.strip().isalnum() or text in tokenizer.named_tokens.values()
    if text in tokenizer.ids:
        return True
    return _MEANT_AS_TOKEN.fullmatch(text) is not None and text not in _TRAINED_AS_TEXT
