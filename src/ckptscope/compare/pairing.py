"""The state of a pairing: the matches so far, and the weights that each side has left."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from ckptscope.compare.matches import Match, PairedBy
from ckptscope.core.steps import Step, StepKind, transpose_step
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model import derive
from ckptscope.model.model import Model
from ckptscope.model.weights import Weight, weights_among


@dataclass
class Side:
    """One of the two checkpoints, with its weights that have no partner yet, by name.

    `ported` has those that a port's convention has paired, as they were before.
    """

    letter: str
    checkpoint: Checkpoint
    unpaired: dict[str, Weight]
    ported: dict[str, Weight] = field(default_factory=dict)

    @classmethod
    def of(cls, letter: str, checkpoint: Checkpoint, as_stored: Container[str] = ()) -> "Side":
        """Return a side with all of a checkpoint's weights unpaired, as its source model had them.

        A quantized weight is decoded, unless `as_stored` has the name of its codes.
        """
        prefix, model = checkpoint.prefix, checkpoint.model
        decoded = [
            quantized
            for quantized in checkpoint.quantized
            if quantized.packed.name.removeprefix(prefix) not in as_stored
        ]
        tensors = [part for whole in checkpoint.manifest.tensors for part in whole.unwrapped()]
        weights: dict[str, Weight] = {}
        for weight in weights_among(tensors, prefix, model.quantization, decoded):
            for parameter in model.convention.parameters_in(weight):
                if parameter.name in weights:  # two tensors of a graph were given one name
                    parameter = parameter.renamed(weight.stored.name)
                weights[parameter.name] = parameter
        return cls(letter, checkpoint, weights)

    @property
    def model(self) -> Model:
        """The model that this side's checkpoint holds."""
        return self.checkpoint.model


@dataclass
class Pairing:
    """Two sides and their matches. Each matcher pairs some of what the earlier ones left."""

    a: Side
    b: Side
    matches: list[Match] = field(default_factory=list)

    def take(self, matches: Iterable[Match]) -> None:
        """Add matches, and settle what a graph or a complex dtype means for their layout."""
        self.take_as_they_are([_aligned(match) for match in matches])

    def take_as_they_are(self, matches: Iterable[Match]) -> None:
        """Add matches whose layout is settled."""
        for match in list(matches):  # they may be drawn from the unpaired weights
            self.a.unpaired.pop(match.a.name, None)
            self.b.unpaired.pop(match.b.name, None)
            self.matches.append(match)

    def directions(self) -> "tuple[Direction, Direction]":
        """Return the pairing as seen from A, and as seen from B."""
        return Direction(self, self.a, self.b), Direction(self, self.b, self.a)


@dataclass(frozen=True)
class Direction:
    """A pairing as seen from one side, so that code needs to know only one way round.

    In the matches that it gives and takes, `a` is its own side's weight.
    """

    pairing: Pairing
    own: Side
    other: Side

    @property
    def is_forwards(self) -> bool:
        """Whether its own side is A."""
        return self.own is self.pairing.a

    @property
    def matches(self) -> list[Match]:
        """The matches so far, turned to this direction."""
        return self.oriented(self.pairing.matches)

    def take(self, matches: Iterable[Match]) -> None:
        """Add matches, as `Pairing.take` does."""
        self.pairing.take(self.oriented(matches))

    def oriented(self, matches: Iterable[Match]) -> list[Match]:
        """Return the pairing's matches as this direction sees them, or the other way round."""
        if self.is_forwards:
            return list(matches)
        return [match.flipped() for match in matches]


def _aligned(match: Match) -> Match:
    a = _as_real_pairs(match.a, match.b)
    b = _as_real_pairs(match.b, match.a)
    if not (a.is_in_graph or b.is_in_graph):
        return match.with_weights(a, b)

    reasons = match.reasons
    is_renamed = a.name != a.stored.name or b.name != b.stored.name
    if is_renamed and a.stored.name != b.stored.name:
        reasons = (PairedBy.RECOVERED_NAME, *reasons)

    steps = a.layout_steps
    if steps and steps == b.layout_steps and steps[0].kind is StepKind.TRANSPOSE:
        # Two graphs of one layout are quicker to compare as they are stored.
        a, b = a.without_layout_steps(), b.without_layout_steps()
    elif _is_transposed(a, b) and not (steps or b.layout_steps):
        b = b.rearranged(transpose_step(b.shape))
    return Match(a, b, reasons, match.link)


def _is_transposed(a: Weight, b: Weight) -> bool:
    return len(a.shape) == 2 and a.shape != b.shape and a.shape[::-1] == b.shape


def _as_real_pairs(weight: Weight, partner: Weight) -> Weight:
    """Return a complex128 weight as `convert` writes it, if that is how its partner has it."""
    is_written_so = (
        weight.dtype == "complex128"
        and partner.dtype == "float64"
        and partner.shape == (*weight.shape, 2)
    )
    if not is_written_so:
        return weight
    return weight.with_values(derive.real_pairs(weight.values), Step(StepKind.REAL_PAIRS))
