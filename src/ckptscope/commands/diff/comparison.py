"""The result of `diff`, as plain data."""

from collections import Counter
from dataclasses import asdict, dataclass
from math import inf

from ckptscope.commands.diff.pairs import (
    Pair,
    PairRow,
    QuantizationCost,
    TensorError,
    UnpairedRow,
    UnpairedTensor,
    pair_rows,
    quantization_costs,
    unpaired_rows,
)
from ckptscope.compare.adapter_review import MergeReview
from ckptscope.compare.content.matcher import Ambiguity
from ckptscope.compare.pairs import Status
from ckptscope.compare.settings.difference import SettingDifference
from ckptscope.compare.verdicts import DiffVerdict, Expectation
from ckptscope.core.documents import Json, document
from ckptscope.core.manifest import Manifest
from ckptscope.core.showing import viewable
from ckptscope.model.heat import HeatGrid, heat_grids


@dataclass(frozen=True)
class Tally:
    """The number of pairs of each kind. `tolerated` ones are changed, and within the tolerance."""

    changed: int
    tolerated: int
    reshaped: int
    not_checked: int
    same: int


@viewable
@dataclass(frozen=True)
class Comparison:
    """How two checkpoints differ, and why.

    Attributes:
        a: The first one's manifest.
        b: The second's.
        verdict: Identical, equivalent or different.
        ok: Whether the command exits with 0.
        values_compared: False if only the headers were read.
        tolerance: The relative L2 up to which a changed pair counted as equal.
        causes: Why they differ, in words.
        cause_codes: The code of each cause.
        pairs: The paired tensors, the worst first.
        expectations: The outcome of each `expect_same` glob.
        settings: The settings and files that differ, or that B has lost.
        settings_compared: How many settings both sides state.
        settings_not_compared: Important settings that only one side states.
        adapter: How B follows the adapter, if one was given.
        ambiguous: Tensors with equal values that nothing tells apart.
    """

    a: Manifest
    b: Manifest
    verdict: DiffVerdict
    ok: bool
    values_compared: bool
    tolerance: float
    causes: list[str]
    cause_codes: list[str]
    pairs: list[Pair]
    expectations: list[Expectation]
    settings: list[SettingDifference]
    settings_compared: int
    settings_not_compared: list[str]
    adapter: MergeReview | None
    ambiguous: list[Ambiguity]
    _only_in_a: list[UnpairedTensor]
    _only_in_b: list[UnpairedTensor]
    _ignored: list[UnpairedTensor]

    @property
    def only_in_a(self) -> list[str]:
        """The names of A's tensors that have no partner."""
        return [tensor.name for tensor in self._only_in_a]

    @property
    def only_in_b(self) -> list[str]:
        """The names of B's tensors that have no partner."""
        return [tensor.name for tensor in self._only_in_b]

    @property
    def ignored(self) -> list[str]:
        """The names of either side's tensors that have no partner, and need none."""
        return [tensor.name for tensor in self._ignored]

    @property
    def tally(self) -> Tally:
        """The number of differences of each kind."""
        counts = Counter(pair.status for pair in self.pairs)
        tolerated = sum(pair.is_tolerated for pair in self.pairs)
        return Tally(
            changed=counts[Status.CHANGED] - tolerated,
            tolerated=tolerated,
            reshaped=counts[Status.SHAPE],
            not_checked=counts[Status.NOT_CHECKED],
            same=counts[Status.SAME],
        )

    @property
    def transforms(self) -> Counter[str]:
        """The number of pairs that each transform was applied to."""
        return Counter(transform for pair in self.pairs for transform in pair.transforms)

    @property
    def by_quantization(self) -> list[QuantizationCost]:
        """The error of each quantization scheme, the worst first."""
        return quantization_costs(self.pairs)

    @property
    def heat_grids(self) -> list[HeatGrid]:
        """The errors in each stack of layers. Counters of steps are left out."""
        measured = (pair for pair in self.pairs if pair.distance and not pair.is_counter)
        return heat_grids((pair.name, pair.sort_error) for pair in measured)

    @property
    def errors_in_b(self) -> dict[str, TensorError]:
        """The worst error of each of B's tensors, by its label."""
        errors = {pair.label_b: TensorError.of(pair) for pair in reversed(self.pairs)}
        unpaired = TensorError(inf, why_unmeasured="has no partner")
        return errors | {tensor.label: unpaired for tensor in self._only_in_b}

    @property
    def unpaired_rows(self) -> dict[str, list[UnpairedRow]]:
        """The tensors that have no partner, with their layers collapsed, under two titles."""
        return {
            "Only in A": unpaired_rows(self._only_in_a),
            "Only in B": unpaired_rows(self._only_in_b),
        }

    @property
    def ignored_labels(self) -> list[str]:
        """The names under which the ignored tensors are shown."""
        return [tensor.shown_as for tensor in self._ignored]

    @property
    def changed_counters(self) -> list[str]:
        """The names of the counters of steps or batches that differ."""
        changed = (pair for pair in self.pairs if pair.status is Status.CHANGED)
        return [pair.name for pair in changed if pair.is_counter]

    def rows(self, status: Status) -> list[PairRow]:
        """Return the pairs of one status with their layers collapsed, the worst first.

        Counters that changed are left out.
        """
        pairs = self.pairs
        if status is Status.CHANGED:
            pairs = [pair for pair in pairs if not pair.is_counter]
        return pair_rows(pairs, lambda pair: pair.status is status)

    def to_json(self) -> Json:
        """Return what `--json` prints."""
        return document(
            a=_side_json(self.a),
            b=_side_json(self.b),
            verdict=self.verdict,
            values_compared=self.values_compared,
            causes=self.causes,
            cause_codes=self.cause_codes,
            pairs=[pair.to_json() for pair in self.pairs],
            only_in_a=self.only_in_a,
            only_in_b=self.only_in_b,
            ignored=self.ignored,
            by_quantization=[asdict(cost) for cost in self.by_quantization],
            expect_same=[asdict(expectation) for expectation in self.expectations],
            settings=[setting.to_json() for setting in self.settings],
            settings_compared=self.settings_compared,
            settings_not_compared=self.settings_not_compared,
            adapter=_review_json(self.adapter),
            ambiguous=[{"a": group.a, "b": group.b} for group in self.ambiguous],
        )


def _side_json(manifest: Manifest) -> Json:
    return {"path": manifest.path, "format": manifest.format, "state_key": manifest.state_key}


def _review_json(review: MergeReview | None) -> Json | None:
    if review is None:
        return None
    return vars(review) | {"causes": [cause.message for cause in review.causes]}
