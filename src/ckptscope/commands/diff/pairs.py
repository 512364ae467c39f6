"""What was found for each pair."""

from typing import NamedTuple

from ckptscope.commands.diff.operands import Arithmetic, Match
from ckptscope.model.documents import Json
from ckptscope.scan.distance import Distance


class Pair(NamedTuple):
    match: Match
    status: str  # same, changed or shape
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
        return self.match.transforms + ([self.cast] if self.cast else [])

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
        if self.status == "same":
            return -1.0
        return float("inf") if self.rel_l2 is None else self.rel_l2

    def is_within(self, tolerance: float) -> bool:
        return self.status == "same" or (
            tolerance > 0 and self.status == "changed" and self.badness <= tolerance
        )

    def is_unchanged(self, tolerance: float) -> bool:
        """Stricter than `is_within`: what B gained below A's precision is a change, and no cast."""
        is_widened = self.cast and self.match.a.tensor.dtype.bits < self.match.b.tensor.dtype.bits
        if is_widened and self.distance and self.distance.differing and self.distance.roundings:
            return self.rel_l2 is not None and self.rel_l2 <= tolerance
        return self.is_within(tolerance)

    def to_json(self) -> Json:
        a, b, distance = self.match.a, self.match.b, self.distance
        counts = distance.non_finite if distance else ()
        return {
            "a": self.a,
            "b": self.b,
            "status": self.status,
            "transforms": self.transforms,
            "rel_l2": self.rel_l2,
            "cosine": self.cosine,
            "max_abs": self.max_abs,
            "differing": distance and distance.differing,
            "non_finite": dict(zip(("nan_a", "inf_a", "nan_b", "inf_b"), counts, strict=True))
            if any(counts)
            else None,
            "dtype_a": a.tensor.dtype,
            "dtype_b": b.tensor.dtype,
            "shape_a": list(a.shape),
            "shape_b": list(b.shape),
        }


def judge(match: Match, distance: Distance | None) -> Pair:
    a, b = match.a.tensor.dtype, match.b.tensor.dtype
    if match.a.shape != match.b.shape:
        return Pair(match, "shape", None, None)
    if distance is None:
        is_same = a.holds_reals == b.holds_reals or "dequantize" in match.how
    else:
        steps = (*match.a.steps, *match.b.steps)
        slack = max((step.slack for step in steps if isinstance(step, Arithmetic)), default=0)
        is_close = slack > 0 and distance.rel_l2 is not None and distance.rel_l2 <= slack
        is_same = not distance.differing or bool(distance.roundings) or is_close
    cast = f"cast {a} to {b}" if a != b and is_same else None
    return Pair(match, "same" if is_same else "changed", cast, distance)
