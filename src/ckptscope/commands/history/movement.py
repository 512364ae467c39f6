"""How far each tensor moved between two saves, and how large the optimizer's state is."""

from collections.abc import Collection, Mapping
from math import hypot, inf, sqrt
from typing import NamedTuple

from ckptscope.commands.history.saves import OpenSave
from ckptscope.scan.distance import Distance, distance
from ckptscope.scan.moments import Stats
from ckptscope.scan.passes import Input, Measurement, scan
from ckptscope.scan.statistics import measure
from ckptscope.sources.session import Session

_OF_SQUARES, _OF_GRADIENTS = ("exp_avg_sq", "square_avg"), ("exp_avg", "momentum_buffer")


class WeightDelta(NamedTuple):
    """Root mean squares, so that tensors of any size can be held against each other."""

    before: float
    after: float
    distance: float  # infinite where a value became NaN or Inf
    elements: int
    is_matrix: bool

    @property
    def relative(self) -> float:
        return self.distance / self.before if self.before else inf if self.distance else 0.0


def moves_between(before: OpenSave, after: OpenSave, session: Session) -> dict[str, WeightDelta]:
    if not (before.checkpoint and after.checkpoint):
        return {}
    pairs = {
        name: (old, new)
        for name, new in after.weights.items()
        if (old := before.weights.get(name)) and old.shape == new.shape and new.elements
    }
    stores = before.checkpoint.store, after.checkpoint.store
    measurements = [
        Measurement(distance, tuple(map(Input, pair, stores)), Distance())
        for pair in pairs.values()
    ]
    moves = {}
    for (name, (_, tensor)), found in zip(
        pairs.items(), scan("comparing with the save before", measurements, session), strict=True
    ):
        if isinstance(found, Distance):
            a, b, apart = (length / sqrt(tensor.elements) for length in found.lengths[:3])
            moves[name] = WeightDelta(
                a, b, inf if found.incomparable else apart, tensor.elements, len(tensor.shape) > 1
            )
    return moves


def drift_of(moves: Collection[WeightDelta]) -> float | None:
    """The relative L2 distance of all weights as one."""
    apart = hypot(*(move.distance * sqrt(move.elements) for move in moves))
    before = hypot(*(move.before * sqrt(move.elements) for move in moves))
    return apart / before if 0 < before < inf and apart < inf else None


def moved_most(moves: Mapping[str, WeightDelta]) -> str | None:
    """A matrix where one moved, since a bias that started at zero always seems to move much."""
    moved = {
        name: (move.is_matrix and move.before > 0, move.relative)
        for name, move in moves.items()
        if move.distance
    }
    return max(moved, key=moved.__getitem__, default=None)


def squared_gradients(save: OpenSave, session: Session) -> dict[str, float]:
    """For each running average in the optimizer's state, the mean square that it stands for."""
    inputs = [
        Input(tensor, file.store, in_order=False)
        for optimizer, file in save.optimizers
        for slots in optimizer.slots.values()
        for name, tensor in slots.items()
        if name in (*_OF_SQUARES, *_OF_GRADIENTS)
    ]
    results = scan(
        "reading the optimizer",
        [Measurement(measure, (item,), Stats()) for item in inputs],
        session,
    )
    squares = {}
    for name, found in zip((item.tensor.name for item in inputs), results, strict=True):
        if isinstance(found, Stats) and (size := hypot(found.mean or 0, found.std or 0)):
            squares[name] = size if name.endswith(_OF_SQUARES) else size * size
    return squares
