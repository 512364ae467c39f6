"""All that a comparison found, in which the causes are sought."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairing import Pairing
from ckptscope.compare.pairs import ComparedPair, Status
from ckptscope.model.weights import Weight
from ckptscope.scan.distance import Distance

GROSS_ERROR = 0.5  # a relative L2 that no quantization gives


@dataclass(frozen=True)
class Differences:
    """The outcome of pairing and measuring two models.

    Attributes:
        pairing: Its unpaired weights are those that count as a difference.
        pairs: One for each of its matches.
        measurer: None where no values may be read.
        is_by_content: Whether weights were paired by their values too.
    """

    pairing: Pairing
    pairs: Sequence[ComparedPair]
    measurer: Measurer | None
    is_by_content: bool

    @property
    def only_in_a(self) -> list[Weight]:
        """The weights of A that found no partner."""
        return list(self.pairing.a.unpaired.values())

    @property
    def only_in_b(self) -> list[Weight]:
        """The weights of B that found no partner."""
        return list(self.pairing.b.unpaired.values())

    @cached_property
    def changed(self) -> list[tuple[ComparedPair, Distance]]:
        """Each pair whose values were found to differ, with its distance."""
        changed = (pair for pair in self.pairs if pair.status is Status.CHANGED)
        return [(pair, pair.distance) for pair in changed if pair.distance]
