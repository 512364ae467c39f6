"""Finds the ids that stand for other tokens in one vocabulary than in another."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ckptscope.model.tokenizer.documents import SPACE_MARK
from ckptscope.model.tokenizer.from_gguf import GgufTokenizer
from ckptscope.model.tokenizer.tokenizer import Tokenizer

_PADDING = re.compile(r"\[PAD\d+\]")  # what the converter calls a row that has no token


@dataclass(frozen=True)
class VocabularyChange:
    """How a second vocabulary differs from a first.

    Attributes:
        added: The tokens at ids that had none.
        changed: The ids that have another token now, or none.
    """

    added: Mapping[int, str] = field(default_factory=dict)
    changed: frozenset[int] = frozenset()


def compare_vocabularies(a: Tokenizer, b: Tokenizer) -> VocabularyChange:
    """Compare two vocabularies, allowing for how llama.cpp's converter spells and pads one."""
    if a.tokens == b.tokens:
        return VocabularyChange()
    old, new = _without_padding(a), _without_padding(b)
    changed = {number for number in old if old[number] != new.get(number)}
    if isinstance(b, GgufTokenizer) and not isinstance(a, GgufTokenizer):
        changed = {number for number in changed if new.get(number) != _respelled(old[number], b)}
    elif isinstance(a, GgufTokenizer) and not isinstance(b, GgufTokenizer):
        changed = {
            number for number in changed if old[number] != _respelled(new.get(number, ""), a)
        }
    added = {number: new[number] for number in sorted(new.keys() - old.keys())}
    return VocabularyChange(added, frozenset(changed))


def _without_padding(tokenizer: Tokenizer) -> Mapping[int, str]:
    if not isinstance(tokenizer, GgufTokenizer):
        return tokenizer.tokens
    return {
        number: text for number, text in tokenizer.tokens.items() if not _PADDING.fullmatch(text)
    }


def _respelled(token: str, converted: GgufTokenizer) -> str:
    """Return the other spelling that the converter may give a token."""
    if converted.kind != "bert":
        return token.replace(SPACE_MARK, " ")
    if token.startswith("##"):
        return token.removeprefix("##")
    return SPACE_MARK + token
