"""Compares a release's tensors with its base's, where no class says what they must be."""

import re
from collections.abc import Iterator, Sequence

from ckptscope.checks.like.wording import EXPECTED, HEADING, REMEDY, lost_tensors
from ckptscope.compare.pairs import ComparedPair, Status
from ckptscope.compare.weights import Request, compare_weights
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import shape_text
from ckptscope.core.rules import Failed, Result, Skipped
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.conventions.gguf_converter import RULES
from ckptscope.model.name_lists import names_text
from ckptscope.model.names import is_token_embedding, may_be_output_head
from ckptscope.model.settings.gguf import ARCHITECTURE
from ckptscope.model.weights import Weight

# What goes into a multimodal projector; and an encoder's pooler and its heads for pretraining.
_NOT_CONVERTED = re.compile(r"vision|visual|audio|projector|connector|(^|\.)(pooler|cls)\.")


def differences_by_name(base: Checkpoint, release: Checkpoint) -> Iterator[Result]:
    """Compare the tensors as `diff --structure` pairs them."""
    try:
        found = compare_weights(base, release, Request(), measurer=None)
    except UsageError as error:
        yield Skipped(f"its tensors {HEADING}, since {error.message}")
        return
    lost, gained = found.unpaired.a, found.unpaired.b
    reshaped = [
        pair for pair in found.pairs if pair.status is Status.SHAPE and not _has_other_rows(pair)
    ]
    if release.model.is_head_tied is False:  # it may have been untied
        gained = [weight for weight in gained if not may_be_output_head(weight.name)]
    if left_out := _left_out_by_converter(lost, base, release):
        message = f"it lacks the base's {names_text(left_out)}, which a model's GGUF never has"
        yield Failed(message, code=EXPECTED)
        lost = [weight for weight in lost if weight.name not in left_out]

    if (lost or gained or reshaped) and (doubt := why_pairs_are_doubtful(base, release)):
        yield Skipped(f"its tensors {HEADING}, since some don't match, and {doubt}")
        return
    if lost:
        yield lost_tensors([weight.name for weight in lost])
    if gained:
        names = [weight.name for weight in gained]
        yield Failed(f"it has {names_text(names)}, which the base lacks", names, remedy=REMEDY)
    if reshaped:
        names = [pair.b.name for pair in reshaped]
        old, new = shape_text(reshaped[0].a.shape), shape_text(reshaped[0].b.shape)
        shapes = f"{old} in the base, and {new} here"
        yield Failed(
            f"the shape of {names_text(names)} differs, as in {shapes}", names, remedy=REMEDY
        )
    if undecoded := [pair.b.name for pair in found.pairs if pair.status is Status.NOT_CHECKED]:
        yield Skipped(f"the shape of {names_text(undecoded)} {HEADING}, since it can't be decoded")


def _has_other_rows(pair: ComparedPair) -> bool:
    """Return whether an embedding or a head differs only in how many tokens it has rows for."""
    is_by_token = is_token_embedding(pair.a.name) or may_be_output_head(pair.a.name)
    return is_by_token and pair.a.shape[1:] == pair.b.shape[1:]


def _left_out_by_converter(
    lost: Sequence[Weight], base: Checkpoint, release: Checkpoint
) -> list[str]:
    """Return the names of the lost weights that llama.cpp has no use for in a model's own file."""
    if not release.model.convention.is_converted or base.model.convention.is_converted:
        return []
    return [weight.name for weight in lost if _NOT_CONVERTED.search(weight.name)]


def why_pairs_are_doubtful(base: Checkpoint, release: Checkpoint) -> str | None:
    """Return the reason, if tensors may fail to match though nothing was lost."""
    conventions = {side.model.convention for side in (base, release)}
    if any(side.model.quantization.unknown for side in (base, release)):
        return "how they are quantized is not known"
    if len(conventions) == 1:
        return None
    if any(own.is_exported for own in conventions):
        return "an exporter may fuse, fold or rename them"
    for side in (base, release):
        architecture = side.contents.metadata.get(ARCHITECTURE)
        if side.model.convention.is_converted and architecture not in RULES:
            return "what llama.cpp's converter does to this architecture is not known"
    return None
