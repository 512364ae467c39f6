"""Fuses the kinds of norm that `--fold` names into their weights."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import some_of
from ckptscope.core.tensors import Role
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.weights import Weight
from ckptscope.transforms.batch_norms.evidence import NormEvidence
from ckptscope.transforms.batch_norms.fusing import Replacements, fuse_batch_norms, layers_by_name
from ckptscope.transforms.batch_norms.pairs import paired_layers, refuse_idle_pairs
from ckptscope.transforms.messages import Messages, WarningCode
from ckptscope.transforms.weight_norms import find_weight_norms
from ckptscope.userfiles.renames import Renames
from ckptscope.values.store import Store


class NormKind(StrEnum):
    """The norms that can be fused."""

    WEIGHT_NORM = "weight-norm"
    BATCH_NORM = "batch-norm"


@dataclass(frozen=True)
class Folding:
    """The norms that are to be fused. It is false if there are none.

    Attributes:
        kinds: Those to find by their names.
        pairs: Leads from a layer to the batch norm after it.
        epsilon: The user's, for every batch norm.
    """

    kinds: Collection[NormKind]
    pairs: Renames
    epsilon: float | None

    def __bool__(self) -> bool:
        return bool(self.kinds or self.pairs)


def parse_norm_kinds(lists: Iterable[str]) -> set[NormKind]:
    """Return the kinds in some lists with commas. Raise UsageError for any other word."""
    words = {word.strip().replace("_", "-") for text in lists for word in text.split(",")}
    if unknown := words - set(NormKind):
        hint = f"choose among {', '.join(NormKind)}"
        raise UsageError(f"{some_of(sorted(unknown))} can't be folded", hint)
    return set(map(NormKind, words))


def fuse_norms(
    weights: Sequence[Weight],
    folding: Folding,
    components: Mapping[str, Checkpoint],
    store: Store,
    messages: Messages,
) -> list[Weight]:
    """Return the weights with their norms multiplied in.

    Args:
        weights: Those of all the components.
        folding: The norms to fuse.
        components: The checkpoint of each component.
        store: The bytes of all the weights.
        messages: Is told what was assumed, and what was kept.

    Raises:
        UsageError: No epsilon is given or recorded, and the choice matters; or a pair is wrong.
    """
    fused = list(weights)
    if NormKind.WEIGHT_NORM in folding.kinds:  # first, since a batch norm may follow such a layer
        replacements = {name: _fuse_weight_norms(_floats_of(fused, name)) for name in components}
        fused = _replaced(fused, replacements, "weight norm", messages)
    if NormKind.BATCH_NORM in folding.kinds or folding.pairs:
        replacements = {}
        paired: list[str] = []
        for name, checkpoint in components.items():
            evidence = NormEvidence(checkpoint, _floats_of(fused, name), store)
            layers = paired_layers(folding.pairs, evidence)
            paired += layers.values()
            if NormKind.BATCH_NORM in folding.kinds:
                layers |= layers_by_name(evidence, layers, messages)
            replacements[name] = fuse_batch_norms(layers, evidence, folding.epsilon, messages)
        refuse_idle_pairs(folding.pairs, paired)
        fused = _replaced(fused, replacements, "batch norm", messages)
    return fused


def _floats_of(weights: Iterable[Weight], component: str) -> dict[str, Weight]:
    """Return one component's weights by name, without the parts of quantized ones."""
    return {
        weight.name: weight
        for weight in weights
        if weight.component == component and weight.role is not Role.QUANTIZATION
    }


def _fuse_weight_norms(weights: Mapping[str, Weight]) -> Replacements:
    replacements: Replacements = {}
    for norm in find_weight_norms(weights):
        replacements[norm.length.name] = []
        replacements[norm.direction.name] = [norm.fused()]
    return replacements


def _replaced(
    weights: Iterable[Weight],
    by_component: Mapping[str, Replacements],
    kind: str,
    messages: Messages,
) -> list[Weight]:
    if not any(by_component.values()):
        messages.warn(WarningCode.UNMATCHED, f"--fold found no {kind} to fold")
    results = []
    for weight in weights:
        results += by_component[weight.component].get(weight.name, [weight])
    return results
