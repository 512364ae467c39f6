"""Causes that the values show."""

from collections import defaultdict
from collections.abc import Iterator
from math import isclose

from ckptscope.compare.causes.differences import Differences
from ckptscope.compare.causes.moves import moved
from ckptscope.compare.content.axis_orders import layouts
from ckptscope.compare.content.fingerprinter import Glances
from ckptscope.compare.pairs import Pair, Status
from ckptscope.core.dtypes import DType
from ckptscope.core.formatting import plural, some_of
from ckptscope.model.collapsing import collapsed_names
from ckptscope.model.roles import is_buffer, is_recomputed


def _other_layouts(differences: Differences) -> Iterator[str]:
    """Pairs that hold the same values, along other axes."""

    def keeps_length(pair: Pair) -> bool:
        return pair.distance is None or (
            pair.badness > 0.1
            and isclose(pair.distance.lengths.a, pair.distance.lengths.b, rel_tol=0.05)
        )

    suspects = [
        pair.match
        for pair in differences.pairs
        if pair.status in (Status.CHANGED, Status.SHAPE)
        and keeps_length(pair)
        and any(layouts(pair.match.a.shape, pair.match.b.shape))
    ]
    if differences.measurer and suspects:
        names: dict[str, list[str]] = defaultdict(list)
        for match, steps in zip(
            suspects,
            Glances(differences.measurer).confirmed([match[:2] for match in suspects]),
            strict=True,
        ):
            if steps:
                names[" | ".join(map(str, steps))].append(match.a.key)
        for text, keys in names.items():
            yield (
                f"B has A's values after `{text}` in {plural(len(keys), 'tensor')} "
                f"({some_of(collapsed_names(keys), 2)}); --by-content allows for that"
            )


def _casts(differences: Differences) -> Iterator[str]:
    casts: dict[tuple[DType, DType], list[int]] = defaultdict(list)
    for match, _, cast, distance in differences.pairs:
        if cast and distance:
            casts[match.a.dtype, match.b.dtype].append(distance.differing)
    for (a, b), differing in casts.items():
        how = f"A equals B rounded to {a}" if a.bits < b.bits else f"B equals A rounded to {b}"
        how = how if any(differing) else "no value changed"
        yield f"a cast from {a} to {b} in {plural(len(differing), 'tensor')}: {how}"


def _lossy_casts(differences: Differences) -> Iterator[str]:
    lost: dict[str, list[str]] = defaultdict(list)
    for pair in differences.changed:
        a, b = pair.match.a.dtype, pair.match.b.dtype
        narrow = (
            a
            if a.bits < b.bits
            or (pair.distance and pair.distance.non_finite.inf_a > pair.distance.non_finite.inf_b)
            else b
        )
        if pair.underflowed and pair.distance:
            share = pair.distance.underflow.share
            name = f"{pair.a} ({share:.0%} became zero)" if share else pair.a
            lost[f"too small for {narrow}, so the cast lost them"].append(name)
        if pair.distance and pair.distance.overflowed:
            lost[f"too large for {narrow}, so the cast made them Inf or NaN"].append(pair.a)
    for what, names in lost.items():
        yield (
            f"values in {some_of(names)} are {what}; keep "
            f"{'it' if len(names) == 1 else 'these'} wider"
        )


def _non_finite(differences: Differences) -> Iterator[str]:
    counts_by_holder: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
    for pair in differences.pairs:
        if pair.distance is None or not any(pair.distance.non_finite):
            continue
        nan_a, inf_a, nan_b, inf_b = pair.distance.non_finite
        if not pair.distance.incomparable:  # the same, in the same places
            tensor = pair.match.a.tensor
            if nan_a or not (is_buffer(tensor) or is_recomputed(tensor)):  # a mask may hold Inf
                counts_by_holder["A and B both have"][pair.a] = nan_a, inf_a
            continue
        if nan_a or inf_a:
            counts_by_holder["A has"][pair.a] = nan_a, inf_a
        if nan_b or inf_b:
            counts_by_holder["B has"][pair.b] = nan_b, inf_b
    for holder, counts in sorted(counts_by_holder.items()):
        nan, inf = map(sum, zip(*counts.values(), strict=True))
        yield f"{holder} {nan:,} NaN and {inf:,} Inf, in {some_of(counts)}"


def _few_elements(differences: Differences) -> Iterator[str]:
    changed = differences.changed
    count = sum(pair.distance.differing for pair in changed if pair.distance)
    if 0 < count <= 100 and 100 * count < sum(pair.match.a.tensor.elements for pair in changed):
        names = some_of([pair.a for pair in changed])
        yield f"only {plural(count, 'element differs', 'elements differ')}, in {names}"


def _swaps(differences: Differences) -> Iterator[str]:
    moves = moved(differences.pairs, differences.measurer) if differences.measurer else []
    for place, origin in moves:
        if (origin, place) not in moves:
            yield f"B's {place} holds the values of A's {origin}"
        elif place < origin:
            yield f"{place} and {origin} are swapped in B"


CAUSES = (_other_layouts, _casts, _lossy_casts, _non_finite, _few_elements, _swaps)
