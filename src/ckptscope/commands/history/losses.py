"""Tells a loss that climbs from one that is only noisy."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import isfinite, log
from statistics import median, median_low
from typing import NamedTuple

_MOST_LEVELS = 30  # a longer log is cut into this many stretches, each with its median
_RAISED = 1.15  # times the lowest level: from here on a level belongs to the climb
_MANY_LEVELS = 5  # before the climb, and in it
# The last level must be this many times the lowest, and the climb this many times the largest
# earlier swing. Few levels tell the noise only roughly.
_CLIMBED_IN_MANY, _SWINGS_IN_MANY = 1.22, 2
_CLIMBED_IN_FEW, _SWINGS_IN_FEW = 1.3, 3
_STEADY_LEVELS = 4  # that rise one after the other, which noise seldom does
_ABOVE_TROUGH = 1.2  # times the level before the lowest, where levels are few
_LEAST_SHARE = 0.05  # of the first level: next to nothing, a loss may double and mean nothing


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


def _is_beyond_noise(before: Sequence[float], after: Sequence[float]) -> bool:
    lowest = _lowest(before)
    is_still_rising = list(after[-3:]) == sorted(after[-3:])
    last = after[-1] if is_still_rising else median_low(after[-3:])
    if last - lowest < _LEAST_SHARE * before[0]:
        return False
    swing = _largest_swing(before)
    if min(len(before), len(after)) >= _MANY_LEVELS:
        return last > _CLIMBED_IN_MANY * lowest and log(last / lowest) > _SWINGS_IN_MANY * swing

    if last < _CLIMBED_IN_FEW * lowest:
        return False
    latest = [*before, *after][-_STEADY_LEVELS:]
    if len(latest) == _STEADY_LEVELS and latest == sorted(latest):
        return log(last / lowest) > _SWINGS_IN_FEW * swing

    # A few high values may be hard batches, after an easy one that gave the lowest.
    trough = before.index(min(before))
    if last < _ABOVE_TROUGH * before[max(trough - 1, 0)]:
        return False
    is_worse_than_at_start = min(after[-2:]) > _RAISED * before[0]
    if not is_worse_than_at_start:
        if len(after) == 1:
            return False
        dips = (log(earlier / later) for earlier, later in pairwise(after))
        swing = max(swing, *dips)
    return log(last / lowest) > _SWINGS_IN_FEW * swing


def _largest_swing(losses: Sequence[float]) -> float:
    """Return the largest rise that a loss came back from, as the logarithm of its ratio."""
    lowest_so_far = accumulate(losses, min)
    lowest_to_come = reversed(list(accumulate(reversed(losses), min)))
    troughs = map(max, lowest_so_far, lowest_to_come)
    return max(log(loss / trough) for loss, trough in zip(losses, troughs, strict=True))
