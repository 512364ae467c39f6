"""What a folder's tokenizer becomes in a program that doesn't take `tokenizer.json` as it stands.

A release that such a program made tokenizes a few texts unlike its base, and nobody can help it.
"""

import re
from collections.abc import Iterator

from ckptscope.model.tokenizer.documents import (
    SPACE_MARK,
    TO_SPACE_MARKS,
    Document,
    byte_level,
    stage,
    steps_of,
    table,
    tables,
)
from ckptscope.model.tokenizer.tokenizer import Reading

_STAGES = ("normalizer", "pre_tokenizer")
_SINGLE_DIGITS = {"type": "Digits", "individual_digits": True}
_JOINED_DIGIT = re.compile(r".[0-9]|[0-9].")


def in_transformers_5(document: Document, class_steps: Document, saved: Document) -> Reading:
    """Return a tokenizer with the steps of its class; where those aren't known, with a save's."""
    steps = class_steps or {name: saved.get(name) for name in _STAGES}
    reason = "transformers 5 reads both with the steps of their class, and has saved those"
    return Reading(document | steps, reason)


def in_llama_cpp(document: Document, was_rewritten_by_class: bool) -> Iterator[Reading]:
    """Yield the nearest to a tokenizer that llama.cpp can come."""
    yield Reading(_within_gguf(document), "llama.cpp has no way to do as the base does there")
    if was_rewritten_by_class and _has_lost_digit_splitting(document):
        steps = stage("pre_tokenizer", [_SINGLE_DIGITS, byte_level()])
        reason = (
            "the vocabulary was made with digits split off, which transformers 5 drops on saving"
        )
        yield Reading(document | steps, reason)


def _within_gguf(document: Document) -> Document:
    """Return a tokenizer without what a GGUF can't say of one."""
    normalizer = [step for step in steps_of(document, "normalizer") if step.get("type") != "NFC"]
    pre_tokenizer = steps_of(document, "pre_tokenizer")
    if table(document.get("model")).get("byte_fallback") and _marks_start(pre_tokenizer):
        # llama.cpp marks the start of every stretch of text, even one that starts with a space.
        normalizer += [{"type": "Prepend", "prepend": SPACE_MARK}, TO_SPACE_MARKS]
        pre_tokenizer = []
    as_they_stand = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [token | as_they_stand for token in tables(document.get("added_tokens"))]
    steps = stage("normalizer", normalizer) | stage("pre_tokenizer", pre_tokenizer)
    return document | steps | {"added_tokens": added}


def _marks_start(pre_tokenizer: list[Document]) -> bool:
    marking = (step for step in pre_tokenizer if step.get("type") == "Metaspace")
    return any(step.get("prepend_scheme") != "never" for step in marking)


def _has_lost_digit_splitting(document: Document) -> bool:
    """Return whether it splits as GPT-2 does, though no token joins a digit to anything."""
    if steps_of(document, "pre_tokenizer") != [byte_level()]:
        return False
    added = {token.get("content") for token in tables(document.get("added_tokens"))}
    vocabulary = table(table(document.get("model")).get("vocab"))
    return not any(_JOINED_DIGIT.search(text) for text in vocabulary if text not in added)
