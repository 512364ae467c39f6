"""`--fold`: weight norms and batch norms, multiplied into their weights."""

from collections.abc import Container, Mapping, Sequence
from enum import StrEnum
from functools import partial
from itertools import groupby
from operator import attrgetter

from ckptscope.commands.convert.outgoing import Change, Outgoing, stored_float
from ckptscope.commands.convert.remarks import Remarks
from ckptscope.loading.options import globs_of
from ckptscope.model.errors import UsageError
from ckptscope.model.tensors import Tensor
from ckptscope.model.words import plural, some_of
from ckptscope.semantics.folding import folded_names
from ckptscope.semantics.norms import foldable, weight_norms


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
    items: list[Outgoing], kinds: Container[FoldKind], epsilon: float, remarks: Remarks
) -> list[Outgoing]:
    """Weight norms go first, since a batch norm may follow such a layer."""
    for kind, fold in (
        (FoldKind.WEIGHT_NORM, _weight_norms),
        (FoldKind.BATCH_NORM, partial(_batch_norms, epsilon=epsilon, remarks=remarks)),
    ):
        if kind in kinds:
            results: list[Outgoing] = []
            for _, group in groupby(items, attrgetter("graph")):
                members = list(group)
                made = fold({item.name: item for item in members if not item.is_quantization})
                results += [new for item in members for new in made.get(item.name, [item])]
            if results == items:
                remarks.warnings.append(f"--fold found no {kind.replace('-', ' ')} to fold")
            items = results
    return items


def _weight_norms(items: Mapping[str, Outgoing]) -> dict[str, list[Outgoing]]:
    """By name, what takes each tensor's place."""
    tensors = {name: item.values for name, item in items.items()}
    made: dict[str, list[Outgoing]] = {}
    for norm in weight_norms(tensors):
        made[norm.length] = []
        made[norm.direction] = [
            _folded(items[norm.direction], norm.name, "weight norm", norm.folded(tensors))
        ]
    return made


def _batch_norms(
    items: Mapping[str, Outgoing], epsilon: float, remarks: Remarks
) -> dict[str, list[Outgoing]]:
    tensors = {name: item.values for name, item in items.items()}
    # A torch archive keeps the modules' order, and safetensors sorts them.
    is_in_order = all(
        storage.address.member for item in items.values() for storage in item.stored.storages
    )
    layers = foldable(tensors, is_in_order)
    made: dict[str, list[Outgoing]] = {}
    for norm, layer in layers.items():
        if layer:
            weight, bias = f"{layer}.weight", f"{layer}.bias"
            made |= {name: [] for name in (bias, *norm.names(tensors))}
            made[weight] = [
                _folded(
                    items[weight],
                    weight,
                    "batch norm",
                    norm.folded_weight(tensors[weight], tensors, epsilon),
                ),
                _folded(
                    items.get(bias, items[weight]),
                    bias,
                    "batch norm",
                    norm.folded_bias(tensors.get(bias), tensors, epsilon),
                ),
            ]
    if made:
        remarks.notes.append(
            "each batch norm was taken to follow its layer directly, with epsilon "
            f"{epsilon:g}; --epsilon sets another"
        )
    if kept := [norm.module for norm, layer in layers.items() if not layer]:
        remarks.warnings.append(
            f"{plural(len(kept), 'batch norm was', 'batch norms were')} kept, since the layer "
            f"before is not certain: {some_of(folded_names(kept))}"
        )
    return made


def _folded(item: Outgoing, name: str, what: str, values: Tensor) -> Outgoing:
    return item.changed(Change.FOLDED, what, values)._replace(
        name=name, dtype=item.dtype or stored_float(item.stored)
    )
