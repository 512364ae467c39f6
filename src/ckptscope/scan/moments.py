"""Summary figures that can be merged exactly, whatever the order of the pieces."""

from math import hypot, sqrt
from typing import Any, NamedTuple


class Stats(NamedTuple):
    """`min`, `max`, `mean` and the population `std` are over the `finite` values."""

    finite: int = 0
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None

    @property
    def share_of_zeros(self) -> float:
        return self.zeros / (self.finite + self.nan + self.inf or 1)

    def merged(self, other: "Stats") -> "Stats":
        finite = self.finite + other.finite
        counts = (finite, self.nan + other.nan, self.inf + other.inf, self.zeros + other.zeros)
        if not (self.finite and other.finite):
            known = self if self.finite else other
            return Stats(*counts, known.min, known.max, known.mean, known.std)
        mine: Any = self
        theirs: Any = other
        weight, other_weight = self.finite / finite, other.finite / finite
        half_gap = theirs.mean / 2 - mine.mean / 2  # the whole gap may overflow
        mean = mine.mean + half_gap * other_weight + half_gap * other_weight
        between = half_gap * (2 * sqrt(weight * other_weight))
        std = hypot(sqrt(weight) * mine.std, sqrt(other_weight) * theirs.std, between)
        return Stats(*counts, min(mine.min, theirs.min), max(mine.max, theirs.max), mean, std)

    def to_json(self) -> dict[str, Any]:
        return self._asdict()
