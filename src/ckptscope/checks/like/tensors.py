"""Rules that a release has its base's tensors, however they were trained."""

from collections import Counter
from collections.abc import Iterator

from ckptscope.architectures.architecture import Architecture
from ckptscope.architectures.errors import NotKnownError
from ckptscope.checks.like.settings import has_base, tokenizer_of
from ckptscope.checks.like.wording import EXPECTED, HEADING, lost_tensors
from ckptscope.checks.loading.model_classes import is_checked_against_class, stored_shapes
from ckptscope.checks.subject import Subject
from ckptscope.checks.tokenizer import is_only_unused_mask, tokens_without_rows
from ckptscope.compare.settings.difference import CODE
from ckptscope.core.errors import DamageError, UndecodableError, UsageError
from ckptscope.core.formatting import some_of
from ckptscope.core.rules import Failed, Passed, Result, Skipped, rule
from ckptscope.core.tensors import Role
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.name_lists import names_text
from ckptscope.model.roles import is_recomputed


@rule("like-tensors", code=CODE, other_codes=(EXPECTED,), when=has_base, asked=has_base)
def like_tensors(subject: Subject) -> Iterator[Result]:
    """A release must have its base's tensors and shapes, except for the rows of added tokens."""
    assert subject.like
    base = Subject(subject.like, subject.session, quick=True)
    if subject.model.adapter:  # `adapter-fits-base` checks its updates against the base
        yield from _added_without_rows(base, subject)
        yield Passed()
    elif subject.contents.partial:
        yield Skipped(f"its tensors {HEADING}, since some are missing")
    else:
        try:
            yield from list(_by_class(base, subject))
        except NotKnownError:
            # This imports NumPy, which most releases need not wait for.
            from ckptscope.checks.like.paired_tensors import differences_by_name

            yield from differences_by_name(base.checkpoint, subject.checkpoint)
        yield Passed("tensors", heading=HEADING)


def _added_without_rows(base: Subject, adapter: Subject) -> Iterator[Failed]:
    """Yield the tokens of an adapter for which neither it nor its base has rows."""
    embedding, tokenizer = base.model.embedding, tokenizer_of(adapter)
    if embedding is None or tokenizer is None:
        return
    _, _, module = embedding.name.removesuffix(".weight").rpartition(".")  # such as `embed_tokens`
    saved = [own for own in adapter.model.tensors if module in own.name.split(".")]
    adapter_rows = max((matrix.shape[0] for matrix in saved if matrix.shape), default=0)
    beyond = tokens_without_rows(tokenizer.tokens, base.model, adapter_rows)
    if beyond and not is_only_unused_mask(beyond, base.model):
        tokens = some_of([repr(text) for text in beyond.values()])
        message = f"its tokenizer has {tokens}, for which neither it nor the base has rows"
        yield Failed(message, remedy="save the resized embedding with it, as modules_to_save does")


def _by_class(base: Subject, release: Subject) -> Iterator[Failed]:
    """Compare what each file gives its class, so that old and new names for one tensor are alike.

    Other rules check the release against its class, and the class's settings against the base's.

    Raises:
        NotKnownError: The class of either is not known.
    """
    old, new = _class_of(base), _class_of(release)
    arrived, unused = old.arrivals(stored_shapes(base))
    kept, still_unused = new.arrivals(stored_shapes(release))

    def bare(name: str, architecture: Architecture) -> str:
        return name.removeprefix(f"{architecture.base_prefix}.")

    given = {bare(name, new) for name in (*kept, *still_unused.values())}
    for tied in new.ties.items():  # either of the two gives both
        if not kept.keys().isdisjoint(tied):
            given.update(bare(name, new) for name in tied)
    lacking = {bare(name, new) for name in new.tensors} - given
    absent = [name for name in arrived if bare(name, old) in lacking]
    if lost := [stored for name in absent for stored in arrived[name].stored]:
        yield lost_tensors(lost)

    is_recomputable = {weight.name: is_recomputed(weight.stored) for weight in base.model.weights}
    dropped = [
        name
        for name in unused
        if bare(unused[name], old) not in given and not is_recomputable.get(name)
    ]
    if dropped:
        message = (
            f"it lacks the base's {names_text(dropped)}, for which {old.class_name} has no use"
        )
        yield Failed(message, code=EXPECTED)


def _class_of(subject: Subject) -> Architecture:
    architecture = subject.model.architecture
    if architecture is None or not is_checked_against_class(subject):
        raise NotKnownError("its class")
    return architecture


def _is_whole_release(subject: Subject) -> bool:
    return has_base(subject) and not subject.model.adapter


def _has_values_to_compare(subject: Subject) -> bool:
    if subject.quick or subject.like is None or not _is_whole_release(subject):
        return False
    return subject.like.format.has_values and subject.checkpoint.format.has_values


@rule(
    "like-row-order",
    code=CODE,
    remedy="export it in the base's order; `--allow like-row-order` accepts a deliberate change",
    when=_has_values_to_compare,
)
def like_row_order(subject: Subject) -> Iterator[Result]:
    """A release's weights must not be the base's with their rows or columns in another order."""
    # These import NumPy, which --quick need not wait for.
    from ckptscope.checks.like.paired_tensors import why_pairs_are_doubtful
    from ckptscope.checks.like.reordered import reordered_weights
    from ckptscope.compare.row_orders import describe

    base, release = subject.like, subject.checkpoint
    assert base
    question = f"the order of its rows {HEADING}"
    if base.files.is_remote or release.files.is_remote:
        yield Skipped(f"{question}, since that would fetch values; `ckptscope diff` does")
        return
    try:
        found = reordered_weights(base, release, subject.session)
    except (DamageError, UndecodableError, UsageError) as error:
        yield Skipped(f"{question}, since {error.message}")
        return
    if not found:
        yield Passed("row order of weights", heading=HEADING)
    elif doubt := why_pairs_are_doubtful(base, release):
        yield Skipped(f"{question}, since some are in another, and {doubt}")
    else:
        message = f"against the base, {describe(found)}"
        if all(reordering.is_exact for reordering in found):
            message += "; nothing was trained there"
        yield Failed(message, [reordering.pair.b.stored.name for reordering in found])


@rule("weight-types", code=EXPECTED, when=_is_whole_release)
def weight_types(subject: Subject) -> Iterator[Result]:
    """A dtype or quantization that differs from the base's is listed, not failed."""
    assert subject.like
    old, new = _main_type(subject.like), _main_type(subject.checkpoint)
    if old and new and old != new:
        yield Failed(f"most of its parameters are {new}, and the base's are {old}")
    yield Passed()


def _main_type(checkpoint: Checkpoint) -> str | None:
    """Return the dtype or the quantization scheme that holds the most of a model's parameters."""
    model = checkpoint.model
    schemes = {own.name: own.label for own in model.quantization.weights}
    elements: Counter[str] = Counter()
    for weight in model.weights:
        scheme = schemes.get(model.prefix + weight.name)
        if weight.stored.role is Role.WEIGHT:
            elements[scheme or str(weight.stored.dtype)] += weight.stored.elements
    return max(elements, key=elements.__getitem__, default=None)
