"""Finds the quantized weights whose error is more than their scheme explains."""

from collections.abc import Iterator, Sequence
from operator import attrgetter

from ckptscope.compare.causes.cause import Cause, CauseCode
from ckptscope.compare.causes.differences import Differences
from ckptscope.compare.pairs import ComparedPair
from ckptscope.core.formatting import plural
from ckptscope.model.name_lists import condensed_names
from ckptscope.model.quantization.coarseness import scheme_of
from ckptscope.model.roles import is_counter

_OTHERS_CHANGED = (
    "; tensors that are not quantized changed too, as training does, and AWQ's or SmoothQuant's "
    "rescaling"
)
_MAY_BE_GPTQ = "; GPTQ's method would explain that, and the files don't say whether it was used"


def unexpected_errors(differences: Differences) -> Iterator[Cause]:
    """Name the quantized weights that are too far from their partners, or may be."""
    changed = [pair for pair, _ in differences.changed]
    judged = [pair for pair in changed if pair.expected]
    if too_far := [pair for pair in judged if pair.is_as_expected is False]:
        message = f"more error than quantizing explains in {_describe(too_far)}"
        if any(map(_is_plain_weight, changed)):
            message += _OTHERS_CHANGED
        yield Cause(CauseCode.QUANTIZATION_ERROR, message)
    if in_doubt := [pair for pair in judged if pair.is_as_expected is None]:
        message = f"more error than plain rounding gives in {_describe(in_doubt)}{_MAY_BE_GPTQ}"
        yield Cause(CauseCode.QUANTIZATION_ERROR, message)


def _describe(pairs: Sequence[ComparedPair]) -> str:
    """Return how many and which some pairs are, with the worst error and the one expected there."""
    worst_first = sorted(pairs, key=attrgetter("sort_error"), reverse=True)
    names = condensed_names(pair.a.name for pair in worst_first)
    text = f"{plural(len(pairs), 'tensor')}: {names}"
    worst = worst_first[0]
    if worst.expected and worst.distance and worst.distance.rel_l2 is not None:
        scheme = scheme_of(worst.b) or scheme_of(worst.a)
        usual = f"{scheme} gives about {worst.expected.rel_l2:.2g}"
        text += f" (up to {worst.distance.rel_l2:.2g}, where {usual})"
    return text


def _is_plain_weight(pair: ComparedPair) -> bool:
    return not (scheme_of(pair.a) or scheme_of(pair.b) or is_counter(pair.a.stored))
