"""Rules on what a config says of the whole model: its output head and its dtype."""

from collections.abc import Iterator

from ckptscope.checks.companions import config_present
from ckptscope.checks.subject import Subject
from ckptscope.core.dtypes import main_float_dtype
from ckptscope.core.errors import DamageError, UndecodableError
from ckptscope.core.formatting import clip, plural
from ckptscope.core.rules import Failed, Passed, Result, Skipped, rule
from ckptscope.core.tensors import Tensor
from ckptscope.model.model import Model
from ckptscope.model.weights import Weight

_TIE_NOT_CHECKED = "whether its tied head equals the embedding"


def _stored_twice(model: Model) -> list[tuple[Tensor, Tensor]]:
    """Return each original with its copy, where the loader ties them and the file holds both."""
    pairs = []
    for original, copy in _tied_pairs(model):
        are_one = (copy.alias_of or copy.name) == (original.alias_of or original.name)
        if not (are_one or copy.assembly or original.assembly):
            pairs.append((original, copy))
    return pairs


def _tied_pairs(model: Model) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the tensors that the class ties; or, if that isn't known, the head by its name."""
    if model.architecture is None or model.convention.is_exported:
        embedding, head = model.embedding, model.head
        if model.is_head_tied and embedding and head and embedding.shape == head.shape:
            yield embedding, head
    elif model.ties:
        by_path = {model.prefix + tensor.name: tensor for tensor in model.tensors}
        for group in model.ties:
            stored = [by_path[path] for path in group if path in by_path]
            yield from ((stored[0], copy) for copy in stored[1:])


@rule(
    "tied-head",
    code="config-mismatch",
    needs=config_present,
    when=lambda subject: _stored_twice(subject.model),
)
def tied_head(subject: Subject) -> Iterator[Result]:
    """If a tied tensor such as the output head is stored twice, both copies must be equal."""
    if subject.quick:
        yield Skipped(_TIE_NOT_CHECKED)
        return
    try:
        differing = [pair for pair in _stored_twice(subject.model) if not _are_same(*pair, subject)]
    except (DamageError, UndecodableError):
        yield Skipped(f"{_TIE_NOT_CHECKED}, since their values can't be read")
        return

    if differing:
        original, copy = differing[0]
        source = subject.model.convention.settings_source
        message = (
            f"by {source}, {copy.name} is tied to {original.name} (tie_word_embeddings), but "
            "they differ; a loader may discard the first"
        )
        if len(differing) > 1:
            message += f". The same goes for {plural(len(differing) - 1, 'more tied tensor')}"
        names = (tensor.name for pair in differing for tensor in reversed(pair))
        yield Failed(message, list(dict.fromkeys(names)))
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
