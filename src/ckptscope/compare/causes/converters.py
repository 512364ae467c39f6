"""Finds the causes of a difference that lie with an ONNX exporter or llama.cpp's converter."""

from collections.abc import Iterator

from ckptscope.compare.causes.cause import Cause, CauseCode
from ckptscope.compare.causes.differences import GROSS_ERROR, Differences
from ckptscope.compare.matches import Match, PairedBy
from ckptscope.compare.pairing import Side
from ckptscope.compare.pairs import compare_pairs
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.steps import StepKind
from ckptscope.model.conventions import gguf_converter


def missing_permutation(differences: Differences) -> Iterator[Cause]:
    """Find Q and K weights that were converted without llama.cpp's order of rows."""
    suspects = [
        pair
        for pair, _ in differences.changed
        if StepKind.PERMUTE_QK in pair.match.layout_changes and pair.sort_error > GROSS_ERROR
    ]
    unpermuted = [
        Match(pair.a.without_layout_steps(), pair.b.without_layout_steps()) for pair in suspects
    ]
    retried = compare_pairs(unpermuted, differences.measurer)
    names = [
        before.a.stored.name
        for before, after in zip(suspects, retried, strict=True)
        if after.sort_error < before.sort_error / 2
    ]
    if names:
        message = (
            f"the converter's Q/K permutation is missing: {some_of(names, 2)} match without it"
        )
        yield Cause(CauseCode.MISSING_PERMUTATION, message)


def unverified_fusions(differences: Differences) -> Iterator[Cause]:
    """Find batch norms that a graph lacks, and whose fusion the values didn't confirm."""
    sides = (differences.pairing.a, differences.pairing.b)
    convolutions = sum(len(pair.a.shape) > 2 for pair, _ in differences.changed)
    if not convolutions or not any(side.model.convention.is_exported for side in sides):
        return
    for side in sides:
        if norms := _count_unpaired_norms(side):
            message = (
                f"the graph lacks {plural(norms, 'batch norm')}, which exporters fold into "
                f"convolutions: that can explain at most {min(norms, convolutions):,} of the "
                f"{convolutions:,} whose weights changed"
            )
            yield Cause(CauseCode.UNVERIFIED_FUSION, message)


def _count_unpaired_norms(side: Side) -> int:
    variances = (name for name in side.checkpoint if name.endswith("running_var"))
    gains = {name.removesuffix("running_var") + "weight" for name in variances}
    return len(gains & side.unpaired.keys())


def folded_constants(differences: Differences) -> Iterator[Cause]:
    """Find unpaired weights that the other side's exporter computed a constant from."""
    for direction in differences.pairing.directions():
        sources: set[str] = set()
        for tensor in direction.other.checkpoint.manifest.tensors:
            if tensor.graph:
                sources.update(tensor.graph.folded_from)
        if names := [name for name in direction.own.unpaired if name in sources]:
            message = (
                f"the exporter folded {plural(len(names), 'weight')} into other constants, which "
                f"can't be undone: {some_of(names, 2)}"
            )
            yield Cause(CauseCode.FOLDED_CONSTANTS, message)


def unknown_architecture(differences: Differences) -> Iterator[Cause]:
    """Say that a GGUF's differences may come from changes for which there is no rule."""
    pairs = differences.pairs
    if all(pair.is_same for pair in pairs):
        return
    if not any(PairedBy.GGUF_NAME in pair.match.reasons for pair in pairs):
        return
    for side in (differences.pairing.a, differences.pairing.b):
        details = side.checkpoint.manifest.details
        architecture = details.get("architecture", "an unnamed architecture")
        if side.model.convention.is_converted and architecture not in gguf_converter.RULES:
            message = (
                f"there is no rule for all of how {architecture} is converted, "
                "so a large error may be a layout change"
            )
            yield Cause(CauseCode.UNKNOWN_ARCHITECTURE, message)
