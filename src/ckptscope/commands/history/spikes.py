"""Judges each step of a run against the run's own earlier ones."""

from collections.abc import Iterable, Mapping
from math import inf
from statistics import median

from ckptscope.commands.history.movement import WeightDelta

_FAR_MORE = 10  # times the most that was seen before
_FAR_MORE_THAN_OTHERS = 50  # where there is no earlier step, and only other tensors to go by
_MATERIAL = 0.2  # a smaller relative change ruins nothing
# Squared gradients: against their own past, and against those of every other parameter.
_OWN_SQUARES, _ALL_SQUARES = 1e6, 1e4

Interval = tuple[float, float] | None  # its first and last step


class SpikeDetector:
    """Remembers what is usual. It learns nothing from a move that it finds sudden."""

    def __init__(self) -> None:
        self._largest: dict[str, float] = {}
        self._latest: dict[str, float] = {}
        self._interval: Interval = None
        self._sizes_before_alarm: dict[str, float] = {}
        self._squares: dict[str, float] = {}

    def sudden_moves(
        self, moves: Mapping[str, WeightDelta], interval: Interval
    ) -> dict[str, WeightDelta]:
        """The worst first."""
        distances = {name: move.distance for name, move in moves.items() if 0 < move.distance < inf}
        usual = self._usual(distances, interval)
        sizes = _upper_quartile(move.before for move in moves.values() if move.is_matrix)
        found = {
            name: moves[name]
            for name, distance in distances.items()
            if moves[name].relative > _MATERIAL
            and (distance > usual[name] or _has_blown_up(moves[name], sizes))
        }
        ordinary = {name: distance for name, distance in distances.items() if name not in found}
        if ordinary:
            self._largest |= {
                name: max(distance, self._largest.get(name, 0))
                for name, distance in ordinary.items()
            }
            self._latest, self._interval = ordinary, interval
        # One that only returns to what it was, as after a rollback, is no news.
        found = {
            name: move
            for name, move in found.items()
            if not 0.5 < move.after / self._sizes_before_alarm.get(name, inf) < 2
        }
        self._sizes_before_alarm = {
            name: move.before for name, move in found.items() if move.before
        }
        return dict(sorted(found.items(), key=lambda item: -item[1].distance / usual[item[0]]))

    def sudden_squares(self, squares: Mapping[str, float]) -> dict[str, float]:
        """Of an optimizer's running averages, how many times each that exploded has grown."""
        ceiling = _ALL_SQUARES * max(self._squares.values(), default=inf)
        growth = {
            name: mean / self._squares.get(name, inf)
            for name, mean in squares.items()
            if mean > ceiling
        }
        found = {name: times for name, times in growth.items() if times > _OWN_SQUARES}
        self._squares |= {
            name: max(mean, self._squares.get(name, 0))
            for name, mean in squares.items()
            if name not in found
        }
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    def _usual(self, distances: Mapping[str, float], interval: Interval) -> dict[str, float]:
        """The most that each tensor may move."""
        if not self._latest:
            bound = (
                _FAR_MORE_THAN_OTHERS * _upper_quartile(distances.values())
                if len(distances) > 3
                else inf
            )
            return dict.fromkeys(distances, bound)
        pace = self._speed_up(distances, interval)
        most = {
            name: max(largest, pace * self._latest.get(name, 0))
            for name, largest in self._largest.items()
        }
        typical, unfrozen = _upper_quartile(most.values()), max(most.values())
        return {name: _FAR_MORE * max(typical, most.get(name, unfrozen)) for name in distances}

    def _speed_up(self, distances: Mapping[str, float], interval: Interval) -> float:
        """What a longer interval explains, with a learning rate that warms up from zero."""
        if interval and self._interval:
            (start, end), (earlier_start, earlier_end) = interval, self._interval
            return (end - start) / (earlier_end - earlier_start) * end / earlier_end
        # With no steps to go by, the spacing shows in how far most tensors moved.
        return median(distances.values() or [0]) / median(self._latest.values())


def _has_blown_up(move: WeightDelta, usual_size: float) -> bool:
    """However fast a run is, no matrix outgrows itself and all the others at once."""
    return move.is_matrix and move.after > 3 * _FAR_MORE * max(move.before, usual_size) > 0


def _upper_quartile(values: Iterable[float]) -> float:
    ordered = sorted(values) or [0.0]
    return ordered[3 * (len(ordered) - 1) // 4]


def has_shrunk_back(move: WeightDelta) -> bool:
    return move.before > 3 * _FAR_MORE * move.after > 0
