"""Finds paired weights that hold the same rows, or the same columns, in another order."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import isclose, sqrt

import numpy as np

from ckptscope.compare.content.fingerprinter import casts_between
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairs import CAST_SLACK, ComparedPair, Status
from ckptscope.core.dtypes import DType
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.name_lists import names_text
from ckptscope.scan.fingerprints import spread_positions
from ckptscope.scan.passes import Measurement, Unreadable, scan
from ckptscope.scan.slices import NearRows, near_rows, no_slices, read_rows, slice_digests
from ckptscope.values.decode import open_values

_LABEL = "seeking reordered rows"
_SUMMING_SLACK = 1e-6  # the relative gap between two sums of the same squares, in other orders
_LONGEST_AXIS = 1 << 20
_ALWAYS_HASHED = 1 << 16  # elements
_LEAST_ERROR = 0.25  # the relative L2 once a thirtieth of the rows have moved
_MOST_FAILURES = 128  # searches that find nothing, after which a role is skipped
_NUMBER = re.compile(r"\d+")

# Rows that were also trained or quantized are recognised by a sample.
_SAMPLES = 32
_LEAST_WIDTH = 16  # of rows that are not near each other by chance
_TRAINING_SLACK = 0.2  # of a length
_LEAST_RECOGNISED = 0.75  # of the samples
_LEAST_MOVED = 2


@dataclass(frozen=True)
class Reordering:
    """A pair whose sides hold the same slices along one axis, in another order.

    Attributes:
        pair: The two weights.
        axis: The one that was reordered.
        is_exact: Whether all the slices are equal but for a cast. If not, a sample of them is near.
    """

    pair: ComparedPair
    axis: int
    is_exact: bool

    @property
    def what(self) -> str:
        """What the sides share, such as `the same rows`."""
        rank = len(self.pair.a.shape)
        if not self.is_exact:
            return "nearly the same rows"
        if rank == 1:
            return "the same values"
        if self.axis == 0:
            return "the same rows"
        if rank == 2:
            return "the same columns"
        return f"the same slices of axis {self.axis}"


def find_reorderings(pairs: Sequence[ComparedPair], measurer: Measurer) -> list[Reordering]:
    """Return all the reorderings among some pairs whose values have been compared."""
    found = (_reordering_of(pair, measurer) for pair in _suspects(pairs))
    return list(filter(None, found))


def find_likely_reorderings(
    pairs: Sequence[ComparedPair], measurer: Measurer
) -> tuple[list[Reordering], list[ComparedPair]]:
    """Return the reorderings that a short search finds, and the pairs that it left out.

    It tries the largest errors first, and gives up on a role after many have shown nothing.
    """
    found = {}
    left_out = []
    failures = Counter[str]()  # by role
    largest_first = sorted(enumerate(_suspects(pairs)), key=lambda entry: -entry[1].sort_error)
    for position, pair in largest_first:
        role = _NUMBER.sub("", pair.a.name)
        # An unchanged L2 norm is seldom chance.
        is_promising = pair.a.dtype == pair.b.dtype and _keeps_length(pair)
        if failures[role] >= _MOST_FAILURES and not is_promising:
            left_out.append(pair)
        elif reordering := _reordering_of(pair, measurer):
            found[position] = reordering
        else:
            failures[role] += 1
    return [found[position] for position in sorted(found)], left_out


def _suspects(pairs: Sequence[ComparedPair]) -> list[ComparedPair]:
    changed = [pair for pair in pairs if pair.status is Status.CHANGED and pair.distance]
    unexplained = [pair for pair in changed if not pair.is_as_expected]
    return [pair for pair in unexplained if _keeps_length(pair) or _may_have_near_rows(pair)]


def _reordering_of(pair: ComparedPair, measurer: Measurer) -> Reordering | None:
    if (axis := _reordered_axis(pair, measurer)) is not None:
        return Reordering(pair, axis, is_exact=True)
    if _may_have_near_rows(pair) and _has_near_rows_elsewhere(pair, measurer):
        return Reordering(pair, 0, is_exact=False)
    return None


def describe(reorderings: Iterable[Reordering]) -> str:
    """Return a clause such as `layers.{0..1}.qkv.weight holds the same rows in another order`."""
    names_by_kind = defaultdict(list)
    for reordering in reorderings:
        names_by_kind[reordering.what].append(reordering.pair.b.name)
    clauses = []
    for what, names in names_by_kind.items():
        subject = names_text(names)
        if len(names) > 1:
            subject = f"each of {subject}"
        clauses.append(f"{subject} holds {what} in another order")
    return ", and ".join(clauses)


def _reordered_axis(pair: ComparedPair, measurer: Measurer) -> int | None:
    """Return the axis along which a pair has exactly the same slices, if there is one."""
    for axis, dtype in _exact_trials(pair):
        kernel = partial(slice_digests, axis=axis, dtype=dtype)
        initial = no_slices(pair.a.shape[axis])
        inputs = measurer.inputs(pair.a.values, pair.b.values)
        measurements = [Measurement(kernel, (one,), initial) for one in inputs]
        a, b = scan(_LABEL, measurements, measurer.session)
        if isinstance(a, Unreadable) or isinstance(b, Unreadable):
            return None
        has_moved = not np.array_equal(a.totals, b.totals)
        if has_moved and np.array_equal(np.sort(a.totals), np.sort(b.totals)):
            return axis
    return None


def _exact_trials(pair: ComparedPair) -> Iterator[tuple[int, DType | None]]:
    """Yield each axis that may have been reordered, with each cast that may have come with it."""
    if not _keeps_length(pair):
        return
    casts = casts_between(derive.value_dtype(pair.a.values), derive.value_dtype(pair.b.values))
    for axis, length in enumerate(pair.a.shape):
        if 1 < length <= _LONGEST_AXIS:
            yield from ((axis, dtype) for dtype in casts)


def _keeps_length(pair: ComparedPair) -> bool:
    """Return whether the sides have the same L2 norm, in a way that training would not explain."""
    assert pair.distance
    lengths = pair.distance.lengths
    is_same_type = pair.a.dtype == pair.b.dtype
    slack = _SUMMING_SLACK if is_same_type else CAST_SLACK
    if not (lengths.a > 0 and isclose(lengths.a, lengths.b, rel_tol=slack)):
        return False
    if pair.a.values.elements <= _ALWAYS_HASHED:
        return True
    if not is_same_type:  # the slack then lets most trained or quantized weights through
        return pair.sort_error > _LEAST_ERROR
    # Training changes every element a little. A reordering changes some by their whole size.
    usual_size = lengths.a / sqrt(pair.a.values.elements)
    return lengths.largest_apart > usual_size / 2


def _may_have_near_rows(pair: ComparedPair) -> bool:
    assert pair.distance
    shape, lengths = pair.a.shape, pair.distance.lengths
    if pair.sort_error < _LEAST_ERROR or len(shape) != 2 or min(shape) < _LEAST_WIDTH:
        return False
    return pair.a.dtype.holds_reals and isclose(lengths.a, lengths.b, rel_tol=_TRAINING_SLACK)


def _has_near_rows_elsewhere(pair: ComparedPair, measurer: Measurer) -> bool:
    """Return whether each side's rows are near the other's, in other places, by a sample."""
    a, b = pair.a.values, pair.b.values
    return _has_moved_rows_of(b, a, measurer) and _has_moved_rows_of(a, b, measurer)


def _has_moved_rows_of(own: Tensor, other: Tensor, measurer: Measurer) -> bool:
    """Return whether most of a sample of rows are each near one row of another matrix."""
    values = open_values(own, measurer.store)
    places = spread_positions(values.shape[0], _SAMPLES)
    samples = np.concatenate([read_rows(values, range(place, place + 1)) for place in places])
    kernel = partial(near_rows, samples=samples)
    measurement = Measurement(kernel, measurer.inputs(other), NearRows())
    (near,) = scan(_LABEL, [measurement], measurer.session)
    if isinstance(near, Unreadable):
        return False

    origins = defaultdict(list)
    for sample, row in near.pairs:
        origins[places[sample]].append(row)
    recognised = {place: rows[0] for place, rows in origins.items() if len(rows) == 1}
    moved = sum(place != origin for place, origin in recognised.items())
    are_most_recognised = len(set(recognised.values())) >= _LEAST_RECOGNISED * len(places)
    return are_most_recognised and moved >= _LEAST_MOVED
