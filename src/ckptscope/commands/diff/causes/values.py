"""Causes that the values show."""

from collections import defaultdict
from collections.abc import Iterator
from math import isclose

from ckptscope.commands.diff.causes.differences import Differences
from ckptscope.commands.diff.causes.moves import moved
from ckptscope.commands.diff.content.glances import Glances
from ckptscope.commands.diff.content.layouts import layouts
from ckptscope.commands.diff.pairs import Pair, Status
from ckptscope.model.dtypes import DType
from ckptscope.model.words import plural, some_of
from ckptscope.semantics.folding import folded_names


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
                f"({some_of(folded_names(keys), 2)}); --by-content allows for that"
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
        if pair.underflowed:
            lost[f"too small for {narrow}, so the cast flushed them to zero"].append(pair.a)
        if pair.distance and pair.distance.overflowed:
            lost[f"too large for {narrow}, so the cast made them Inf or NaN"].append(pair.a)
    for what, names in lost.items():
        yield (
            f"values in {some_of(names)} are {what}; keep "
            f"{'it' if len(names) == 1 else 'these'} wider"
        )


def _non_finite(differences: Differences) -> Iterator[str]:
    found = [(pair, pair.distance.non_finite) for pair in differences.pairs if pair.distance]
    by_side = {
        "A": {
            pair.a: (counts.nan_a, counts.inf_a)
            for pair, counts in found
            if counts.nan_a or counts.inf_a
        },
        "B": {
            pair.b: (counts.nan_b, counts.inf_b)
            for pair, counts in found
            if counts.nan_b or counts.inf_b
        },
    }
    for side, by_name in by_side.items():
        if by_name:
            nan, inf = map(sum, zip(*by_name.values(), strict=True))
            yield f"{side} has {nan:,} NaN and {inf:,} Inf, in {some_of(by_name)}"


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
