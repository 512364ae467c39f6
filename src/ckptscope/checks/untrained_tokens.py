"""The rule that the tokens of a chat template were trained, as their rows show."""

from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np

from ckptscope.checks.chat import markers_of, template_renders
from ckptscope.checks.subject import Subject
from ckptscope.core.errors import DamageError, UndecodableError
from ckptscope.core.formatting import some_of
from ckptscope.core.rules import Failed, Passed, Result, Skipped, rule
from ckptscope.core.tensors import Tensor
from ckptscope.values.arrays import read_index
from ckptscope.values.decode import open_values
from ckptscope.values.numbers import Array

_SAMPLED_ROWS = 15
_MOST_MARKERS = 64
# Trained rows are within a factor of ten of each other in length, and about as far apart as long.
_NEGLIGIBLE = 1e-3  # of a usual row's length
_ALIKE = 1e-2  # of the two rows' own length


@rule(
    "trained-markers",
    code="template-mismatch",
    remedy="train those rows too, as with peft's trainable_token_indices or modules_to_save",
    needs=template_renders,
    when=lambda subject: subject.model.embedding and not subject.model.adapter,
)
def trained_markers(subject: Subject) -> Iterator[Result]:
    """The tokens that a chat template writes should have rows that were trained."""
    model = subject.model
    assert model.embedding
    ids = model.tokenizer.ids
    markers = {
        marker: ids[marker] for marker in markers_of(subject)[:_MOST_MARKERS] if marker in ids
    }
    # The embedding's row for padding gets no gradient, and stays zero in a sound model.
    padding = model.settings.text.ids("pad_token_id")
    as_input = {marker: number for marker, number in markers.items() if number not in padding}
    try:
        faults = [*_zero_rows(subject, model.embedding, as_input)]
        faults = faults or [*_equal_rows(subject, model.embedding, markers)]
        if model.head and not model.is_head_tied and not faults:
            faults += _zero_rows(subject, model.head, markers)
    except (DamageError, UndecodableError):
        yield Skipped("whether its template's tokens were trained, since their rows can't be read")
        return
    yield from faults
    yield Passed("trained rows", heading="its chat template")


def _zero_rows(subject: Subject, matrix: Tensor, markers: Mapping[str, int]) -> Iterator[Failed]:
    rows = _rows(subject, matrix, markers)
    if not rows:
        return
    spread = np.linspace(0, matrix.shape[0] - 1, _SAMPLED_ROWS, dtype=int)
    sample = _rows(subject, matrix, {str(number): int(number) for number in spread})
    usual = np.median([np.linalg.norm(row) for row in sample.values()])
    if zero := [
        marker for marker, row in rows.items() if np.linalg.norm(row) < _NEGLIGIBLE * usual
    ]:
        yield _untrained(zero, matrix, "zero")


def _equal_rows(subject: Subject, matrix: Tensor, markers: Mapping[str, int]) -> Iterator[Failed]:
    """Yield the markers that share a row, as they do after `resize_token_embeddings`."""
    alike = []
    for (first, a), (second, b) in combinations(_rows(subject, matrix, markers).items(), 2):
        if np.linalg.norm(a - b) < _ALIKE * np.linalg.norm(a):
            alike += [first, second]
    if alike:
        yield _untrained(list(dict.fromkeys(alike)), matrix, "all but equal")


def _untrained(markers: list[str], matrix: Tensor, state: str) -> Failed:
    rows = "its row is" if len(markers) == 1 else "their rows are"
    return Failed(
        f"its chat template writes {some_of(markers)}, which the model was never trained on: "
        f"in {matrix.name}, {rows} {state}",
        [matrix.name],
    )


def _rows(subject: Subject, matrix: Tensor, ids: Mapping[str, int]) -> dict[str, Array]:
    """Return the row of each token that has one; `token-ids` tells of the others."""
    values = open_values(matrix, subject.checkpoint.store)
    present = {token: number for token, number in ids.items() if 0 <= number < matrix.shape[0]}
    return {
        token: read_index(values, number, matrix.name).astype(np.float64)
        for token, number in present.items()
    }
