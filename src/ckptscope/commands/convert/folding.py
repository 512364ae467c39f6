"""`--fold`: weight norms and batch norms, multiplied into their weights."""

from collections.abc import Callable, Container, Mapping, Sequence
from enum import StrEnum
from itertools import groupby
from operator import attrgetter

from ckptscope.commands.convert.batch_norms import BatchNormFuser, Replacements, folded
from ckptscope.commands.convert.outgoing import Outgoing
from ckptscope.commands.convert.remarks import Remarks
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import some_of
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.options import globs_of
from ckptscope.transforms.batch_norms.evidence import NormEvidence
from ckptscope.transforms.batch_norms.norms import weight_norms
from ckptscope.values.store import Store


class FoldKind(StrEnum):
    WEIGHT_NORM = "weight-norm"
    BATCH_NORM = "batch-norm"


def fold_kinds(asked: Sequence[str]) -> set[FoldKind]:
    words = {word.strip().replace("_", "-") for text in globs_of(asked) for word in text.split(",")}
    if unknown := words - set(FoldKind):
        raise UsageError(
            f"{some_of(sorted(unknown))} can't be folded", f"choose among {', '.join(FoldKind)}"
        )
    return set(map(FoldKind, words))


def with_folds(
    items: list[Outgoing],
    kinds: Container[FoldKind],
    epsilon: float | None,
    inputs: Mapping[str, Checkpoint],
    store: Store,
    remarks: Remarks,
) -> list[Outgoing]:
    """Return the tensors with their norms multiplied into the weights.

    Weight norms go first, since a batch norm may follow such a layer. `inputs` has the checkpoint
    of each graph, and `epsilon` is the user's.
    """

    def batch_norms(graph: str, named: Mapping[str, Outgoing]) -> Replacements:
        fuser = BatchNormFuser(
            named, NormEvidence(inputs[graph].model, inputs[graph].prefix), store, remarks
        )
        return fuser.fused(epsilon)

    if FoldKind.WEIGHT_NORM in kinds:
        items = _replaced(items, lambda _, named: _weight_norms(named), "weight norm", remarks)
    if FoldKind.BATCH_NORM in kinds:
        items = _replaced(items, batch_norms, "batch norm", remarks)
    return items


def _replaced(
    items: list[Outgoing],
    fold: Callable[[str, Mapping[str, Outgoing]], Replacements],
    what: str,
    remarks: Remarks,
) -> list[Outgoing]:
    results: list[Outgoing] = []
    for graph, group in groupby(items, attrgetter("graph")):
        members = list(group)
        made = fold(graph, {item.name: item for item in members if not item.is_quantization})
        results += [new for item in members for new in made.get(item.name, [item])]
    if results == items:
        remarks.warnings.append(f"--fold found no {what} to fold")
    return results


def _weight_norms(items: Mapping[str, Outgoing]) -> Replacements:
    tensors = {name: item.values for name, item in items.items()}
    made: Replacements = {}
    for norm in weight_norms(tensors):
        made[norm.length] = []
        made[norm.direction] = [
            folded(items[norm.direction], norm.name, "weight norm", norm.folded(tensors))
        ]
    return made
