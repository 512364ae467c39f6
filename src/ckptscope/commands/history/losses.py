"""Distinguishes a loss that climbs from one that is only noisy."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import isfinite, log
from statistics import median, median_low
from typing import NamedTuple

_MOST_LEVELS = 30  # a longer log is cut into this many stretches, each with its median
_RAISED = 1.15  # times the lowest level: from here on a level belongs to the climb
_LEAST_SHARE = 0.1  # of an early level: a loss near zero may double, and mean nothing
_MANY_LEVELS = 5  # before the climb, and in it
_STEADY_LEVELS = 4  # that go one way, one after the other, which noise seldom does
# The last level must be this many times the lowest, and the climb this many times the largest
# earlier swing. Few levels tell the noise only roughly.
_CLIMBED_IN_MANY, _SWINGS_IN_MANY = 1.22, 2.5
_CLIMBED_IN_FEW, _SWINGS_IN_FEW = 1.3, 3
_ABOVE_TROUGH = 1.2  # times the level before the lowest, where levels are few


class Point(NamedTuple):
    """A loss, and when it was logged: a step, or a save's position."""

    time: float
    loss: float


class Climb(NamedTuple):
    """A rise from which a loss never came back.

    Attributes:
        start: From when on it stayed high.
        lowest: Its level before.
        last: Its level at the end.
    """

    start: float
    lowest: float
    last: float


def find_climb(points: Sequence[Point]) -> Climb | None:
    """Return the climb with which a run's loss ends, if it ends with one."""
    points = [point for point in points if isfinite(point.loss)]
    if not points or points[0].loss == 0 or any(point.loss < 0 for point in points):
        return None  # as in reinforcement learning, where it is not meant to fall
    levels = _levels([point for point in points if point.loss])  # Trainer logs NaN as 0
    losses = [level.loss for level in levels]
    if len(losses) < 3:
        return None

    for start in range(1, len(losses)):
        before, after = losses[:start], losses[start:]
        if min(after) > _RAISED * _lowest(before):
            if _is_beyond_noise(before, after):
                return Climb(levels[start].time, min(before), after[-1])
            return None
    return None


def _levels(points: Sequence[Point]) -> list[Point]:
    """Return the median of each stretch of a log, at the time of its middle."""
    size = -(-len(points) // _MOST_LEVELS)
    ends = range(len(points), size - 1, -size)
    stretches = [points[end - size : end] for end in reversed(ends)]
    return [Point(own[size // 2].time, median(point.loss for point in own)) for own in stretches]


def _lowest(losses: Sequence[float]) -> float:
    """Return the level that a loss had reached. Of several, the very lowest may be luck."""
    return sorted(losses)[len(losses) // 8]


def _reached(losses: Sequence[float]) -> float:
    """Return the level that a climb has reached. The very last may be a hard batch."""
    if _is_rising(losses[-3:]):
        return losses[-1]
    return median_low(losses[-3:])


def _is_beyond_noise(before: Sequence[float], after: Sequence[float]) -> bool:
    """Return whether the levels `after` a turn lie higher than the noise `before` it explains."""
    last = _reached(after)
    early = min(before[:2])  # the very first may be far above all that follows
    if last - _lowest(before) < _LEAST_SHARE * early:
        return False
    growth = last / _lowest(before)
    *smaller_swings, largest_swing = sorted(_swings(before))
    if min(len(before), len(after)) >= _MANY_LEVELS:
        usual_swing = smaller_swings[-1]  # a single spike does not count as noise
        return growth > _CLIMBED_IN_MANY and log(growth) > _SWINGS_IN_MANY * usual_swing
    is_large = growth > _CLIMBED_IN_FEW and log(growth) > _SWINGS_IN_FEW * largest_swing
    return is_large and _is_more_than_hard_batches(before, after)


def _is_more_than_hard_batches(before: Sequence[float], after: Sequence[float]) -> bool:
    """Return whether a few high levels have the shape of a climb."""
    levels = [*before, *after]
    if len(levels) >= _STEADY_LEVELS and _is_rising(levels[-_STEADY_LEVELS:]):
        return True  # as in 3.3, 3.6, 4.0, 4.5
    trough = before.index(min(before))
    if _reached(after) < _ABOVE_TROUGH * before[max(trough - 1, 0)]:
        return False  # as in 3.0, 2.2, 3.1, where an easy batch gave the lowest
    is_worse_than_at_start = _reached(after) > _RAISED * before[0]  # as in 3.6, 3.3, 4.5
    fell_steadily = len(before) >= _STEADY_LEVELS and _is_rising(before[::-1])
    return is_worse_than_at_start or (fell_steadily and _is_rising(after))


def _is_rising(losses: Sequence[float]) -> bool:
    return all(earlier <= later for earlier, later in pairwise(losses))


def _swings(losses: Sequence[float]) -> list[float]:
    """Return how far each level rose and came back, as the logarithm of its ratio."""
    lowest_so_far = accumulate(losses, min)
    lowest_to_come = reversed(list(accumulate(reversed(losses), min)))
    troughs = map(max, lowest_so_far, lowest_to_come)
    return [log(loss / trough) for loss, trough in zip(losses, troughs, strict=True)]
