"""Rules on what a language model has outside its layers: its tables and its last norm."""

import re
from collections.abc import Iterator

from ckptscope.checks.config.parts import ModelPart, config_rule, shaped
from ckptscope.core.formatting import plural
from ckptscope.core.rules import Failed, Result
from ckptscope.core.tensors import Tensor
from ckptscope.model.names import is_embedding, is_output_head, layer_of

_POSITIONS = re.compile(r"(.*\.)?(wpe|embeddings\.position_embeddings|embed_positions)\.weight")
_MOST_OFFSET = 2  # rows that BART and RoBERTa keep before the first position


def _is_whole_language_model(part: ModelPart) -> bool:
    """Return whether it generates and has no parts, one of which may share these with another."""
    return bool(part.generates and part.stacks) and not part.settings.parts


@config_rule("embedding-present")
def embedding_present(part: ModelPart) -> Iterator[Result]:
    """A language model must have a token embedding."""
    if not _is_whole_language_model(part) or part.is_exempt("embedding-present"):
        return
    if not any(_may_be_embedding(tensor, part) for tensor in part.tensors):
        yield Failed(
            f"{part.source} describes a language model, and the weights have no token embedding"
        )


def _may_be_embedding(tensor: Tensor, part: ModelPart) -> bool:
    if part.is_head_tied is False and is_output_head(tensor.name):
        return False
    has_row_for_each_token = tensor.shape[:1] == (part.settings.number("vocab_size"),)
    return is_embedding(tensor.name) or has_row_for_each_token


@config_rule("last-norm")
def last_norm(part: ModelPart) -> Iterator[Result]:
    """A language model whose layers start with a norm must have one after the last layer."""
    if not _is_whole_language_model(part) or part.is_exempt("last-norm"):
        return
    outside = [tensor for tensor in part.tensors if layer_of(tensor.name) is None]
    has_norms_first = any(
        tensor.name.endswith(".input_layernorm.weight") for tensor in part.tensors
    )
    if has_norms_first and not any(len(tensor.shape) == 1 for tensor in outside):
        yield Failed("the norm after the last layer is missing")


@config_rule("position-count")
def position_count(part: ModelPart) -> Iterator[Result]:
    """A table of learned positions must have as many rows as the config says."""
    name = "max_position_embeddings"
    stated = part.settings.number(name)
    tables = shaped(
        (tensor for tensor in part.tensors if _POSITIONS.fullmatch(tensor.name)), rank=2
    )
    if not (stated and tables) or part.is_exempt("position-count"):
        return
    if any(0 <= table.shape[0] - stated <= _MOST_OFFSET for table in tables):
        yield part.passed("positions")
    else:
        found = f"{tables[0].name} has {plural(tables[0].shape[0], 'row')}"
        yield Failed(
            f"{part.says(name, plural(stated, 'position'))}, and {found}", [tables[0].name]
        )
