"""What was found for each pair."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from ckptscope.compare.matches import Match
from ckptscope.compare.measuring import Measurer
from ckptscope.core.documents import Json
from ckptscope.core.steps import StepKind
from ckptscope.model.heat import EQUAL
from ckptscope.scan.distance import Distance

_MOST_ROUNDING = 0.125  # of a tensor's length; only underflow loses more, even in float8_e5m2
_EXP_SLACK = 1e-6  # the relative error by which two libraries' exponentials may differ


class Status(StrEnum):
    SAME = "same"
    CHANGED = "changed"
    SHAPE = "shape"
    NOT_CHECKED = "not-checked"  # a quantized weight that can't be decoded


class Pair(NamedTuple):
    match: Match
    status: Status
    cast: str | None
    distance: Distance | None  # None where the values were not compared

    @property
    def a(self) -> str:
        return self.match.a.name

    @property
    def b(self) -> str:
        return self.match.b.name

    @property
    def transforms(self) -> list[str]:
        return list(map(str, self.match.transforms)) + ([self.cast] if self.cast else [])

    @property
    def rel_l2(self) -> float | None:
        return self.distance and self.distance.rel_l2

    @property
    def cosine(self) -> float | None:
        return self.distance and self.distance.cosine

    @property
    def max_abs(self) -> float | None:
        return self.distance and self.distance.max_abs

    @property
    def badness(self) -> float:
        """For sorting. A change that can't be measured, such as one to NaN, is the worst."""
        if self.status is Status.SAME:
            return EQUAL
        return float("inf") if self.rel_l2 is None else self.rel_l2

    @property
    def underflowed(self) -> bool:
        """Whether one side is the other cast to a type in which its values vanish."""
        return (
            self.distance is not None and _is_cast(self.distance) and _has_vanished(self.distance)
        )

    def is_within(self, tolerance: float) -> bool:
        return self.status is Status.SAME or (
            tolerance > 0 and self.status is Status.CHANGED and self.badness <= tolerance
        )

    def is_unchanged(self, tolerance: float) -> bool:
        """Stricter than `is_within`: what B gained below A's precision is a change, and no cast."""
        is_widened = self.cast and self.match.a.dtype.bits < self.match.b.dtype.bits
        if is_widened and self.distance and self.distance.differing and self.distance.roundings:
            return self.rel_l2 is not None and self.rel_l2 <= tolerance
        return self.is_within(tolerance)

    def to_json(self) -> Json:
        a, b, distance = self.match.a, self.match.b, self.distance
        return {
            "a": self.a,
            "b": self.b,
            "status": self.status,
            "transforms": self.transforms,
            "rel_l2": self.rel_l2,
            "cosine": self.cosine,
            "max_abs": self.max_abs,
            "differing": distance and distance.differing,
            "non_finite": distance.non_finite._asdict()
            if distance and any(distance.non_finite)
            else None,
            "dtype_a": a.tensor.dtype,
            "dtype_b": b.tensor.dtype,
            "shape_a": list(a.shape),
            "shape_b": list(b.shape),
        }


def judge(match: Match, distance: Distance | None) -> Pair:
    a, b = match.a.dtype, match.b.dtype
    if match.a.undecodable or match.b.undecodable:
        return Pair(match, Status.NOT_CHECKED, None, None)
    if match.a.shape != match.b.shape:
        return Pair(match, Status.SHAPE, None, None)
    if distance and distance.delta_fit:
        agrees = not (distance.delta_fit.outside or distance.incomparable)
        return Pair(match, Status.SAME if agrees else Status.CHANGED, None, distance)
    if distance is None:
        is_same = a.holds_reals == b.holds_reals
    else:
        has_exp = StepKind.NEGATIVE_EXP in match.transforms
        is_close = has_exp and distance.rel_l2 is not None and distance.rel_l2 <= _EXP_SLACK
        is_same = (
            not distance.differing
            or (_is_cast(distance) and not _has_vanished(distance))
            or is_close
        )
    cast = f"cast {a} to {b}" if a != b and is_same else None
    return Pair(match, Status.SAME if is_same else Status.CHANGED, cast, distance)


def judged(matches: Sequence[Match], measurer: Measurer | None) -> list[Pair]:
    """Without a measurer, by the headers alone."""
    pairs = [judge(match, None) for match in matches]
    comparable = [
        at for at, pair in enumerate(pairs) if pair.status in (Status.SAME, Status.CHANGED)
    ]
    if measurer:
        for at, distance in zip(
            comparable, measurer.distances([matches[at] for at in comparable]), strict=True
        ):
            pairs[at] = judge(matches[at], distance)
    return pairs


def _is_cast(distance: Distance) -> bool:
    return bool(distance.differing and distance.roundings)


def _has_vanished(distance: Distance) -> bool:
    lengths = distance.lengths
    is_far = lengths.apart > _MOST_ROUNDING * max(lengths.a, lengths.b)
    return is_far or distance.underflow.is_serious
