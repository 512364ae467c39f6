"""Gives `diff`'s verdict, after setting aside the unpaired weights that need no partner."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from ckptscope.compare.pairing import Direction, Pairing
from ckptscope.compare.pairs import ComparedPair
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import did_you_mean
from ckptscope.core.tensors import Role, Tensor
from ckptscope.model.roles import is_recomputed
from ckptscope.model.selection import glob_matcher
from ckptscope.model.weights import Weight


class DiffVerdict(StrEnum):
    """How alike two models are."""

    IDENTICAL = "identical"
    EQUIVALENT = "equivalent"
    DIFFERENT = "different"


@dataclass(frozen=True)
class Unpaired:
    """The weights that found no partner: those of each side that count, and those that don't."""

    a: list[Weight]
    b: list[Weight]
    ignored: list[Weight]


@dataclass(frozen=True)
class Expectation:
    """A glob of `--expect-same`: how many tensors it covers, and which of them changed."""

    glob: str
    tensors: int
    changed: list[str]


def classify_unpaired(pairing: Pairing) -> Unpaired:
    """Sort the unpaired weights into those that count as a difference, and those that don't.

    These don't count:

    - buffers that the model recomputes;
    - the scales of a quantized model's activations;
    - a graph's own constants, such as masks, unless one could be the other side's unpaired weight;
    - where a side is a config, the tensors that its class expects a save to lack.
    """
    forwards, backwards = pairing.directions()
    ignored = [*_ignorable(forwards), *_ignorable(backwards)]
    to_ignore = set(ignored)
    return Unpaired(
        [weight for weight in pairing.a.unpaired.values() if weight not in to_ignore],
        [weight for weight in pairing.b.unpaired.values() if weight not in to_ignore],
        ignored,
    )


def _ignorable(direction: Direction) -> list[Weight]:
    own, other = direction.own, direction.other
    theirs = (weight.stored for weight in other.unpaired.values())
    unpaired_sizes = {tensor.elements for tensor in theirs if not is_recomputed(tensor)}

    # Between two models of one scheme, a scale that one lacks is a difference.
    schemes = {quantized.label for quantized in own.checkpoint.quantized}
    their_schemes = {quantized.label for quantized in other.checkpoint.quantized}
    state: frozenset[str] = frozenset()
    if schemes and schemes != their_schemes:
        state = own.model.quantization.state

    architecture = None if own.checkpoint.format.has_values else own.model.architecture

    def is_ignorable(tensor: Tensor) -> bool:
        if architecture and architecture.may_lack(tensor.name):
            return True
        if is_recomputed(tensor) or own.checkpoint.prefix + tensor.name in state:
            return True
        is_constant = tensor.role is Role.CONSTANT and tensor.graph and tensor.graph.used
        return bool(is_constant) and tensor.elements not in unpaired_sizes

    return [weight for weight in own.unpaired.values() if is_ignorable(weight.stored)]


def diff_verdict(
    pairs: Sequence[ComparedPair], unpaired: Unpaired, tolerance: float, has_ambiguous: bool
) -> DiffVerdict:
    """Return how alike two models are.

    Args:
        pairs: Their paired weights.
        unpaired: The others.
        tolerance: The relative L2 up to which a changed pair counts as equal.
        has_ambiguous: Whether some are equal, with nothing to say which is whose partner.
    """
    if unpaired.a or unpaired.b or not (pairs or has_ambiguous):
        return DiffVerdict.DIFFERENT
    if not all(pair.is_within(tolerance) for pair in pairs):
        return DiffVerdict.DIFFERENT
    if unpaired.ignored or has_ambiguous:
        return DiffVerdict.EQUIVALENT
    if all(pair.is_same and not pair.transforms for pair in pairs):
        return DiffVerdict.IDENTICAL
    return DiffVerdict.EQUIVALENT


def check_expectation(
    glob: str, pairs: Sequence[ComparedPair], unpaired: Unpaired, tolerance: float, strict: bool
) -> Expectation:
    """Return which of the tensors that a glob matches have changed. With `strict`, a cast has.

    Raises:
        UsageError: It matches none.
    """
    is_covered = _covering(glob)
    covered = [pair for pair in pairs if is_covered(pair.a) or is_covered(pair.b)]
    lost = [weight for weight in (*unpaired.a, *unpaired.b) if is_covered(weight)]
    if not covered and not lost:  # an ignored tensor counts where the glob can mean nothing else
        lost = [weight for weight in unpaired.ignored if is_covered(weight)]
    if not covered and not lost:
        suggestion = did_you_mean(glob.strip("*."), (pair.a.name for pair in pairs))
        hint = f"a glob must match a whole name; {suggestion}"
        raise UsageError(f"--expect-same {glob} matches no tensor", hint)
    changed = [
        pair.a.stored.name
        for pair in covered
        if not pair.is_unchanged(tolerance) or (strict and pair.is_cast)
    ]
    return Expectation(glob, len(covered) + len(lost), changed + stored_names(lost))


def _covering(glob: str) -> Callable[[Weight], bool]:
    matches = glob_matcher([glob])
    return lambda weight: any(matches(name) for name in spellings(weight))


def spellings(*weights: Weight) -> list[str]:
    """Return the names by which a user may mean these weights: their own, and the stored ones."""
    return [name for weight in weights for name in (weight.name, weight.stored.name)]


def stored_names(weights: Iterable[Weight]) -> list[str]:
    """Return the name of each stored tensor behind these weights, once."""
    return list(dict.fromkeys(weight.stored.name for weight in weights))
