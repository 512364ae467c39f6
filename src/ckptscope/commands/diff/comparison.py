"""The result of `diff`."""

from collections import Counter
from enum import StrEnum
from math import inf
from typing import NamedTuple

from ckptscope.commands.diff.summaries import (
    Folded,
    QuantizationCost,
    UnpairedRow,
    changes_by_layer,
    folded,
    quantization_costs,
    unpaired_rows,
)
from ckptscope.compare.adapter_review import MergeReview
from ckptscope.compare.content.matcher import Ambiguity
from ckptscope.compare.matches import Operand
from ckptscope.compare.pairs import Pair, Status
from ckptscope.compare.settings import SettingDifference, SettingsComparison
from ckptscope.core.documents import Json, document, plain
from ckptscope.core.manifest import Manifest
from ckptscope.core.showing import viewable
from ckptscope.model.heat import HeatGrid


class Likeness(StrEnum):
    IDENTICAL = "identical"
    EQUIVALENT = "equivalent"
    DIFFERENT = "different"


class Expectation(NamedTuple):
    glob: str
    tensors: int
    changed: list[str]


class Unpaired(NamedTuple):
    a: list[Operand]
    b: list[Operand]
    ignored: list[Operand]  # of either side


class Tally(NamedTuple):
    changed: int
    tolerated: int
    reshaped: int
    not_checked: int
    same: int


@viewable
class Comparison(NamedTuple):
    a: Manifest
    b: Manifest
    verdict: Likeness
    ok: bool
    values_compared: bool
    tolerance: float
    causes: list[str]
    pairs: list[Pair]  # worst first
    only_in_a: list[str]
    only_in_b: list[str]
    ignored: list[str]
    expectations: list[Expectation]
    unpaired: Unpaired
    stated: SettingsComparison
    adapter: MergeReview | None
    ambiguous: list[Ambiguity]

    @property
    def settings(self) -> list[SettingDifference]:
        return self.stated.differences

    @property
    def tally(self) -> Tally:
        counts = Counter(pair.status for pair in self.pairs)
        tolerated = sum(pair.is_within(self.tolerance) for pair in self.pairs) - counts[Status.SAME]
        return Tally(
            counts[Status.CHANGED] - tolerated,
            tolerated,
            counts[Status.SHAPE],
            counts[Status.NOT_CHECKED],
            counts[Status.SAME],
        )

    @property
    def transforms(self) -> Counter[str]:
        return Counter(name for pair in self.pairs for name in pair.transforms)

    @property
    def by_quantization(self) -> list[QuantizationCost]:
        return quantization_costs(self.pairs)

    @property
    def heat_grids(self) -> list[HeatGrid]:
        return changes_by_layer(self.pairs)

    @property
    def errors_in_b(self) -> dict[str, float]:
        """The relative error of each of B's tensors, by its label; infinite if unpaired."""
        errors = {pair.match.b.tensor.label: pair.badness for pair in reversed(self.pairs)}
        return errors | {operand.tensor.label: inf for operand in self.unpaired.b}

    def rows(self, status: Status) -> list[Folded]:
        """The pairs of one status with their layers folded, the worst first."""
        return folded([pair for pair in self.pairs if pair.status is status])

    @property
    def unpaired_rows(self) -> dict[str, list[UnpairedRow]]:
        titles = ("Only in A", "Only in B", "Ignored")
        return dict(zip(titles, map(unpaired_rows, self.unpaired), strict=True))

    def to_json(self) -> Json:
        return document(
            a={"path": self.a.path, "format": self.a.format, "state_key": self.a.state_key},
            b={"path": self.b.path, "format": self.b.format, "state_key": self.b.state_key},
            verdict=self.verdict,
            values_compared=self.values_compared,
            causes=self.causes,
            pairs=[pair.to_json() for pair in self.pairs],
            only_in_a=self.only_in_a,
            only_in_b=self.only_in_b,
            ignored=self.ignored,
            by_quantization=[cost._asdict() for cost in self.by_quantization],
            expect_same=[expectation._asdict() for expectation in self.expectations],
            settings=[plain(row._asdict(), whole=True) for row in self.settings],
            settings_compared=self.stated.compared,
            settings_not_compared=self.stated.one_sided,
            adapter=self.adapter and self.adapter.to_json(),
            ambiguous=[group.to_json() for group in self.ambiguous],
        )
