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
    stated = part.settings.number("vocab_size")
    if stated is None or part.is_exempt("vocabulary-size"):
        return
    allowed = _allowed_rows(part, stated)
    embeddings = embeddings_of(part.tensors)
    heads = shaped((tensor for tensor in part.tensors if is_output_head(tensor.name)), rank=2)

    def has_fit(tensors: list[Tensor]) -> bool:
        return any(tensor.shape[0] in allowed for tensor in tensors)

    wrong = [group[0] for group in (_sure(embeddings), heads) if group and not has_fit(group)]
    if wrong:
        says = part.says("vocab_size", plural(stated, "token"))
        found = " and ".join(f"{item.name} has {plural(item.shape[0], 'row')}" for item in wrong)
        yield Failed(f"{says}, and {found}, so it will not load", [item.name for item in wrong])
    elif has_fit(embeddings + heads):
        yield part.passed("vocabulary")


def _allowed_rows(part: ModelPart, stated: int) -> set[int]:
    settings = part.settings
    multiple = settings.number("pad_vocab_size_multiple", "pad_vocab_size_to_multiple_of") or 1
    padding = -stated % multiple
    extra = settings.number("additional_vocab_size") or part.exceptions.get("extra_rows", 0)
    allowed = {stated, stated + extra, stated + padding}
    for key in settings.values:
        if _OTHER_SIZES.fullmatch(key) and (size := settings.number(key)):
            allowed.add(size)
    return allowed


def needs_own_head(model: Model) -> bool:
    """Return whether it generates, has an embedding, and is known not to tie the head to that."""
    is_untied = model.is_head_tied is False
    return is_untied and generates(model.settings) and model.embedding is not None


def has_own_head(model: Model) -> bool:
    """Return whether any tensor but an embedding may be a head, by its name or its shape."""
    embeddings = _sure(shaped(model.tensors, rank=2))
    vocabulary_sizes = {embedding.shape[0] for embedding in embeddings}  # a translator may have two
    for tensor in model.tensors:
        if tensor in embeddings:
            continue
        may_fit = may_be_output_head(tensor.name) or not vocabulary_sizes.isdisjoint(tensor.shape)
        if "head" in tensor.name or (may_fit and layer_of(tensor.name) is None):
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
