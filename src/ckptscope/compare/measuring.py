"""Measures how far apart the values of matched weights are. Equal bytes need no decoding."""

from collections.abc import Sequence
from functools import partial

from ckptscope.compare.matches import Match
from ckptscope.core.errors import DamageError, UndecodableError
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.weights import Baseline, Weight
from ckptscope.scan.delta_fit import RoundingTolerance, can_allow_for, distance_with_delta_fit
from ckptscope.scan.distance import UNMEASURABLE, Distance, NonFinite, distance
from ckptscope.scan.equality import are_stored_alike, compare_bytes
from ckptscope.scan.finiteness import Finiteness
from ckptscope.scan.passes import Input, Measurement, Unreadable, scan
from ckptscope.scan.stacks import can_be_stacked
from ckptscope.sources.session import Session
from ckptscope.values.store import Store

TensorPair = tuple[Tensor, Tensor]


class Measurer:
    """Compares values, and remembers each result, so that no pair is read twice."""

    def __init__(self, store: Store, session: Session) -> None:
        self.store = store
        self.session = session
        # The NaNs and Infs of each pair whose bytes are equal; None for one whose bytes differ.
        self._equal_bytes: dict[TensorPair, Finiteness | None] = {}
        self._distances: dict[TensorPair, Distance] = {}

    def have_equal_bytes(self, pairs: Sequence[TensorPair]) -> list[bool]:
        """Return, for each pair, whether both tensors are stored as the very same bytes."""
        new = [pair for pair in pairs if pair not in self._equal_bytes]
        results = compare_bytes(new, self.store, self.session)
        self._equal_bytes.update(zip(new, results, strict=True))
        return [self._equal_bytes[pair] is not None for pair in pairs]

    def distances(self, matches: Sequence[Match]) -> list[Distance]:
        """Return the distance between the sides of each match, which must have one shape.

        Raises:
            UndecodableError, DamageError: Some values can't be read.
        """
        pairs = [(match.a.values, match.b.values) for match in matches]
        by_pair = dict(zip(pairs, matches, strict=True))
        new = [pair for pair in by_pair if pair not in self._distances]

        # Small tensors are measured sooner than their bytes are compared.
        self.have_equal_bytes([pair for pair in new if not all(map(can_be_stacked, pair))])
        unequal = []
        for pair in new:
            shared = self._equal_bytes.get(pair)
            if shared is None:
                unequal.append(pair)
            else:
                counts = NonFinite(shared.nan, shared.inf, shared.nan, shared.inf)
                self._distances[pair] = Distance(non_finite=counts)

        measurements = [self._measurement(by_pair[pair]) for pair in unequal]
        results = scan("comparing values", measurements, self.session)
        for pair, result in zip(unequal, results, strict=True):
            self._distances[pair] = _distance_or_raise(result, by_pair[pair])
        return [self._distances[pair] for pair in pairs]

    def inputs(self, *tensors: Tensor) -> tuple[Input, ...]:
        """Return these tensors as the inputs of a scan."""
        return tuple(Input(tensor, self.store) for tensor in tensors)

    def _measurement(self, match: Match) -> Measurement[Distance]:
        a, b = match.a, match.b
        baseline = a.baseline or b.baseline
        if baseline is None:
            return Measurement(distance, self.inputs(a.values, b.values), Distance())
        is_a_computed = a.baseline is not None
        tolerance = _rounding_tolerance(baseline, stored=b if is_a_computed else a)
        kernel = partial(
            distance_with_delta_fit, tolerance=tolerance, computed_is_first=is_a_computed
        )
        return Measurement(kernel, self.inputs(a.values, b.values, baseline.values), Distance())


def _distance_or_raise(result: Distance | Unreadable, match: Match) -> Distance:
    if isinstance(result, DamageError):
        raise result
    if not isinstance(result, UndecodableError):
        return result
    if are_stored_alike(match.a.values, match.b.values):  # and their bytes differ
        return UNMEASURABLE
    message = f"{match.a.stored.name} can't be compared: {result.message}"
    raise UndecodableError(message, "--exclude it, or compare with --structure")


def _rounding_tolerance(baseline: Baseline, stored: Weight) -> RoundingTolerance | None:
    """Return how far a stored weight may lie from a computed one. A quantized one has no bound."""
    if stored.scheme or not can_allow_for(stored.dtype):
        return None
    before = derive.value_dtype(baseline.values)
    was_cast = before != stored.dtype and before.bits >= stored.dtype.bits
    return RoundingTolerance(stored.dtype, int(was_cast), baseline.roundings)
