"""Compares the values of pairs. Equal bytes need no decoding."""

from collections.abc import Sequence
from typing import TypeVar

from ckptscope.commands.diff.operands import Match
from ckptscope.model.errors import DamageError, UndecodableError
from ckptscope.model.tensors import Tensor
from ckptscope.scan.distance import UNMEASURABLE, Distance, distance
from ckptscope.scan.equality import are_stored_alike, have_equal_bytes
from ckptscope.scan.passes import Input, Measurement, Unreadable, scan
from ckptscope.sources.session import Session
from ckptscope.values.store import Store

Result = TypeVar("Result")


class Measurer:
    def __init__(self, store: Store, session: Session) -> None:
        self.store, self.session = store, session
        self._known_equal: dict[tuple[Tensor, Tensor], bool] = {}

    def have_equal_bytes(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> list[bool]:
        """No pair is compared twice."""
        new = [pair for pair in pairs if pair not in self._known_equal]
        self._known_equal.update(
            zip(new, have_equal_bytes(new, self.store, self.session), strict=True)
        )
        return [self._known_equal[pair] for pair in pairs]

    def distances(self, matches: Sequence[Match]) -> list[Distance]:
        """The matches must have equal shapes. Raises where values can't be read."""
        pairs = [(match.a.values, match.b.values) for match in matches]
        unequal = [at for at, is_equal in enumerate(self.have_equal_bytes(pairs)) if not is_equal]
        measurements = [
            Measurement(distance, self.inputs(*pairs[at]), Distance()) for at in unequal
        ]
        distances = [Distance()] * len(matches)
        for at, result in zip(
            unequal, scan("comparing values", measurements, self.session), strict=True
        ):
            if isinstance(result, UndecodableError) and are_stored_alike(*pairs[at]):
                result = UNMEASURABLE
            distances[at] = readable(result, matches[at].a.name)
        return distances

    def inputs(self, *tensors: Tensor) -> tuple[Input, ...]:
        return tuple(Input(tensor, self.store) for tensor in tensors)


def readable(result: Result | Unreadable, name: str) -> Result:
    if isinstance(result, UndecodableError):
        message = f"{name} can't be compared: {result.message}"
        raise UndecodableError(message, "--exclude it, or compare with --structure")
    if isinstance(result, DamageError):
        raise result
    return result
