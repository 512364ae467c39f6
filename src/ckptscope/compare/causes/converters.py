"""Causes that lie with an exporter, or with llama.cpp's converter."""

from collections.abc import Iterator

from ckptscope.compare.causes.differences import Differences
from ckptscope.compare.matches import Match
from ckptscope.compare.pairs import Status, judged
from ckptscope.compare.transforms import Naming
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.steps import StepKind
from ckptscope.formats.declaration import ConventionName
from ckptscope.model.conventions import gguf_converter


def _missing_permutation(differences: Differences) -> Iterator[str]:
    suspects = [
        pair
        for pair in differences.changed
        if StepKind.PERMUTE_QK in pair.match.transforms and pair.badness > 0.5
    ]
    bare = [
        Match(pair.match.a._replace(steps=()), pair.match.b._replace(steps=())) for pair in suspects
    ]
    retried = judged(bare, differences.measurer)
    if names := [
        old.a for old, new in zip(suspects, retried, strict=True) if new.badness < old.badness / 2
    ]:
        yield f"the converter's Q/K permutation is missing: {some_of(names, 2)} match without it"


def _folded_norms(differences: Differences) -> Iterator[str]:
    for manifest, only in (
        (differences.a.manifest, differences.only_a),
        (differences.b.manifest, differences.only_b),
    ):
        norms = {
            t.name.removesuffix("running_var")
            for t in manifest.tensors
            if t.name.endswith("running_var")
        }
        lost = [operand for operand in only if operand.key.removesuffix("weight") in norms]
        convolutions = [pair for pair in differences.changed if len(pair.match.a.shape) > 2]
        if (
            lost
            and convolutions
            and any(
                side.format.convention is ConventionName.ONNX
                for side in (differences.a, differences.b)
            )
        ):
            yield (
                f"the graph lacks {plural(len(lost), 'batch norm')}, which exporters fold into "
                f"convolutions: that can explain at most {min(len(lost), len(convolutions)):,} of "
                f"the {len(convolutions):,} whose weights changed"
            )


def _folded_weights(differences: Differences) -> Iterator[str]:
    for graph, only in ((differences.b, differences.only_a), (differences.a, differences.only_b)):
        sources = {name for t in graph.manifest.tensors if t.graph for name in t.graph.folded_from}
        if names := [operand.key for operand in only if operand.key in sources]:
            yield (
                f"the exporter folded {plural(len(names), 'weight')} into other constants, which "
                f"can't be undone: {some_of(names, 2)}"
            )


def _unknown_architecture(differences: Differences) -> Iterator[str]:
    converted = [
        side
        for side in (differences.a, differences.b)
        if side.format.convention is ConventionName.LLAMA_CPP
    ]
    if len(converted) == 1 and any(pair.status is not Status.SAME for pair in differences.pairs):
        architecture = converted[0].manifest.details.get("architecture", "an unnamed architecture")
        if architecture not in gguf_converter.RULES and any(
            Naming.GGUF_NAME in p.match.how for p in differences.pairs
        ):
            yield (
                f"there is no rule for all of how {architecture} is converted, "
                "so a large error may be a layout change"
            )


CAUSES = (_missing_permutation, _folded_norms, _folded_weights, _unknown_architecture)
