"""What the causes are sought in."""

from collections.abc import Sequence
from typing import NamedTuple

from ckptscope.compare.matches import Match, Operand
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairs import Pair, Status
from ckptscope.loading.checkpoint import Checkpoint


class Side(NamedTuple):
    """The differences as seen from A or from B, which is `a` in each of the matches."""

    letter: str
    other_letter: str
    matches: list[Match]
    own_unpaired: Sequence[Operand]
    other_unpaired: Sequence[Operand]


class Differences(NamedTuple):
    a: Checkpoint
    b: Checkpoint
    pairs: Sequence[Pair]
    only_a: Sequence[Operand]
    only_b: Sequence[Operand]
    measurer: Measurer | None  # None where no values may be read
    by_content: bool

    @property
    def changed(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.status is Status.CHANGED and pair.distance]

    @property
    def sides(self) -> tuple[Side, Side]:
        matches = [pair.match for pair in self.pairs]
        return (
            Side("A", "B", matches, self.only_a, self.only_b),
            Side("B", "A", [match.flipped() for match in matches], self.only_b, self.only_a),
        )
