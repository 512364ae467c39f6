"""Decides whether the two weights of a match are the same, changed or of another shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from math import inf
from typing import NamedTuple

from ckptscope.compare.matches import Match
from ckptscope.compare.measuring import Measurer
from ckptscope.core.steps import StepKind
from ckptscope.model.heat import EQUAL
from ckptscope.model.weights import Weight
from ckptscope.scan.distance import Distance

CAST_SLACK = 2**-8  # the most by which a cast to bfloat16 changes an L2 norm, as a share of it
_MOST_ROUNDING = 0.125  # of a tensor's length; only underflow loses more, even in float8_e5m2
_EXP_SLACK = 1e-6  # the relative error by which two libraries' exponentials may differ


class Status(StrEnum):
    """How the two weights of a pair compare."""

    SAME = "same"
    CHANGED = "changed"
    SHAPE = "shape"
    NOT_CHECKED = "not-checked"  # a quantized weight that can't be decoded


class ExpectedError(NamedTuple):
    """The relative L2 that quantizing gives a weight, and whether that explains its own.

    Attributes:
        rel_l2: The usual one.
        explains: None where it depends on the quantizer, which the files don't name.
    """

    rel_l2: float
    explains: bool | None


@dataclass(frozen=True, slots=True)
class ComparedPair:
    """A match, and what comparing its weights found.

    Attributes:
        match: The two weights.
        status: How they compare.
        is_cast: Whether they are the same but for their dtypes.
        distance: How far apart they are; None if their values were not compared.
        expected: The error of their quantization, if they have one whose error is known.
        is_allowed: Whether the user accepts how they differ.
    """

    match: Match
    status: Status
    is_cast: bool = False
    distance: Distance | None = None
    expected: ExpectedError | None = None
    is_allowed: bool = False

    @property
    def a(self) -> Weight:
        """The weight on A's side."""
        return self.match.a

    @property
    def b(self) -> Weight:
        """The weight on B's side."""
        return self.match.b

    @property
    def is_same(self) -> bool:
        """Whether the two were found to be the same."""
        return self.status is Status.SAME

    @property
    def transforms(self) -> list[str]:
        """All that stands between the stored tensors, in words."""
        if self.is_cast:
            return [*self.match.transforms, f"cast {self.a.dtype} to {self.b.dtype}"]
        return self.match.transforms

    @property
    def sort_error(self) -> float:
        """The relative L2. A change that can't be measured, such as one to NaN, is the worst."""
        if self.is_same:
            return EQUAL
        if self.distance is None or self.distance.rel_l2 is None:
            return inf
        return self.distance.rel_l2

    @property
    def is_as_expected(self) -> bool | None:
        """Whether quantizing explains how far apart they are; None if that is not known."""
        if self.expected is None:
            return None
        return self.expected.explains

    @property
    def has_underflowed(self) -> bool:
        """Whether one side is the other cast to a type in which its values vanish."""
        if self.distance is None:
            return False
        return _is_rounded(self.distance) and _has_vanished(self.distance)

    @property
    def is_a_narrower(self) -> bool:
        """Whether a cast between the two dtypes would have been from B's to A's.

        Between dtypes of one width, such as float16 and bfloat16, only the values show it.
        """
        a, b = self.a.dtype, self.b.dtype
        if a.bits != b.bits or self.distance is None:
            return a.bits < b.bits
        if self.distance.overflowed:
            counts = self.distance.non_finite
            return counts.nan_a + counts.inf_a > counts.nan_b + counts.inf_b
        return self.distance.roundings == {"a"}

    def is_within(self, tolerance: float) -> bool:
        """Return whether they are the same, allowed, or no further apart than `tolerance`."""
        if self.status is Status.CHANGED:
            return self.is_allowed or (tolerance > 0 and self.sort_error <= tolerance)
        return self.is_same

    def is_unchanged(self, tolerance: float) -> bool:
        """Return whether B is within `tolerance` of A, or is A rounded.

        Unlike `is_within`, this doesn't accept that A is B rounded: B may then have been trained by
        less than A's precision.
        """
        is_widened = self.is_cast and self.is_a_narrower
        if is_widened and self.distance and _is_rounded(self.distance):
            error = self.distance.rel_l2
            return error is not None and error <= tolerance
        return self.is_within(tolerance)


def compare_pairs(matches: Sequence[Match], measurer: Measurer | None) -> list[ComparedPair]:
    """Compare the weights of each match: by their values, or without a measurer by headers."""
    pairs = [_by_headers(match) for match in matches]
    if measurer is None:
        return pairs
    comparable = [
        position
        for position, pair in enumerate(pairs)
        if pair.status in (Status.SAME, Status.CHANGED)
    ]
    distances = measurer.distances([matches[position] for position in comparable])
    for position, distance in zip(comparable, distances, strict=True):
        pairs[position] = _by_values(matches[position], distance)
    return pairs


def compare_pair(match: Match, measurer: Measurer) -> ComparedPair:
    """Compare the values of one match."""
    return compare_pairs([match], measurer)[0]


def _by_headers(match: Match) -> ComparedPair:
    a, b = match.a, match.b
    if a.undecodable or b.undecodable:
        return ComparedPair(match, Status.NOT_CHECKED)
    if a.shape != b.shape:
        return ComparedPair(match, Status.SHAPE)
    if a.dtype.holds_reals != b.dtype.holds_reals:
        return ComparedPair(match, Status.CHANGED)
    return ComparedPair(match, Status.SAME, is_cast=a.dtype != b.dtype)


def _by_values(match: Match, distance: Distance) -> ComparedPair:
    if not _are_same(match, distance):
        return ComparedPair(match, Status.CHANGED, distance=distance)
    # A computed weight has no dtype of its own that a cast could have changed.
    is_cast = match.a.dtype != match.b.dtype and distance.delta_fit is None
    return ComparedPair(match, Status.SAME, is_cast, distance)


def _are_same(match: Match, distance: Distance) -> bool:
    if distance.delta_fit is not None:
        return not (distance.delta_fit.outside or distance.incomparable)
    if not distance.differing:
        return True
    if _is_rounded(distance) and not _has_vanished(distance):
        return True
    has_exponential = StepKind.NEGATIVE_EXP in match.layout_changes
    return has_exponential and distance.rel_l2 is not None and distance.rel_l2 <= _EXP_SLACK


def _is_rounded(distance: Distance) -> bool:
    """Return whether the sides differ, and one is the other rounded to its own dtype."""
    return bool(distance.differing and distance.roundings)


def _has_vanished(distance: Distance) -> bool:
    lengths = distance.lengths
    is_far = lengths.apart > _MOST_ROUNDING * max(lengths.a, lengths.b)
    return is_far or distance.underflow.is_serious
