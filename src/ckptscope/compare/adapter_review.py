"""`--adapter`: A with an adapter applied, and how B follows it."""

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from ckptscope.compare.matches import Operand, Origin
from ckptscope.compare.pairs import Pair, Status
from ckptscope.compare.transforms import Naming
from ckptscope.core.documents import Json
from ckptscope.core.formatting import plural, some_of
from ckptscope.loading.adapters import Applied
from ckptscope.model.adapters.merging import LEAST_KEPT
from ckptscope.model.collapsing import collapsed_names
from ckptscope.scan.distance import DeltaFit

_NOTHING = 0.05  # a smaller multiple is none
_MOST_UNEXPLAINED = 0.25
_STILL_TIED = (
    "B's head is still tied to its embedding, so an update that was trained for one changed both"
)


class MergeReview(NamedTuple):
    path: str
    applied: float | None  # the multiple of the update that best explains B − A
    answer: str
    causes: list[str]

    def to_json(self) -> Json:
        return self._asdict()


def apply_adapter(operands: dict[str, Operand], applied: Applied) -> None:
    for name, (values, origin, is_rescaled, _) in applied.tensors.items():
        operand = operands.get(name) or Operand(name, values._replace(name=name, alias_of=None))
        operands[name] = operand.computed(
            values, origin and Origin(origin, 2 * is_rescaled), Naming.ADAPTER
        )


def review(
    pairs: list[Pair], unpaired: Container[str], applied: Applied
) -> tuple[list[Pair], MergeReview]:
    """The pairs come back too, since an update that rounding swallowed counts as a change."""
    followed = {
        pair.match.a.key: pair.distance.delta_fit
        for pair in pairs
        if pair.distance and pair.distance.delta_fit and Naming.ADAPTER in pair.match.a.how
    }
    total = reduce(DeltaFit.merged, followed.values(), DeltaFit())
    multiple = total.multiple
    is_lost = not total.outside and multiple is not None and multiple < LEAST_KEPT
    if is_lost:
        pairs = [
            pair._replace(status=Status.CHANGED) if pair.match.a.key in followed else pair
            for pair in pairs
        ]
    changed = [pair for pair in pairs if pair.status is not Status.SAME]
    dtypes = some_of(
        dict.fromkeys(
            pair.match.b.scheme or pair.match.b.dtype
            for pair in pairs
            if pair.match.a.key in followed
        )
    )
    answers = [
        _of_the_update(followed, total, is_lost, dtypes, applied.adapter.has_scale),
        _listed(
            "the adapter doesn't target changed",
            [p.a for p in changed if Naming.ADAPTER not in p.match.a.how],
        ),
        _listed(
            "the adapter saves whole differ in B",
            [p.a for p in changed if Naming.ADAPTER in p.match.a.how and not p.match.a.origin],
        ),
    ]
    broken = [
        p.a for p in changed if p.match.a.origin and (p.distance is None or p.distance.incomparable)
    ]
    unjudged = _listed("B has in another shape, or not finite", broken) or _listed(
        "the adapter changes, and B lacks", [name for name in applied.tensors if name in unpaired]
    )
    answers[0] = unjudged or answers[0]
    if total.outside or is_lost or unjudged or not any(answers[1:]):
        answer, *causes = filter(None, answers)
    else:
        answer, *causes = *filter(None, answers[1:]), f"apart from that, {answers[0]}"
    if _is_still_tied(pairs, applied):
        answer, causes = _STILL_TIED, []
    causes += (
        []
        if applied.adapter.has_scale
        else ["the adapter's scale is unknown, and was taken as 1; --adapter-scale sets it"]
    )
    causes += [f"not checked: {reason}" for reason in applied.left_out]
    return pairs, MergeReview(applied.checkpoint.manifest.path, multiple, answer, causes)


def _is_still_tied(pairs: Sequence[Pair], applied: Applied) -> bool:
    """Return whether B has one changed matrix where the merge needs a head and an embedding."""
    untied = {name for name, merged in applied.tensors.items() if merged.is_untied}
    heads = [pair for pair in pairs if pair.match.a.key in untied and len(pair.match.a.shape) > 1]
    for head in heads:
        matrix = _stored_name(head.match.b)
        uses = [pair for pair in pairs if _stored_name(pair.match.b) == matrix]
        has_moved = any(
            pair.distance and pair.distance.delta_fit and pair.distance.delta_fit.move_squared
            for pair in uses
        )
        if len(uses) > 1 and has_moved and any(pair.status is not Status.SAME for pair in uses):
            return True
    return False


def _stored_name(operand: Operand) -> str:
    return operand.tensor.alias_of or operand.name


def _of_the_update(
    followed: Mapping[str, DeltaFit], total: DeltaFit, is_lost: bool, dtypes: str, has_scale: bool
) -> str:
    multiple = total.multiple
    if not followed:
        return "no tensor that the adapter updates was compared by value"
    if is_lost:
        return (
            f"most of the update was lost to rounding: {dtypes} kept {max(0, multiple or 0):.0%} "
            "of it"
        )
    if not total.outside:
        return (
            f"B is A + the adapter, within the rounding of {dtypes}"
            if multiple
            else "the adapter's update is zero, and B has A's values there"
        )
    wrong = {name: item for name, item in followed.items() if item.outside}
    skipped = [
        name
        for name, item in wrong.items()
        if abs(item.multiple or 0) < _NOTHING and not item.unexplained
    ]
    if multiple is not None and abs(multiple) < _NOTHING:
        return "B has none of the update, so the adapter was never merged"
    if multiple is not None and abs(multiple + 1) < 0.02:
        return "B is A − the adapter, so A is the merged one"
    if len(skipped) == len(wrong):
        return (
            f"the merge skipped {len(skipped):,} of {plural(len(followed), 'target')}: "
            f"{some_of(collapsed_names(skipped))}"
        )
    if (
        multiple is not None
        and abs(multiple - 1) > 0.01
        and total.unexplained < _MOST_UNEXPLAINED
        and _are_alike(wrong.values(), multiple)
    ):
        how = "twice" if abs(multiple - 2) < 0.02 and has_scale else "at another strength"
        return f"B is A + {multiple:.2f} × the adapter, so it was merged {how}"
    best = "" if multiple is None else f"; the best fit is {multiple:.2f} × the adapter"
    return (
        f"{len(wrong):,} of {plural(len(followed), 'target')} are further from A + the adapter "
        f"than rounding allows{best}"
    )


def _are_alike(agreements: Iterable[DeltaFit], multiple: float) -> bool:
    return all(abs((item.multiple or 0) - multiple) < 0.5 * abs(multiple) for item in agreements)


def _listed(what: str, names: Sequence[str]) -> str:
    return (
        f"{plural(len(names), 'tensor')} that {what}: {some_of(collapsed_names(names))}"
        if names
        else ""
    )
