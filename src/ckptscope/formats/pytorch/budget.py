"""Bounds the work of walking a pickle, whose references can multiply its entries without end."""

from typing import Any, NamedTuple

from ckptscope.core.errors import DamageError, over_limit
from ckptscope.core.formatting import clip
from ckptscope.core.limits import FREE_VISITS, MAX_REACHED
from ckptscope.formats.pytorch.opcodes import Pickle


class Walked(NamedTuple):
    """A container without tensors, which needn't be walked a second time."""

    metadata: Any
    cost: int
    path: str


class Budget:
    """The visits that one walk may still make, in proportion to its pickle's size.

    A visit to a value costs 1. Long names and wide containers cost a fraction of their length more.

    Attributes:
        reached: What the walk would have cost so far, had it followed every reference.
    """

    def __init__(self, pickle: Pickle) -> None:
        self.reached = 0
        self._source = pickle.source
        self._left = FREE_VISITS + 2 * pickle.opcode_bytes + pickle.end // 32
        self._left_for_repeats = FREE_VISITS

    def spend(self, cost: int) -> None:
        """Count some work, and raise DamageError when there has been too much."""
        self._left -= cost
        self.reached += cost
        if self._left < 0:
            raise self._exhausted()

    def repeat(self, walked: Walked) -> Any:
        """Return a container's metadata again or, after many repeats, only a reference to it."""
        self.reached += walked.cost
        if self.reached > MAX_REACHED:
            raise self._exhausted()
        self._left_for_repeats -= walked.cost
        if self._left_for_repeats < 0:
            return f"<the same as {clip(walked.path)}>"
        return walked.metadata

    def _exhausted(self) -> DamageError:
        return over_limit(self._source, "repeated references multiply its entries")
