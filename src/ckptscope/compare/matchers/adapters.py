"""Pairs the matrices of two adapters that were saved in different formats."""

from collections.abc import Callable, Hashable

from ckptscope.compare.matches import Match, PairedBy
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairing import Direction, Pairing, Side
from ckptscope.compare.pairs import compare_pairs
from ckptscope.core.shapes import Shape
from ckptscope.core.steps import Step, StepKind
from ckptscope.core.tensors import Tensor
from ckptscope.model.adapters.adapter import Update
from ckptscope.model.adapters.components import flat_name
from ckptscope.model.conventions.gguf_converter import interleaving, is_interleaved
from ckptscope.model.conventions.to_gguf import name_map
from ckptscope.model.settings.gguf import ARCHITECTURE
from ckptscope.model.weights import Weight

_SMALLEST_HEAD = 4  # rows; interleaving a head of two changes nothing


def pair_adapters(pairing: Pairing, measurer: Measurer | None) -> None:
    """Pair the updates that two adapters have for one module."""
    forwards, backwards = pairing.directions()
    # If one side is a GGUF, make it `other`.
    direction = backwards if pairing.a.model.convention.is_converted else forwards
    own, other = direction.own.model.adapter, direction.other.model.adapter
    if own is None or other is None or own.format is other.format:
        return

    shared_name = _shared_naming(direction.other)
    metadata = direction.other.checkpoint.manifest.metadata
    is_gguf = direction.other.model.convention.is_converted
    partners = {shared_name(f"{update.module}.weight"): update for update in other.updates}
    interleavings: dict[Shape, Step | None] = {}
    for update in own.updates:
        name = shared_name(f"{update.module}.weight")
        partner = partners.get(name)
        if partner is None:
            continue
        down = _match(direction, update.down, partner.down)
        up = _match(direction, update.up, partner.up)
        if down is None or up is None:
            continue
        if measurer and is_gguf and is_interleaved(str(name), metadata):
            up = _interleaved(up, interleavings, measurer)
        direction.take([down, up])
        if update.scale == partner.scale:
            _drop_alpha(direction.own, update)
            _drop_alpha(direction.other, partner)


def _shared_naming(side: Side) -> Callable[[str], Hashable]:
    """Return what turns either adapter's name of a weight into one that they share."""
    if not side.model.convention.is_converted:
        return flat_name
    architecture = str(side.checkpoint.manifest.metadata.get(ARCHITECTURE))
    gguf_name = name_map(architecture, side.checkpoint.keys())
    return lambda name: gguf_name(name) or name


def _match(direction: Direction, own: Tensor, other: Tensor) -> Match | None:
    a = _weight_of(own, direction.own)
    b = _weight_of(other, direction.other)
    if a is None or b is None:
        return None
    return Match(a, b, (PairedBy.ADAPTER_MODULE,))


def _weight_of(matrix: Tensor, side: Side) -> Weight | None:
    """Return the unpaired weight that is one of an update's matrices, as the update has it."""
    weight = side.unpaired.get(matrix.name)
    if weight and matrix.assembly:
        return weight.with_values(matrix, Step(StepKind.TRANSPOSE))
    return weight


def _drop_alpha(side: Side, update: Update) -> None:
    """Leave out the alpha that kohya stores as a tensor. Other formats have it as a setting."""
    module = update.down.name.partition(".lora")[0]
    side.unpaired.pop(f"{module}.alpha", None)


def _interleaved(match: Match, known: dict[Shape, Step | None], measurer: Measurer) -> Match:
    """Return the match with its rows permuted as llama.cpp's converter does.

    A GGUF adapter doesn't state its heads, so one matrix of each shape tries every count, and
    `known` keeps the best.
    """
    shape = match.a.shape
    if shape not in known:
        counts = range(1, shape[0] // _SMALLEST_HEAD + 1)
        steps = [step for count in counts if (step := interleaving(shape, count))]
        trials = [match.with_weights(match.a.rearranged(step), match.b) for step in steps]
        errors = [pair.sort_error for pair in compare_pairs(trials, measurer)]
        if len(errors) > 1 and len(set(errors)) == 1:  # zeros, which say nothing
            return match
        known[shape] = steps[errors.index(min(errors))] if steps else None
    best = known[shape]
    if best is None:
        return match
    return match.with_weights(match.a.rearranged(best), match.b)
