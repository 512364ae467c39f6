"""Compares the weights of two open checkpoints: pairs them, measures them, and seeks the causes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ckptscope.compare.adapter_review import MergeReview, review_merge
from ckptscope.compare.causes.cause import Cause
from ckptscope.compare.causes.differences import Differences
from ckptscope.compare.causes.explain import explain
from ckptscope.compare.content.matcher import Ambiguity, pair_by_content
from ckptscope.compare.matchers.quantized import stored_alike
from ckptscope.compare.matchers.sequence import pair_weights
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairing import Pairing, Side
from ckptscope.compare.pairs import ComparedPair, compare_pairs
from ckptscope.compare.quantization import with_expected_errors
from ckptscope.compare.verdicts import Unpaired, classify_unpaired, spellings
from ckptscope.core.errors import UsageError
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.selection import glob_matcher, unmatched
from ckptscope.model.weights import Weight
from ckptscope.transforms.adapters import FittedAdapter
from ckptscope.userfiles.renames import Renames


@dataclass(frozen=True)
class Request:
    """How to compare.

    Attributes:
        renames: A name map from either side to the other.
        adapter: One to apply to A first.
        by_content: Whether to pair by values too, which needs a measurer.
        include: Globs that select among the pairs and the unpaired, by any of their names.
        exclude: Globs that leave some out.
    """

    renames: Renames = field(default_factory=Renames)
    adapter: FittedAdapter | None = None
    by_content: bool = False
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()


@dataclass(frozen=True)
class WeightsComparison:
    """What a comparison found among the selected weights."""

    pairs: list[ComparedPair]
    unpaired: Unpaired
    ambiguous: list[Ambiguity]
    causes: list[Cause]
    merge: MergeReview | None
    unmatched_globs: list[str]


def compare_weights(
    a: Checkpoint, b: Checkpoint, request: Request, measurer: Measurer | None
) -> WeightsComparison:
    """Compare two checkpoints' weights. Without a measurer, only their headers are read.

    Raises:
        UsageError: The selection leaves nothing to compare.
    """
    pairing = _start_pairing(a, b, request.adapter, measurer)
    causes = pair_weights(pairing, request.renames, measurer)
    ambiguous = []
    if request.by_content and measurer:
        ambiguous = pair_by_content(pairing, measurer)

    unmatched_globs = _select(pairing, request.include, request.exclude)
    if not (pairing.matches or pairing.a.unpaired or pairing.b.unpaired or ambiguous):
        hint = "check the files, --include and --exclude"
        raise UsageError("there are no tensors to compare", hint)

    pairs = compare_pairs(pairing.matches, measurer)
    if measurer:
        pairs = with_expected_errors(pairs, measurer)
    merge = None
    if request.adapter:
        pairs, merge = review_merge(pairs, pairing.a.unpaired, request.adapter)
        causes = merge.causes + causes

    unpaired = classify_unpaired(pairing)
    counted = Pairing(
        _with_only(pairing.a, unpaired.a), _with_only(pairing.b, unpaired.b), pairing.matches
    )
    causes += explain(Differences(counted, pairs, measurer, request.by_content))
    return WeightsComparison(pairs, unpaired, ambiguous, causes, merge, unmatched_globs)


def _start_pairing(
    a: Checkpoint, b: Checkpoint, adapter: FittedAdapter | None, measurer: Measurer | None
) -> Pairing:
    if adapter is None:
        as_stored = stored_alike(a, b, measurer)
        return Pairing(Side.of("A", a, as_stored), Side.of("B", b, as_stored))
    base = Side.of("A", a)
    other = Side.of("B", b)
    merged = adapter.merge_into(list(base.unpaired.values()))
    # A merge may keep the head that a task head took the place of.
    kept = other.unpaired.keys() & adapter.dropped
    merged += [own for name, own in base.unpaired.items() if name in kept]
    return Pairing(_with_only(base, merged), other)


def _with_only(side: Side, weights: Sequence[Weight]) -> Side:
    return replace(side, unpaired={weight.name: weight for weight in weights})


def _select(pairing: Pairing, include: Sequence[str], exclude: Sequence[str]) -> list[str]:
    """Drop the matches and unpaired weights that the globs leave out. Return the unused globs."""
    if not (include or exclude):
        return []
    sides = (pairing.a, pairing.b)
    weights = [weight for match in pairing.matches for weight in (match.a, match.b)]
    weights += [weight for side in sides for weight in side.unpaired.values()]
    unused_globs = unmatched([*include, *exclude], spellings(*weights))

    is_wanted = _selector(include, exclude)
    pairing.matches = [match for match in pairing.matches if is_wanted([match.a, match.b])]
    for side in sides:
        unpaired = side.unpaired.items()
        side.unpaired = {name: weight for name, weight in unpaired if is_wanted([weight])}
    return unused_globs


def _selector(include: Sequence[str], exclude: Sequence[str]) -> Callable[[list[Weight]], bool]:
    is_included = glob_matcher(include or ["*"])
    is_excluded = glob_matcher(exclude)

    def is_wanted(weights: list[Weight]) -> bool:
        names = spellings(*weights)
        return any(map(is_included, names)) and not any(map(is_excluded, names))

    return is_wanted
