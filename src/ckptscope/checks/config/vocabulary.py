"""The rule on the vocabulary's size, and how the embedding and the output head are found."""

import re
from collections.abc import Iterable, Iterator

from ckptscope.checks.config.parts import ModelPart, config_rule, generates, shaped
from ckptscope.core.formatting import plural
from ckptscope.core.rules import Failed, Result
from ckptscope.core.tensors import Tensor
from ckptscope.model.model import Model
from ckptscope.model.names import (
    is_output_head,
    is_surely_token_embedding,
    is_token_embedding,
    layer_of,
    may_be_output_head,
)

# Settings that say how many rows the embedding has in place of `vocab_size`, or beside it.
_OTHER_SIZES = re.compile(
    r"(padded|input|output|encoder|decoder|src|tgt|text|draft)_vocab_size|embedding_size"
)
_TIED_HEADS = ("lm_head.weight", "embed_out.weight")


def embeddings_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return the matrices that surely are a token embedding, or else those that may be."""
    found = shaped((tensor for tensor in tensors if is_token_embedding(tensor.name)), rank=2)
    return _sure(found) or found


def _sure(embeddings: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in embeddings if is_surely_token_embedding(tensor.name)]


@config_rule("vocabulary-size", setting="vocab_size", topic="vocabulary")
def vocabulary_size(part: ModelPart) -> Iterator[Result]:
    """The embedding and the head must have a row for each token that the config counts."""
    settings = part.settings
    stated = settings.number("vocab_size")
    embeddings = embeddings_of(part.tensors)
    heads = shaped((tensor for tensor in part.tensors if is_output_head(tensor.name)), rank=2)
    if stated is None or part.is_exempt("vocabulary-size"):
        return
    multiple = settings.number("pad_vocab_size_multiple", "pad_vocab_size_to_multiple_of") or 1
    extra = settings.number("additional_vocab_size") or part.exceptions.get("extra_rows", 0)
    allowed = {stated, stated + extra, stated + -stated % multiple}
    allowed |= {
        size
        for key in settings.values
        if _OTHER_SIZES.fullmatch(key) and (size := settings.number(key))
    }
    is_sure = any(is_surely_token_embedding(tensor.name) for tensor in embeddings)
    wrong = [
        group[0]
        for group in (embeddings * is_sure, heads)
        if group and not any(t.shape[0] in allowed for t in group)
    ]
    if wrong:
        found = " and ".join(
            f"{tensor.name} has {plural(tensor.shape[0], 'row')}" for tensor in wrong
        )
        mismatch = (
            f"{part.says('vocab_size', plural(stated, 'token'))}, and {found}, so it will not load"
        )
        yield Failed(mismatch, [tensor.name for tensor in wrong])
    elif any(tensor.shape[0] in allowed for tensor in (*embeddings, *heads)):
        yield part.passed("vocabulary")


def needs_own_head(model: Model) -> bool:
    """Return whether it generates, has an embedding, and is known not to tie the head to that."""
    is_untied = model.is_head_tied is False
    return is_untied and generates(model.settings) and model.embedding is not None


def has_own_head(model: Model) -> bool:
    """Return whether any tensor but an embedding may be a head, by its name or its shape."""
    for tensor in model.tensors:
        if "head" in tensor.name and not is_surely_token_embedding(tensor.name):
            return True
        if layer_of(tensor.name) or is_surely_token_embedding(tensor.name):
            continue
        has_row_for_each_token = model.embedding and model.embedding.shape[0] in tensor.shape
        if may_be_output_head(tensor.name) or has_row_for_each_token:
            return True
    return False


def stored_twice(model: Model) -> tuple[Tensor, Tensor] | None:
    """Return the embedding and the head, where the config ties them and the file holds each."""
    heads = [tensor for tensor in model.tensors if tensor.name.endswith(_TIED_HEADS)]
    if not model.is_head_tied or len(heads) != 1:
        return None
    (head,) = heads
    if head.assembly or head.alias_of:
        return None

    alike = [
        tensor
        for tensor in _sure(embeddings_of(model.tensors))
        if tensor.shape == head.shape and not tensor.assembly
    ]
    candidates = [tensor for tensor in alike if "encoder" not in tensor.name] or alike
    if not candidates or candidates[0].alias_of == head.name:
        return None
    return candidates[0], head
