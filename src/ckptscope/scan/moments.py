"""A tensor's summary statistics, which merge exactly, whatever the order of the pieces.

They are apart from their kernel, in `statistics`, so that they load without NumPy.
"""

from dataclasses import dataclass
from math import hypot, sqrt
from typing import Any


@dataclass(frozen=True)
class Stats:
    """Counts of some values, and the range, mean and population deviation of the finite ones."""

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
        """The zeros, as a share of all the values."""
        return self.zeros / (self.finite + self.nan + self.inf or 1)

    def merged(self, other: "Stats") -> "Stats":
        """Return the statistics of both pieces together."""
        finite = self.finite + other.finite
        counts = (finite, self.nan + other.nan, self.inf + other.inf, self.zeros + other.zeros)
        if not self.finite:
            return Stats(*counts, other.min, other.max, other.mean, other.std)
        if not other.finite:
            return Stats(*counts, self.min, self.max, self.mean, self.std)
        # Both have finite values, so none of their figures is None.
        a: Any = self
        b: Any = other
        weight_a = a.finite / finite
        weight_b = b.finite / finite
        half_gap = b.mean / 2 - a.mean / 2  # the whole gap may overflow
        mean = a.mean + half_gap * weight_b + half_gap * weight_b
        between = half_gap * (2 * sqrt(weight_a * weight_b))
        std = hypot(sqrt(weight_a) * a.std, sqrt(weight_b) * b.std, between)
        return Stats(*counts, min(a.min, b.min), max(a.max, b.max), mean, std)

    def to_json(self) -> dict[str, Any]:
        """Return the figures by name."""
        return dict(vars(self))
