"""The rule that the tokens of a chat template were trained, as their rows show."""

from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np
from numpy.linalg import norm

from ckptscope.checks.chat import HEADING, markers_of, template_renders
from ckptscope.checks.subject import Subject
from ckptscope.core.errors import DamageError, UndecodableError
from ckptscope.core.formatting import some_of
from ckptscope.core.rules import Failed, Passed, Result, Skipped, rule
from ckptscope.core.tensors import Tensor
from ckptscope.scan.slices import read_rows
from ckptscope.values.decode import open_values
from ckptscope.values.numbers import Array

_MOST_MARKERS = 64
_SAMPLED_BLOCKS, _BLOCK_ROWS = 32, 16
# Trained rows are within a factor of ten of each other in length, and about as far apart as long.
_NEGLIGIBLE = 1e-3  # of a usual row's length
_ALIKE = 1e-2  # of two rows' own length
_NEAR_THE_MEAN = 0.2  # of a usual row's distance from it; the sample's own error is about 0.05


@rule(
    "trained-markers",
    code="template-mismatch",
    remedy="train those rows too, as with peft's trainable_token_indices or modules_to_save",
    needs=template_renders,
    when=lambda subject: subject.model.embedding and not subject.model.adapter,
)
def trained_markers(subject: Subject) -> Iterator[Result]:
    """The special tokens that a chat template writes should have trained embedding rows."""
    try:
        fault = next(_faults(subject), None)
    except (DamageError, UndecodableError):
        yield Skipped("whether its template's tokens were trained, since their rows can't be read")
        return
    yield fault or Passed("trained markers", heading=HEADING)


def _faults(subject: Subject) -> Iterator[Failed]:
    model = subject.model
    assert model.embedding
    ids = model.tokenizer.ids
    written = markers_of(subject)[:_MOST_MARKERS]
    markers = {marker: ids[marker] for marker in written if marker in ids}
    # The embedding's row for padding gets no gradient, and stays zero in a sound model.
    padding = model.settings.text.ids("pad_token_id")
    unpadded = {marker: number for marker, number in markers.items() if number not in padding}

    embedding = _Rows(subject, model.embedding, unpadded)
    yield from embedding.fault(embedding.zero(), "zero")
    yield from embedding.fault(embedding.alike(), "almost equal")
    yield from embedding.fault(embedding.average(), "the mean of the others")
    # In a sound head, the rows of tokens that are never predicted may well be alike.
    if model.head and not model.is_head_tied:
        head = _Rows(subject, model.head, markers)
        yield from head.fault(head.zero(), "zero")


class _Rows:
    """Some tokens' rows of one matrix, and a sample of its others."""

    def __init__(self, subject: Subject, matrix: Tensor, ids: Mapping[str, int]) -> None:
        values = open_values(matrix, subject.checkpoint.store)
        count = matrix.shape[0]

        def read(first: int, rows: int = 1) -> Array:
            return read_rows(values, range(first, min(first + rows, count)), np.float64)

        self._name = matrix.name
        # `token-ids` reports a token that has no row.
        self._rows = {token: read(row)[0] for token, row in ids.items() if 0 <= row < count}
        starts = range(0, count, max(count // _SAMPLED_BLOCKS, _BLOCK_ROWS))
        sample = np.concatenate([read(start, _BLOCK_ROWS) for start in starts])
        self._sample = np.nan_to_num(sample, posinf=0, neginf=0)

    def zero(self) -> list[str]:
        """Return the tokens whose rows are zero, or have decayed to nearly that."""
        usual = np.median(norm(self._sample, axis=1))
        return [token for token, row in self._rows.items() if norm(row) < _NEGLIGIBLE * usual]

    def alike(self) -> list[str]:
        """Return the tokens that share a row."""
        tokens = []
        for (first, a), (second, b) in combinations(self._rows.items(), 2):
            if norm(a - b) < _ALIKE * norm(a):
                tokens += [first, second]
        return list(dict.fromkeys(tokens))

    def average(self) -> list[str]:
        """Return the tokens whose rows are the mean, as `resize_token_embeddings` leaves them."""
        mean = self._sample.mean(axis=0)
        nearest = _NEAR_THE_MEAN * np.median(norm(self._sample - mean, axis=1))
        return [token for token, row in self._rows.items() if norm(row - mean) < nearest]

    def fault(self, tokens: list[str], state: str) -> Iterator[Failed]:
        """Yield the fault that these tokens' rows are in such a state, if there are any."""
        if tokens:
            rows = "its row is" if len(tokens) == 1 else "their rows are"
            cause = f"which the model was never trained on: in {self._name}, {rows} {state}"
            yield Failed(f"its chat template writes {some_of(tokens)}, {cause}", [self._name])
