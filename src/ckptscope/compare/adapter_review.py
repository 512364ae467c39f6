"""Says whether B is A with an adapter merged in, and if not, what went wrong in the merge."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import inf, sqrt

from ckptscope.compare.causes.cause import Cause, CauseCode
from ckptscope.compare.pairs import ComparedPair, Status
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.steps import StepKind
from ckptscope.model.name_lists import names_text
from ckptscope.scan.distance import DeltaFit
from ckptscope.transforms.adapters import LEAST_KEPT, FittedAdapter, share_kept

_NEGLIGIBLE_MULTIPLE = 0.05
_WHOLE_MULTIPLE_SLACK = 0.02  # within which a fit is said to be −1 or 2
_LEAST_OTHER_STRENGTH = 0.01  # from 1
_MOST_UNEXPLAINED = 0.25
# Through the noise of a quantization, the multiple is only an estimate.
_LARGEST_STANDARD_ERROR = 0.1  # so that a multiple of 0 is ten of them from 1
_STANDARD_ERRORS_ALLOWED = 4
_QUANTIZER_BIAS = 0.05  # by which a quantizer may shrink every value
_STILL_TIED = (
    "B's head is still tied to its embedding, so an update that was trained for one changed both"
)


@dataclass(frozen=True)
class MergeReview:
    """How B follows an adapter.

    Attributes:
        path: The adapter's.
        applied: The multiple of its update that best explains B − A.
        answer: The main conclusion, in words.
        causes: Further findings.
    """

    path: str
    applied: float | None
    answer: str
    causes: list[Cause]


def review_merge(
    pairs: Sequence[ComparedPair], only_in_a: Container[str], adapter: FittedAdapter
) -> tuple[list[ComparedPair], MergeReview]:
    """Review the pairs of A, with the adapter applied, and B.

    Returns:
        The pairs, among which an update that rounding swallowed, or that a quantized B doesn't
        show, now counts as a change; and the review.
    """
    update = _Update(pairs)
    reviewed = list(pairs)
    if update.is_lost:
        reviewed = [_as_changed(pair, update.fits) for pair in pairs]
    if not update.is_confirmed:
        reviewed = [_as_unexplained(pair, update.fits) for pair in reviewed]
    changed = [pair for pair in reviewed if not (pair.is_same or pair.is_as_expected)]

    obstacle = _obstacle(changed, only_in_a, adapter)
    on_update = obstacle or update.describe(adapter.has_scale)
    on_the_rest = _other_changes(changed)
    if _is_still_tied(reviewed, adapter):
        statements = [_STILL_TIED]
    elif obstacle or not update.is_confirmed or not on_the_rest:
        statements = [on_update, *on_the_rest]
    else:
        statements = [*on_the_rest, f"apart from that, {on_update}"]

    answer, *others = statements
    causes = [Cause(CauseCode.MERGE, message) for message in others]
    if not adapter.has_scale:
        message = "the adapter's scale is unknown, and was taken as 1; --adapter-scale sets it"
        causes.append(Cause(CauseCode.UNKNOWN_SCALE, message))
    for reason in adapter.left_out:
        causes.append(Cause(CauseCode.NOT_CHECKED, f"not checked: {reason}"))
    return reviewed, MergeReview(adapter.path, update.total.multiple, answer, causes)


class _Update:
    """How B's values follow the adapter's update, in each target and over all of them."""

    def __init__(self, pairs: Sequence[ComparedPair]) -> None:
        self.fits: dict[str, DeltaFit] = {}
        self._elements: dict[str, int] = {}
        dtypes = []
        is_only_quantized = True
        for pair in pairs:
            if _is_merged(pair) and (fit := _fit_of(pair)):
                self.fits[pair.a.name] = fit
                self._elements[pair.a.name] = pair.a.values.elements
                dtypes.append(pair.b.scheme or pair.b.dtype)
                is_only_quantized &= not fit.outside or bool(pair.is_as_expected)
        self.total = reduce(DeltaFit.merged, self.fits.values(), DeltaFit())
        self._dtypes = some_of(dict.fromkeys(dtypes))
        self._kept = share_kept(self.fits.values())
        self.is_lost = not self.total.outside and self._kept < LEAST_KEPT
        self._is_quantized = bool(self.total.outside) and is_only_quantized
        self._total_elements = sum(self._elements.values())
        is_noisy = _standard_error(self.total, self._total_elements) > _LARGEST_STANDARD_ERROR
        self._is_hidden = self._is_quantized and is_noisy

    @property
    def is_confirmed(self) -> bool:
        """Whether B's values show the whole update, once, in every target."""
        if not self._is_quantized:
            return not (self.total.outside or self.is_lost)
        each = (_may_be_once(fit, self._elements[name]) for name, fit in self.fits.items())
        overall = _may_be_once(self.total, self._total_elements)
        return not self._is_hidden and overall and all(each)

    def describe(self, has_scale: bool) -> str:
        """Return what became of the update, in words."""
        if not self.fits:
            return "no tensor that the adapter updates was compared by value"
        if self.is_lost:
            kept = f"{self._dtypes} kept {self._kept:.0%} of it"
            return f"most of the update was lost to rounding: {kept}"
        if self._is_hidden:
            return f"the update is too small to show through the rounding of {self._dtypes}"
        if self._is_quantized and self.is_confirmed:
            return f"B is A + the adapter, quantized to {self._dtypes}"
        if self.total.outside:
            return self._describe_fault(has_scale)
        if self.total.multiple:
            return f"B is A + the adapter, within the rounding of {self._dtypes}"
        return "the adapter's update is zero, and B has A's values there"

    def _describe_fault(self, has_scale: bool) -> str:
        multiple = self.total.multiple
        if multiple is not None and abs(multiple) < _NEGLIGIBLE_MULTIPLE:
            return "B has none of the update, so the adapter was never merged"
        if multiple is not None and abs(multiple + 1) < _WHOLE_MULTIPLE_SLACK:
            return "B is A − the adapter, so A is the merged one"

        wrong = {name: fit for name, fit in self.fits.items() if fit.outside}
        count = f"{len(wrong):,} of {plural(len(self.fits), 'target')}"
        if all(_is_unmoved(fit) for fit in wrong.values()):
            return f"the merge skipped {count}: {names_text(wrong)}"

        message = f"{count} are further from A + the adapter than rounding allows"
        if multiple is None:
            return message
        if not self._is_other_strength(multiple, wrong):
            return f"{message}; the best fit is {multiple:.2f} × the adapter"
        is_twice = has_scale and abs(multiple - 2) < _WHOLE_MULTIPLE_SLACK
        how = "twice" if is_twice else "at another strength"
        return f"B is A + {multiple:.2f} × the adapter, so it was merged {how}"

    def _is_other_strength(self, multiple: float, wrong: Mapping[str, DeltaFit]) -> bool:
        """Return whether one multiple of the update, other than 1, explains every wrong target."""
        if abs(multiple - 1) <= _LEAST_OTHER_STRENGTH:
            return False
        if self.total.unexplained >= _MOST_UNEXPLAINED:
            return False
        gaps = (abs((fit.multiple or 0) - multiple) for fit in wrong.values())
        return all(gap < abs(multiple) / 2 for gap in gaps)


def _standard_error(fit: DeltaFit, elements: int) -> float:
    """Return how far noise in the values is likely to move the multiple that fits them."""
    if fit.multiple is None:
        return inf
    noise_squared = max(0.0, fit.move_squared - fit.multiple * fit.change_times_move)
    return sqrt(noise_squared / elements / fit.change_squared)


def _may_be_once(fit: DeltaFit, elements: int) -> bool:
    """Return whether noise explains how far the multiple is from 1."""
    if fit.multiple is None:  # the update is zero there
        return True
    slack = _QUANTIZER_BIAS + _STANDARD_ERRORS_ALLOWED * _standard_error(fit, elements)
    return abs(fit.multiple - 1) <= slack


def _is_merged(pair: ComparedPair) -> bool:
    return pair.a.has_step(StepKind.APPLY_ADAPTER)


def _fit_of(pair: ComparedPair) -> DeltaFit | None:
    return pair.distance.delta_fit if pair.distance else None


def _is_unmoved(fit: DeltaFit) -> bool:
    return abs(fit.multiple or 0) < _NEGLIGIBLE_MULTIPLE and not fit.unexplained


def _as_changed(pair: ComparedPair, targets: Container[str]) -> ComparedPair:
    if pair.a.name in targets:
        return replace(pair, status=Status.CHANGED)
    return pair


def _as_unexplained(pair: ComparedPair, targets: Container[str]) -> ComparedPair:
    """Return a target's pair without the claim that quantizing explains how it differs."""
    if pair.a.name in targets and pair.is_as_expected:
        return replace(pair, expected=None)
    return pair


def _obstacle(
    changed: Sequence[ComparedPair], only_in_a: Container[str], adapter: FittedAdapter
) -> str | None:
    """Return what keeps the update from being judged as a whole, if anything does."""
    broken = [
        pair.a.stored.name
        for pair in changed
        if pair.a.baseline and (pair.distance is None or pair.distance.incomparable)
    ]
    if broken:
        return _listing("B has in another shape, or not finite", broken)
    if lacking := [name for name in adapter.tensors if name in only_in_a]:
        return _listing("the adapter changes, and B lacks", lacking)
    return None


def _other_changes(changed: Sequence[ComparedPair]) -> list[str]:
    """Return what differs outside the update, in words."""
    untargeted, saved_whole = [], []
    for pair in changed:
        if not _is_merged(pair):
            untargeted.append(pair.a.stored.name)
        elif pair.a.baseline is None:
            saved_whole.append(pair.a.stored.name)
    statements = []
    if untargeted:
        statements.append(_listing("the adapter doesn't target changed", untargeted))
    if saved_whole:
        statements.append(_listing("the adapter saves whole differ in B", saved_whole))
    return statements


def _is_still_tied(pairs: Sequence[ComparedPair], adapter: FittedAdapter) -> bool:
    """Return whether B has one changed matrix where the merge needs a head and an embedding."""
    untied = {name for name, merged in adapter.tensors.items() if merged.is_untied}
    heads = [pair for pair in pairs if pair.a.name in untied and len(pair.a.shape) > 1]
    for head in heads:
        uses = [pair for pair in pairs if pair.b.original_name == head.b.original_name]
        fits = [_fit_of(pair) for pair in uses]
        has_moved = any(fit and fit.move_squared for fit in fits)
        if len(uses) > 1 and has_moved and not all(pair.is_same for pair in uses):
            return True
    return False


def _listing(what: str, names: Sequence[str]) -> str:
    return f"{plural(len(names), 'tensor')} that {what}: {names_text(names)}"
