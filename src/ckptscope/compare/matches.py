"""Two weights that stand for one parameter, and the reasons why they were paired."""

from dataclasses import dataclass
from enum import StrEnum

from ckptscope.core.steps import StepKind
from ckptscope.model.weights import Weight
from ckptscope.userfiles.renames import Link


class PairedBy(StrEnum):
    """What pairs two weights whose stored names differ. The values are what results show."""

    NAME_MAP = "name map"
    GGUF_NAME = "GGUF name"
    CONVENTION = "framework's convention"
    RECOVERED_NAME = "recovered name"
    CLEANED_NAME = "cleaned name"
    LOADER_NAME = "loader's name"
    ADAPTER_MODULE = "adapter's module"
    TIE = "tied"
    CONTENT = "identical content"


@dataclass(frozen=True)
class RemovedPrefix:
    """Levels that one side's name has, and its partner's lacks."""

    prefix: str
    side: str

    def __str__(self) -> str:
        return f"remove `{self.prefix}` from {self.side}"


Reason = PairedBy | RemovedPrefix


@dataclass(frozen=True, slots=True)
class Match:
    """A weight of A and its partner in B, each after the steps that make them comparable.

    Attributes:
        a: A's weight.
        b: B's.
        reasons: What paired them, which is nothing if they have one name.
        link: The line of a name map that makes B's from A's, where one was used or found.
    """

    a: Weight
    b: Weight
    reasons: tuple[Reason, ...] = ()
    link: Link | None = None

    @property
    def transforms(self) -> list[str]:
        """All that was done to bring the two together, in words."""
        words = [str(reason) for reason in self.reasons]
        for weight in (self.a, self.b):
            steps = weight.without_layout_steps().steps
            words += [str(step) for step in steps if step.kind is not StepKind.RENAME]
        words = list(dict.fromkeys(words))
        return words + [str(kind) for kind in self.layout_changes]

    @property
    def layout_changes(self) -> list[StepKind]:
        """The sides' layout steps. Those that both take alike change nothing between them."""
        if self.a.layout_steps == self.b.layout_steps:
            return []
        return [step.kind for step in (*self.a.layout_steps, *self.b.layout_steps)]

    def flipped(self) -> "Match":
        """Return it with its sides exchanged."""
        return Match(self.b, self.a, self.reasons, self.link)

    def with_weights(self, a: Weight, b: Weight) -> "Match":
        """Return it with its weights after further steps."""
        return Match(a, b, self.reasons, self.link)
