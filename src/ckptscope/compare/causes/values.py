"""Finds the causes that values show: other orders, casts, NaNs, a few changed elements."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import isclose

from ckptscope.compare.causes.cause import Cause, CauseCode
from ckptscope.compare.causes.differences import Differences
from ckptscope.compare.content.axis_orders import ways_to_reshape
from ckptscope.compare.content.fingerprinter import Fingerprinter
from ckptscope.compare.matches import PairedBy
from ckptscope.compare.pairs import ComparedPair, Status
from ckptscope.compare.row_orders import describe, find_likely_reorderings
from ckptscope.core.dtypes import DType
from ckptscope.core.formatting import plural, some_of
from ckptscope.model.name_lists import condensed_names, names_text
from ckptscope.model.position_ids import are_position_ids, broken_ids
from ckptscope.model.roles import is_buffer, is_recomputed
from ckptscope.values.scalars import read_scalars

_LEAST_SHUFFLED_ERROR = 0.1  # the relative L2 between values and themselves in another order
_LENGTH_SLACK = 0.05
_FEW_ELEMENTS = 100


def other_axis_orders(differences: Differences) -> Iterator[Cause]:
    """Find pairs that hold the same values, along other axes."""
    if differences.measurer is None:
        return
    suspects = list(filter(_may_be_reordered, differences.pairs))
    confirmed = Fingerprinter(differences.measurer).confirm([(pair.a, pair.b) for pair in suspects])
    pairs_by_steps: dict[str, list[ComparedPair]] = defaultdict(list)
    for pair, steps in zip(suspects, confirmed, strict=True):
        if steps:
            pairs_by_steps[" | ".join(map(str, steps))].append(pair)
    for spelled, pairs in pairs_by_steps.items():
        advice = "--by-content allows for that"
        if any(PairedBy.CONVENTION in pair.match.reasons for pair in pairs):
            advice = "that is beyond the frameworks' own orders, so check how they were ported"
        names = [pair.a.name for pair in pairs]
        message = (
            f"B has A's values after `{spelled}` in {plural(len(pairs), 'tensor')} "
            f"({names_text(names, 2)}); {advice}"
        )
        yield Cause(CauseCode.AXIS_ORDER, message)


def _may_be_reordered(pair: ComparedPair) -> bool:
    if pair.status not in (Status.CHANGED, Status.SHAPE):
        return False
    if pair.distance:
        lengths = pair.distance.lengths
        keeps_length = isclose(lengths.a, lengths.b, rel_tol=_LENGTH_SLACK)
        if not (keeps_length and pair.sort_error > _LEAST_SHUFFLED_ERROR):
            return False
    return any(ways_to_reshape(pair.a.shape, pair.b.shape))


def other_row_orders(differences: Differences) -> Iterator[Cause]:
    """Find pairs that hold the same rows in another order, as two ways to fuse Q, K and V do."""
    if differences.measurer is None:
        return
    found, left_out = find_likely_reorderings(differences.pairs, differences.measurer)
    if exact := [reordering for reordering in found if reordering.is_exact]:
        has_other_changes = len(exact) < sum(not pair.is_same for pair in differences.pairs)
        training = "nothing was trained"
        if has_other_changes or differences.only_in_a or differences.only_in_b:
            training += " there"
        yield Cause(CauseCode.ROW_ORDER, f"in B, {describe(exact)}; {training}")
    if near := [reordering for reordering in found if not reordering.is_exact]:
        message = f"in B, {describe(near)}, by a sample; they were trained or quantized too"
        yield Cause(CauseCode.ROW_ORDER, message)
    if left_out:
        message = (
            f"reordered rows were not sought in {plural(len(left_out), 'tensor')}, since many like "
            "them showed none; --include narrows the search"
        )
        yield Cause(CauseCode.NOT_CHECKED, message)


def casts(differences: Differences) -> Iterator[Cause]:
    """Count the pairs that are the same but for a cast, by their dtypes."""
    counts: Counter[tuple[DType, DType]] = Counter()
    roundings: dict[tuple[DType, DType], set[str]] = defaultdict(set)
    for pair in differences.pairs:
        if pair.is_cast and pair.distance:
            dtypes = (pair.a.dtype, pair.b.dtype)
            counts[dtypes] += 1
            if pair.distance.differing:
                roundings[dtypes].add(_describe_rounding(pair))
    for (a, b), count in counts.items():
        effect = ", or ".join(sorted(roundings[a, b])) or "no value changed"
        message = f"a cast from {a} to {b} in {plural(count, 'tensor')}: {effect}"
        yield Cause(CauseCode.CAST, message)


def _describe_rounding(pair: ComparedPair) -> str:
    if pair.is_a_narrower:
        return f"A equals B rounded to {pair.a.dtype}"
    return f"B equals A rounded to {pair.b.dtype}"


def lossy_casts(differences: Differences) -> Iterator[Cause]:
    """Name the tensors whose values were too small or too large for the narrower dtype."""
    too_small: dict[DType, list[str]] = defaultdict(list)
    too_large: dict[DType, list[str]] = defaultdict(list)
    for pair, distance in differences.changed:
        name = pair.a.stored.name
        dtype = pair.a.dtype if pair.is_a_narrower else pair.b.dtype
        if distance.overflowed:
            too_large[dtype].append(name)
        if pair.has_underflowed:
            if share := distance.underflow.share:
                name += f" ({share:.0%} became zero)"
            too_small[dtype].append(name)
    for dtype, names in too_small.items():
        loss = f"too small for {dtype}, so the cast lost them"
        yield Cause(CauseCode.UNDERFLOW, _describe_loss(names, loss))
    for dtype, names in too_large.items():
        loss = f"too large for {dtype}, so the cast made them Inf or NaN"
        yield Cause(CauseCode.OVERFLOW, _describe_loss(names, loss))


def _describe_loss(names: Sequence[str], loss: str) -> str:
    pronoun = "it" if len(names) == 1 else "these"
    return f"values in {some_of(names)} are {loss}; keep {pronoun} wider"


def non_finite_values(differences: Differences) -> Iterator[Cause]:
    """Count the NaNs and Infs that either side has, or that both have in the same places."""
    counts: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)  # by holder, then by name
    for pair in differences.pairs:
        if pair.distance is None:
            continue
        found = pair.distance.non_finite
        in_a, in_b = (found.nan_a, found.inf_a), (found.nan_b, found.inf_b)
        tensor = pair.a.stored
        if pair.distance.incomparable:
            if any(in_a):
                counts["A has"][tensor.name] = in_a
            if any(in_b):
                counts["B has"][pair.b.stored.name] = in_b
        elif any(in_a):
            may_be_mask = not found.nan_a and (is_buffer(tensor) or is_recomputed(tensor))
            if not may_be_mask:
                counts["A and B both have"][tensor.name] = in_a
    for holder, by_name in sorted(counts.items()):
        nans = sum(nan for nan, _ in by_name.values())
        infs = sum(inf for _, inf in by_name.values())
        where = condensed_names(by_name, 2)
        if len(by_name) > 1:
            where = f"{len(by_name):,} tensors: {where}"
        message = f"{holder} {nans:,} NaN and {infs:,} Inf, in {where}"
        yield Cause(CauseCode.NON_FINITE, message)


def few_changed_elements(differences: Differences) -> Iterator[Cause]:
    """Report that only a handful of elements differ, as after a flipped bit."""
    changed = differences.changed
    count = sum(distance.differing for _, distance in changed)
    elements = sum(pair.a.stored.elements for pair, _ in changed)
    if 0 < count <= _FEW_ELEMENTS and count < elements / 100:
        names = some_of([pair.a.stored.name for pair, _ in changed])
        message = f"only {plural(count, 'element differs', 'elements differ')}, in {names}"
        yield Cause(CauseCode.FEW_ELEMENTS, message)


def broken_position_ids(differences: Differences) -> Iterator[Cause]:
    """Name the position ids that differ, and that no longer count up by one."""
    if differences.measurer is None:
        return
    differing = [pair for pair in differences.pairs if pair.distance and pair.distance.differing]
    for pair in differing:
        for letter, tensor in (("A", pair.a.tensor), ("B", pair.b.tensor)):
            ids = are_position_ids(tensor) and read_scalars(tensor, differences.measurer.store)
            if ids and (broken := broken_ids(tensor, ids)):
                message = f"in {letter}, {broken.description}; {broken.remedy}"
                yield Cause(CauseCode.BROKEN_POSITION_IDS, message)
