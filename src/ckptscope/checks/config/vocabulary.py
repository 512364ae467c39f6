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


def embeddings_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return the matrices that surely are a token embedding, or else those that may be."""
    found = shaped((tensor for tensor in tensors if is_token_embedding(tensor.name)), rank=2)
    sure = [tensor for tensor in found if is_surely_token_embedding(tensor.name)]
    return sure or found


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


def _sure_embeddings(model: Model) -> list[Tensor]:
    return [t for t in embeddings_of(model.tensors) if is_surely_token_embedding(t.name)]


def needs_own_head(model: Model) -> bool:
    """Return whether it generates, has an embedding, and is known not to tie the head to that."""
    is_untied = model.is_head_tied is False
    return is_untied and generates(model.settings) and bool(_sure_embeddings(model))


def has_own_head(model: Model) -> bool:
    """Return whether any tensor but its embedding may be a head, by its name or its shape."""
    embeddings = _sure_embeddings(model)
    outside = (t for t in model.tensors if layer_of(t.name) is None or "head" in t.name)
    return any(
        t not in embeddings
        and (may_be_output_head(t.name) or "head" in t.name or embeddings[0].shape[0] in t.shape)
        for t in outside
    )


def stored_twice(model: Model) -> tuple[Tensor, Tensor] | None:
    """Return the embedding and the head, where the config ties them and the file holds each."""
    tensors = model.tensors
    heads = [
        tensor for tensor in tensors if tensor.name.endswith(("lm_head.weight", "embed_out.weight"))
    ]
    if not model.is_head_tied or len(heads) != 1 or heads[0].assembly or heads[0].alias_of:
        return None
    alike = [
        t
        for t in embeddings_of(tensors)
        if t.shape == heads[0].shape and not t.assembly and is_surely_token_embedding(t.name)
    ]
    alike = [t for t in alike if "encoder" not in t.name] or alike
    return (alike[0], heads[0]) if alike and alike[0].alias_of != heads[0].name else None
