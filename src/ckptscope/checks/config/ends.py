"""What a language model has outside its layers: its tables and its last norm."""

import re
from collections.abc import Iterator

from ckptscope.checks.config.subject import Judgement, Subject, shaped
from ckptscope.core.formatting import plural
from ckptscope.model.names import is_embedding, is_output_head, layer_of

_POSITIONS = re.compile(r"(.*\.)?(wpe|embeddings\.position_embeddings|embed_positions)\.weight")
_MOST_OFFSET = 2  # rows that BART and RoBERTa keep before the first position


def ends(subject: Subject) -> Iterator[tuple[str, Judgement]]:
    """Only for a whole model that generates, since a part may share these with another."""
    settings, outside = subject.settings, [t for t in subject.tensors if layer_of(t.name) is None]
    if not (subject.generates and subject.stacks) or settings.parts or subject.is_exempt("ends"):
        return
    tables = [
        t
        for t in subject.tensors
        if is_embedding(t.name) or t.shape[:1] == (settings.number("vocab_size"),)
    ]
    if not any(subject.is_head_tied is not False or not is_output_head(t.name) for t in tables):
        yield (
            "embedding",
            Judgement(
                mismatch=(
                    f"{subject.source} describes a language model, and the weights have no token "
                    "embedding"
                )
            ),
        )
    has_norms_first = any(t.name.endswith(".input_layernorm.weight") for t in subject.tensors)
    if has_norms_first and not any(len(t.shape) == 1 for t in outside):
        yield "last norm", Judgement(mismatch="the norm after the last layer is missing")


def positions(subject: Subject) -> Iterator[tuple[str, Judgement]]:
    name = "max_position_embeddings"
    stated, tables = (
        subject.settings.number(name),
        shaped((t for t in subject.tensors if _POSITIONS.fullmatch(t.name)), rank=2),
    )
    if not (stated and tables) or subject.is_exempt("positions"):
        return
    if any(0 <= table.shape[0] - stated <= _MOST_OFFSET for table in tables):
        yield "positions", Judgement(matched=True)
    else:
        found = f"{tables[0].name} has {plural(tables[0].shape[0], 'row')}"
        yield (
            "positions",
            Judgement(
                mismatch=f"{subject.says(name, plural(stated, 'position'))}, and {found}",
                tensors=[tables[0].name],
            ),
        )
