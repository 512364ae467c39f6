"""What a folder's tokenizer becomes in a program that doesn't take `tokenizer.json` as it stands.

A release that such a program made tokenizes a few texts unlike its base, which is not a fault.
"""

import re
from collections.abc import Iterator

from ckptscope.model.tokenizer import documents
from ckptscope.model.tokenizer.documents import SPACE_MARK, Document, stage, steps_of, table, tables
from ckptscope.model.tokenizer.tokenizer import Reading

_ON_WHITE_SPACE = ("Prepend", "Replace", "Strip")  # among the types of a normalizer's steps
_SINGLE_DIGITS = {"type": "Digits", "individual_digits": True}
_JOINED_DIGIT = re.compile(r".[0-9]|[0-9].")


def in_transformers_5(document: Document, class_steps: Document, saved: Document) -> Reading:
    """Return a tokenizer with the steps of its class.

    Where those aren't known, it takes from a save only how white space is treated.
    """
    reason = "transformers 5 rewrote tokenizer.json, and itself tokenizes both alike"
    if class_steps:
        return Reading(document | class_steps, reason)
    own, theirs = steps_of(document, "normalizer"), steps_of(saved, "normalizer")
    normalizer = [step for step in own if step.get("type") not in _ON_WHITE_SPACE]
    normalizer += [step for step in theirs if step.get("type") in _ON_WHITE_SPACE]
    steps = stage("normalizer", normalizer) | {"pre_tokenizer": saved.get("pre_tokenizer")}
    return Reading(document | steps, reason)


def in_llama_cpp(document: Document, converted: Document, is_from_class: bool) -> Iterator[Reading]:
    """Yield llama.cpp's closest approximations of a tokenizer.

    Args:
        document: The folder's tokenizer.
        converted: The GGUF's.
        is_from_class: Whether the folder's has the steps of its class, in place of its own.
    """
    nearest = _within_gguf(document)
    yield Reading(nearest, "llama.cpp has no way to reproduce the base there")
    if is_from_class and _has_lost_digit_splitting(document):
        steps = stage("pre_tokenizer", [_SINGLE_DIGITS, documents.byte_level()])
        reason = "the vocabulary was made with digits split off, which transformers 5 drops"
        yield Reading(nearest | steps, reason)
    if _has_lost_scores(document) and _is_sentencepiece_bpe(converted):
        model = document["model"] | {"merges": converted["model"]["merges"]}
        reason = "transformers 5 ranks SentencePiece's merges by their ids, and not by their scores"
        yield Reading(nearest | {"model": model}, reason)


def _within_gguf(document: Document) -> Document:
    """Return a tokenizer without what a GGUF can't say of one."""
    normalizer = [step for step in steps_of(document, "normalizer") if step.get("type") != "NFC"]
    pre_tokenizer = steps_of(document, "pre_tokenizer")
    if _is_sentencepiece_bpe(document) and _marks_start(pre_tokenizer):
        # llama.cpp marks the start of every stretch of text, even one that starts with a space.
        normalizer += [{"type": "Prepend", "prepend": SPACE_MARK}, documents.TO_SPACE_MARKS]
        pre_tokenizer = []
    elif isinstance(table(document.get("model")).get("vocab"), list):  # Unigram's
        pre_tokenizer.insert(0, {"type": "WhitespaceSplit"})  # llama.cpp drops spaces at the ends
    matched_literally = dict.fromkeys(documents.MATCHING_OPTIONS, False)
    added = [token | matched_literally for token in tables(document.get("added_tokens"))]
    steps = stage("normalizer", normalizer) | stage("pre_tokenizer", pre_tokenizer)
    return document | steps | {"added_tokens": added}


def _is_sentencepiece_bpe(document: Document) -> bool:
    return bool(table(document.get("model")).get("byte_fallback"))


def _marks_start(pre_tokenizer: list[Document]) -> bool:
    marking = (step for step in pre_tokenizer if step.get("type") == "Metaspace")
    return any(step.get("prepend_scheme") != "never" for step in marking)


def _has_lost_digit_splitting(document: Document) -> bool:
    """Return whether it splits as GPT-2 does, though no token joins a digit to anything."""
    if steps_of(document, "pre_tokenizer") != [documents.byte_level()]:
        return False
    added = {token.get("content") for token in tables(document.get("added_tokens"))}
    vocabulary = table(table(document.get("model")).get("vocab"))
    return not any(_JOINED_DIGIT.search(text) for text in vocabulary if text not in added)


def _has_lost_scores(document: Document) -> bool:
    """Return whether its merges are just those that transformers 5 derives from its ids."""
    if not _is_sentencepiece_bpe(document):
        return False
    model = document["model"]
    merges = list(map(documents.merge_of, documents.items(model.get("merges"))))
    return merges == documents.merges_by_id(table(model.get("vocab")))
