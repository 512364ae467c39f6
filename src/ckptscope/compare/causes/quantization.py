"""Finds the quantized weights whose error is more than their scheme explains."""

from collections.abc import Iterator
from operator import attrgetter

from ckptscope.compare.causes.cause import Cause, CauseCode
from ckptscope.compare.causes.differences import Differences
from ckptscope.compare.pairs import ComparedPair
from ckptscope.core.formatting import plural
from ckptscope.model.collapsing import condensed_names
from ckptscope.model.quantization.coarseness import scheme_of
from ckptscope.model.roles import is_counter

_OTHERS_CHANGED = (
    "; tensors that are not quantized changed too, as training does, and AWQ's or SmoothQuant's "
    "rescaling"
)


def unexpected_errors(differences: Differences) -> Iterator[Cause]:
    """Name the quantized weights that are too far from their partners, with the worst error."""
    changed = [pair for pair, _ in differences.changed]
    too_far = [pair for pair in changed if pair.is_as_expected is False]
    if not too_far:
        return
    too_far.sort(key=attrgetter("sort_error"), reverse=True)
    names = condensed_names(pair.a.name for pair in too_far)
    message = f"more error than quantizing explains in {plural(len(too_far), 'tensor')}: {names}"
    worst = too_far[0]
    if worst.expected and worst.distance and worst.distance.rel_l2 is not None:
        scheme = scheme_of(worst.b) or scheme_of(worst.a)
        message += (
            f" (up to {worst.distance.rel_l2:.2g}, where {scheme} gives about "
            f"{worst.expected.rel_l2:.2g})"
        )
    if any(map(_is_plain_weight, changed)):
        message += _OTHERS_CHANGED
    yield Cause(CauseCode.QUANTIZATION_ERROR, message)


def _is_plain_weight(pair: ComparedPair) -> bool:
    return not (scheme_of(pair.a) or scheme_of(pair.b) or is_counter(pair.a.stored))
