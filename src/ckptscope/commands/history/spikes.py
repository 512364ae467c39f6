"""Finds the weights and gradients that changed far more than a run's earlier saves make usual."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import inf, isclose
from statistics import median

from ckptscope.commands.history.deltas import Deltas, WeightDelta

_LEAST_SPIKE = 0.2  # of a weight's size: a smaller change ruins nothing
_TIMES_EARLIER_MOVES = 10
_TIMES_OTHER_WEIGHTS = 50  # in the first interval, where there are no earlier moves
_FEWEST_TO_COMPARE = 4  # weights, in that interval
_BLOW_UP = 30  # times a matrix's size
_TIMES_LAST_VARIANCE = 100
_TIMES_LOWEST_VARIANCE = 10_000  # without weight decay, a sound one may grow a hundred times
# A mean squared gradient has exploded if it is this many times both of these.
_TIMES_OWN_SQUARES = 1e6
_TIMES_ANY_SQUARES = 1e4


@dataclass(frozen=True)
class Interval:
    """The steps at which two successive saves were made."""

    start: float
    end: float

    @property
    def length(self) -> float:
        """How many steps it covers."""
        return self.end - self.start


class SpikeDetector:
    """Learns what is usual from each save in turn, and nothing from a spike."""

    def __init__(self) -> None:
        # All of these are by tensor.
        self._largest_moves: dict[str, float] = {}
        self._latest_moves: dict[str, float] = {}
        self._sizes_before_spike: dict[str, float] = {}
        self._largest_squares: dict[str, float] = {}
        self._lowest_variances: dict[str, float] = {}
        self._latest_interval: Interval | None = None

    def weight_spikes(self, deltas: Deltas, interval: Interval | None) -> Deltas:
        """Return the weights that moved suddenly in the next interval, the worst first."""
        moves = {name: delta.distance for name, delta in deltas.items() if 0 < delta.distance < inf}
        limits = self._limits(moves, interval)
        usual_size = _upper_quartile(delta.before for delta in deltas.values() if delta.is_matrix)

        spikes, ordinary_moves = {}, {}
        for name, move in moves.items():
            delta = deltas[name]
            is_unusual = move > limits[name] or _has_blown_up(delta, usual_size)
            if not (is_unusual and delta.relative > _LEAST_SPIKE):
                ordinary_moves[name] = move
            elif not self._is_rollback(name, delta):
                spikes[name] = delta

        self._learn(ordinary_moves, interval)
        self._sizes_before_spike = {
            name: delta.before for name, delta in spikes.items() if delta.before
        }
        worst_first = sorted(spikes, key=lambda name: moves[name] / limits[name], reverse=True)
        return {name: spikes[name] for name in worst_first}

    def gradient_spikes(self, squares: Mapping[str, float]) -> dict[str, float]:
        """Return how many times each mean squared gradient that exploded grew, the worst first."""
        limit = _TIMES_ANY_SQUARES * max(self._largest_squares.values(), default=inf)
        spikes = {}
        for name, square in squares.items():
            growth = square / self._largest_squares.get(name, inf)
            if square > limit and growth > _TIMES_OWN_SQUARES:
                spikes[name] = growth
            else:
                self._largest_squares[name] = max(square, self._largest_squares.get(name, 0))
        worst_first = sorted(spikes, key=spikes.__getitem__, reverse=True)
        return {name: spikes[name] for name in worst_first}

    def variance_spikes(self, deltas: Deltas) -> Deltas:
        """Return the batch norms' variances that exploded, at once or over the run, worst first."""
        spikes = {}
        for name, delta in deltas.items():
            # A variance starts at 1, and takes on the scale of the data in the first steps.
            if isclose(delta.before, 1, rel_tol=1e-5):
                continue
            lowest = min(delta.before, self._lowest_variances.get(name, inf))
            self._lowest_variances[name] = lowest
            limit = min(_TIMES_LAST_VARIANCE * delta.before, _TIMES_LOWEST_VARIANCE * lowest)
            if max(1, limit) < delta.after < inf:
                spikes[name] = replace(delta, before=lowest)
        return {name: spikes[name] for name in sorted(spikes, key=lambda own: -spikes[own].after)}

    def _is_rollback(self, name: str, delta: WeightDelta) -> bool:
        """Return whether a weight has only come back to its size before the last spike."""
        return 0.5 < delta.after / self._sizes_before_spike.get(name, inf) < 2

    def _learn(self, moves: dict[str, float], interval: Interval | None) -> None:
        if not moves:
            return
        for name, move in moves.items():
            self._largest_moves[name] = max(move, self._largest_moves.get(name, 0))
        self._latest_moves = moves
        self._latest_interval = interval

    def _limits(self, moves: Mapping[str, float], interval: Interval | None) -> dict[str, float]:
        """Return the most that each weight may move."""
        if not self._latest_moves:
            limit = inf
            if len(moves) >= _FEWEST_TO_COMPARE:
                limit = _TIMES_OTHER_WEIGHTS * _upper_quartile(moves.values())
            return dict.fromkeys(moves, limit)

        speed_up = self._speed_up(moves, interval)
        expected = {
            name: max(largest, speed_up * self._latest_moves.get(name, 0))
            for name, largest in self._largest_moves.items()
        }
        typical = _upper_quartile(expected.values())
        if_unfrozen = max(expected.values())  # for a weight that has not moved before
        return {
            name: _TIMES_EARLIER_MOVES * max(typical, expected.get(name, if_unfrozen))
            for name in moves
        }

    def _speed_up(self, moves: Mapping[str, float], interval: Interval | None) -> float:
        """Return how many times farther than last time a weight can be expected to move."""
        earlier = self._latest_interval
        if interval and earlier:
            warm_up = interval.end / earlier.end  # the learning rate may be rising from zero
            return interval.length / earlier.length * warm_up
        # With no steps to go by, the spacing shows in how far most weights moved.
        return median(moves.values() or [0]) / median(self._latest_moves.values())


def _has_blown_up(delta: WeightDelta, usual_size: float) -> bool:
    """Return whether a matrix outgrew itself and the others, which no speed of training does."""
    return delta.is_matrix and delta.after > _BLOW_UP * max(delta.before, usual_size) > 0


def has_shrunk_back(delta: WeightDelta) -> bool:
    """Return whether a weight shrank so much that it must have blown up before."""
    return delta.before > _BLOW_UP * delta.after > 0


def _upper_quartile(values: Iterable[float]) -> float:
    ordered = sorted(values) or [0.0]
    return ordered[3 * (len(ordered) - 1) // 4]
