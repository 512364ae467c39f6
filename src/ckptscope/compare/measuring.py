"""Compares the values of pairs. Equal bytes need no decoding."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import TypeVar

from ckptscope.compare.matches import Match, Operand, Origin
from ckptscope.core.errors import DamageError, UndecodableError
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.scan.delta_fit import RoundingTolerance, can_allow_for, distance_with_delta_fit
from ckptscope.scan.distance import UNMEASURABLE, Distance, NonFinite, distance
from ckptscope.scan.equality import are_stored_alike, compare_bytes
from ckptscope.scan.finiteness import Finiteness
from ckptscope.scan.passes import Input, Measurement, Unreadable, scan
from ckptscope.sources.session import Session
from ckptscope.values.store import Store

Result = TypeVar("Result")


class Measurer:
    def __init__(self, store: Store, session: Session) -> None:
        self.store, self.session = store, session
        self._equal: dict[tuple[Tensor, Tensor], Finiteness | None] = {}  # None if bytes differ
        self._known: dict[tuple[Tensor, Tensor], Distance] = {}

    def have_equal_bytes(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> list[bool]:
        """No pair is compared twice."""
        new = [pair for pair in pairs if pair not in self._equal]
        self._equal.update(zip(new, compare_bytes(new, self.store, self.session), strict=True))
        return [self._equal[pair] is not None for pair in pairs]

    def distances(self, matches: Sequence[Match]) -> list[Distance]:
        """The matches must have equal shapes. Raises where values can't be read."""
        pairs = [(match.a.values, match.b.values) for match in matches]
        new = {
            pair: match
            for pair, match in zip(pairs, matches, strict=True)
            if pair not in self._known
        }
        unequal = [
            pair
            for pair, is_equal in zip(new, self.have_equal_bytes(list(new)), strict=True)
            if not is_equal
        ]
        results = scan(
            "comparing values", [self._measurement(new[pair]) for pair in unequal], self.session
        )
        for pair in new:
            if (shared := self._equal[pair]) is not None:
                counts = NonFinite(shared.nan, shared.inf, shared.nan, shared.inf)
                self._known[pair] = Distance(non_finite=counts)
        for pair, result in zip(unequal, results, strict=True):
            if isinstance(result, UndecodableError) and are_stored_alike(*pair):
                result = UNMEASURABLE
            self._known[pair] = readable(result, new[pair].a.name)
        return [self._known[pair] for pair in pairs]

    def _measurement(self, match: Match) -> Measurement[Distance]:
        computed, stored = (match.a, match.b) if match.a.origin else (match.b, match.a)
        if computed.origin is None:
            return Measurement(distance, self.inputs(match.a.values, match.b.values), Distance())
        origin = reduce(derive.applied, computed.steps, computed.origin.values)
        kernel = partial(
            distance_with_delta_fit,
            tolerance=_allowance(computed.origin, stored),
            computed_is_first=computed is match.a,
        )
        return Measurement(kernel, self.inputs(match.a.values, match.b.values, origin), Distance())

    def inputs(self, *tensors: Tensor) -> tuple[Input, ...]:
        return tuple(Input(tensor, self.store) for tensor in tensors)


def readable(result: Result | Unreadable, name: str) -> Result:
    if isinstance(result, UndecodableError):
        message = f"{name} can't be compared: {result.message}"
        raise UndecodableError(message, "--exclude it, or compare with --structure")
    if isinstance(result, DamageError):
        raise result
    return result


def _allowance(origin: Origin, stored: Operand) -> RoundingTolerance | None:
    """A quantized weight is too far from its source for any."""
    if stored.scheme or not can_allow_for(stored.dtype):
        return None
    dtype, before = stored.dtype, derive.value_dtype(origin.values)
    was_cast = before != dtype and before.bits >= dtype.bits
    return RoundingTolerance(dtype, int(was_cast), origin.roundings)
