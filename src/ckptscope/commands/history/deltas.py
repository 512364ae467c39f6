"""Measures how far each weight moved between two saves, and how large the gradients have been."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from math import hypot, inf, sqrt

from ckptscope.commands.history.saves import OpenSave
from ckptscope.core.tensors import Tensor
from ckptscope.model.heat import EQUAL
from ckptscope.model.names import layer_of
from ckptscope.scan.distance import Distance, distance
from ckptscope.scan.moments import Stats
from ckptscope.scan.passes import Input, Measurement, scan
from ckptscope.scan.statistics import measure
from ckptscope.sources.session import Session

# An optimizer's running averages.
_AVERAGES_OF_SQUARES = ("exp_avg_sq", "square_avg")
_AVERAGES_OF_GRADIENTS = ("exp_avg", "momentum_buffer")


@dataclass(frozen=True)
class WeightDelta:
    """How one weight changed, in root mean squares, so that tensors of any size are comparable.

    Attributes:
        before: Its size in the earlier save.
        after: Its size in the later one.
        distance: The size of the difference, which is infinite if a value became NaN or Inf.
        elements: How many values it has.
        is_matrix: Whether it has two axes or more.
    """

    before: float
    after: float
    distance: float
    elements: int
    is_matrix: bool

    @property
    def has_moved(self) -> bool:
        """Whether any value changed."""
        return self.distance != 0

    @property
    def relative(self) -> float:
        """The distance as a share of the earlier size."""
        if self.before:
            return self.distance / self.before
        return inf if self.has_moved else 0.0


Deltas = Mapping[str, WeightDelta]  # by each weight's name


def deltas_of(
    tensors_of: Callable[[OpenSave], Mapping[str, Tensor]],
    before: OpenSave,
    after: OpenSave,
    session: Session,
) -> Deltas:
    """Compare each of some tensors that two saves have in the same shape, and that can be read."""
    if not (before.checkpoint and after.checkpoint):
        return {}
    earlier, later = tensors_of(before), tensors_of(after)
    measurements = {}
    for name, new in later.items():
        old = earlier.get(name)
        if old and old.shape == new.shape and new.elements:
            inputs = (Input(old, before.checkpoint.store), Input(new, after.checkpoint.store))
            measurements[name] = Measurement(distance, inputs, Distance())
    if not measurements:
        return {}

    results = scan("comparing with the save before", list(measurements.values()), session)
    return {
        name: _delta(result, later[name])
        for name, result in zip(measurements, results, strict=True)
        if isinstance(result, Distance)
    }


def have_moved(deltas: Deltas) -> bool | None:
    """Return whether any tensor changed; None if none could be compared."""
    if not deltas:
        return None
    return any(delta.has_moved for delta in deltas.values())


def _delta(measured: Distance, tensor: Tensor) -> WeightDelta:
    lengths, root = measured.lengths, sqrt(tensor.elements)
    apart = lengths.apart / root
    if measured.incomparable:
        apart = inf
    is_matrix = len(tensor.shape) > 1
    return WeightDelta(lengths.a / root, lengths.b / root, apart, tensor.elements, is_matrix)


def drift_of(deltas: Collection[WeightDelta]) -> float | None:
    """Return the relative L2 distance of several weights as one; None if it is not finite."""
    apart = hypot(*(delta.distance * sqrt(delta.elements) for delta in deltas))
    before = hypot(*(delta.before * sqrt(delta.elements) for delta in deltas))
    if 0 < before < inf and apart < inf:
        return apart / before
    return None


def drift_by_layer(deltas: Deltas) -> dict[str, float]:
    """Return the drift of each layer, and of each module outside the layers, for a heat map."""
    by_layer = defaultdict(list)
    for name, delta in deltas.items():
        by_layer[_layer_or_module(name)].append(delta)
    return {layer: _heat_of(members) for layer, members in by_layer.items()}


def _layer_or_module(name: str) -> str:
    if layer := layer_of(name):
        return layer.name
    return name.rpartition(".")[0] or name


def _heat_of(deltas: Collection[WeightDelta]) -> float:
    if not any(delta.has_moved for delta in deltas):
        return EQUAL
    drift = drift_of(deltas)
    if drift is None:
        return inf
    return drift


def moved_most(deltas: Deltas) -> str | None:
    """Return the name of the weight that moved most for its size.

    A matrix comes first, since a bias that started at zero always seems to move much.
    """

    def rank(name: str) -> tuple[bool, float]:
        delta = deltas[name]
        return delta.is_matrix and delta.before > 0, delta.relative

    moved = [name for name, delta in deltas.items() if delta.has_moved]
    return max(moved, key=rank, default=None)


def mean_squared_gradients(save: OpenSave, session: Session) -> dict[str, float]:
    """Return the mean squared gradient that each of the optimizer's running averages implies."""
    inputs = []
    for optimizer, file in save.optimizers:
        for slots in optimizer.slots.values():
            for slot, tensor in slots.items():
                if slot in _AVERAGES_OF_SQUARES or slot in _AVERAGES_OF_GRADIENTS:
                    inputs.append(Input(tensor, file.store, in_order=False))
    measurements = [Measurement(measure, (item,), Stats()) for item in inputs]
    results = scan("reading the optimizer", measurements, session)

    squares = {}
    for item, stats in zip(inputs, results, strict=True):
        if not isinstance(stats, Stats):
            continue
        name = item.tensor.name
        size = hypot(stats.mean or 0, stats.std or 0)
        if size and name.endswith(_AVERAGES_OF_SQUARES):
            squares[name] = size
        elif size:
            squares[name] = size * size
    return squares
