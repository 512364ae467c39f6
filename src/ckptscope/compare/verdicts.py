"""From pairs and leftovers to a verdict: what counts, what is ignored, and what was expected."""

from collections.abc import Sequence

from ckptscope.commands.diff.comparison import Expectation, Likeness, Unpaired
from ckptscope.compare.matches import Operand
from ckptscope.compare.pairs import Pair, Status
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import did_you_mean
from ckptscope.core.tensors import Role
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.roles import is_recomputed
from ckptscope.model.selection import glob_matcher


def sorted_out(
    left_a: list[Operand], left_b: list[Operand], a: Checkpoint, b: Checkpoint
) -> Unpaired:
    """Only what a model recomputes is ignored, and the scales of a quantized model's activations.

    So are a graph's own constants, such as masks, unless one could be an unpaired weight.
    """
    unpaired = Unpaired([], [], [])
    for counted, mine, theirs, own, other in (
        (unpaired.a, left_a, left_b, a, b),
        (unpaired.b, left_b, left_a, b, a),
    ):
        sizes = {item.tensor.elements for item in theirs if not is_recomputed(item.tensor)}
        labels = [{weight.label for weight in side.quantized} for side in (own, other)]
        state = own.model.quantization.state if labels[0] and labels[0] != labels[1] else ()
        for operand in mine:
            tensor = operand.tensor
            is_constant = tensor.role is Role.CONSTANT and tensor.graph and tensor.graph.used
            is_ignored = (
                is_recomputed(tensor)
                or own.prefix + tensor.name in state
                or (is_constant and tensor.elements not in sizes)
            )
            (unpaired.ignored if is_ignored else counted).append(operand)
    return unpaired


def likeness(
    pairs: Sequence[Pair], unpaired: Unpaired, tolerance: float, has_ambiguous: bool
) -> Likeness:
    if (
        unpaired.a
        or unpaired.b
        or not (pairs or has_ambiguous)
        or not all(pair.is_within(tolerance) for pair in pairs)
    ):
        return Likeness.DIFFERENT
    is_exact = all(pair.status is Status.SAME and not pair.transforms for pair in pairs)
    return (
        Likeness.IDENTICAL
        if is_exact and not (unpaired.ignored or has_ambiguous)
        else Likeness.EQUIVALENT
    )


def expectation(
    glob: str, pairs: Sequence[Pair], unpaired: Unpaired, tolerance: float, strict: bool
) -> Expectation:
    matches = glob_matcher([glob])
    covered = [pair for pair in pairs if any(map(matches, spellings(pair.match.a, pair.match.b)))]
    lost = [
        operand for operand in (*unpaired.a, *unpaired.b) if any(map(matches, spellings(operand)))
    ]
    if not covered and not lost:  # an ignored tensor counts where the glob can mean nothing else
        lost = [operand for operand in unpaired.ignored if any(map(matches, spellings(operand)))]
    if not covered and not lost:
        hint = did_you_mean(glob.strip("*."), (pair.match.a.key for pair in pairs))
        raise UsageError(
            f"--expect-same {glob} matches no tensor", f"a glob must match a whole name; {hint}"
        )
    changed = [
        pair.a for pair in covered if not pair.is_unchanged(tolerance) or (strict and pair.cast)
    ]
    return Expectation(glob, len(covered) + len(lost), changed + names_of(lost))


def spellings(*operands: Operand) -> list[str]:
    return [name for operand in operands for name in (operand.key, operand.name)]


def names_of(operands: Sequence[Operand]) -> list[str]:
    return list(dict.fromkeys(operand.name for operand in operands))
