"""Rules on what a config says of the whole model: its output head and its dtype."""

from collections.abc import Iterator

from ckptscope.checks.companions import config_present
from ckptscope.checks.subject import Subject
from ckptscope.core.dtypes import main_float_dtype
from ckptscope.core.errors import DamageError, UndecodableError
from ckptscope.core.formatting import clip
from ckptscope.core.rules import Failed, Passed, Result, Skipped, rule
from ckptscope.core.tensors import Tensor
from ckptscope.model.model import Model
from ckptscope.model.weights import Weight

_TIE_NOT_CHECKED = "whether its tied head equals the embedding"


def _stored_twice(model: Model) -> tuple[Tensor, Tensor] | None:
    """Return the embedding and the head, where the config ties them and the file holds each."""
    embedding, head = model.embedding, model.head
    if not (model.is_head_tied and embedding and head) or embedding.shape != head.shape:
        return None
    are_one = (head.alias_of or head.name) == (embedding.alias_of or embedding.name)
    if are_one or head.assembly or embedding.assembly:
        return None
    return embedding, head


@rule(
    "tied-head",
    code="config-mismatch",
    needs=config_present,
    when=lambda subject: _stored_twice(subject.model),
)
def tied_head(subject: Subject) -> Iterator[Result]:
    """A head that is tied, and stored all the same, must equal the embedding."""
    if subject.quick:
        yield Skipped(_TIE_NOT_CHECKED)
        return
    pair = _stored_twice(subject.model)
    assert pair  # as the rule's condition has it
    embedding, head = pair
    try:
        are_same = _are_same(embedding, head, subject)
    except (DamageError, UndecodableError):
        yield Skipped(f"{_TIE_NOT_CHECKED}, since their values can't be read")
        return

    source = subject.model.convention.settings_source
    if not are_same:
        message = (
            f"{source} ties the output head to the embedding (tie_word_embeddings), but "
            f"{head.name} and {embedding.name} differ; a loader may discard the head"
        )
        yield Failed(message, [head.name, embedding.name])
    yield Passed("that its tied head equals the embedding")


def _are_same(a: Tensor, b: Tensor, subject: Subject) -> bool:
    """Return whether `diff` would call two tensors the same."""
    # These import NumPy, which --quick does without.
    from ckptscope.compare.matches import Match
    from ckptscope.compare.measuring import Measurer
    from ckptscope.compare.pairs import compare_pair

    measurer = Measurer(subject.checkpoint.store, subject.session)
    return compare_pair(Match(Weight.of(a), Weight.of(b)), measurer).is_same


def _states_dtype(subject: Subject) -> bool:
    is_stated = isinstance(subject.model.settings.values.get("dtype"), str)
    return is_stated and not subject.checkpoint.quantized


@rule(
    "stated-dtype",
    code="settings-differ",
    remedy="a loader that follows the config will cast them",
    needs=config_present,
    when=_states_dtype,
)
def stated_dtype(subject: Subject) -> Iterator[Result]:
    """The config's dtype should be the one that most of the weights have."""
    stated = subject.model.settings.values["dtype"]
    tensors = subject.checkpoint.manifest.tensors
    actual = main_float_dtype((tensor.dtype, tensor.elements) for tensor in tensors)
    if actual and actual != stated:
        yield Failed(
            f"config.json gives the dtype {clip(stated, 40)}, and the weights are {actual}"
        )
    yield Passed()
