"""Makes one model of several: by averaging their weights, or by grafting a part of each."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptscope.core.dtypes import DTYPES, Kind
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import plural, shape_text
from ckptscope.core.recipes import Operation
from ckptscope.core.steps import Step, StepKind
from ckptscope.core.tensors import Role, Tensor
from ckptscope.model import derive
from ckptscope.model.name_lists import names_text
from ckptscope.model.weights import Weight
from ckptscope.transforms.naming import qualified

_FLOAT64 = DTYPES["float64"]


class Contribution(NamedTuple):
    """The selected weights of one source, and that source's path."""

    label: str
    weights: Sequence[Weight]

    @property
    def by_name(self) -> dict[str, Weight]:
        """Each weight, under a name that starts with its component's."""
        return {qualified(weight.name, weight.component): weight for weight in self.weights}


class Average(NamedTuple):
    """The average of several models.

    Attributes:
        weights: In the first model's order.
        whole: The names of those that are the first model's own, since they hold integers.
        differences: For each table of integers among those, the first model's minus another's.
    """

    weights: list[Weight]
    whole: list[str]
    differences: list[Tensor]


def parse_shares(given: str | Sequence[float] | None, count: int) -> tuple[float, ...]:
    """Return each source's weight in an average, from numbers or text such as `0.3,0.7`.

    Raises:
        UsageError: There are fewer than two sources, or the weights make no average of them.
    """
    if count < 2:
        raise UsageError("--average needs two sources or more", "name each checkpoint to average")
    if given is None:
        return (1.0,) * count
    try:
        shares = tuple(map(float, given.split(",") if isinstance(given, str) else given))
    except (TypeError, ValueError):
        raise UsageError(f"{given} is not a list of weights", "write it as 0.3,0.7") from None
    if len(shares) != count:
        message = f"--weights has {plural(len(shares), 'number')}, for {count} sources"
        raise UsageError(message, "give one for each source, in their order")
    if not 0 < sum(shares) < math.inf:
        message = f"the weights add up to {sum(shares):g}, which an average can't be divided by"
        raise UsageError(message, "give finite weights whose sum is above 0")
    return shares


def average(sources: Sequence[Contribution], shares: Sequence[float]) -> Average:
    """Return the weighted average of models that have the same tensors.

    Raises:
        UsageError: Their names or shapes differ, or one is quantized.
    """
    _refuse_codes(sources)
    first, *others = sources
    tables = [source.by_name for source in sources]
    for other in others:
        _refuse_other_tensors(first, other)

    result = Average([], [], [])
    for name, weight in tables[0].items():
        versions = [table[name] for table in tables]
        if _is_float(weight):
            result.weights.append(_mean(versions, shares))
            continue
        if weight.dtype.kind is Kind.COMPLEX:
            message = f"{first.label}: {name} is complex, and can't be averaged"
            raise UsageError(message, "leave it out with --exclude")
        result.weights.append(weight)
        result.whole.append(name)
        if weight.values.elements > 1:  # a counter is expected to differ
            result.differences.extend(_difference(name, weight, other) for other in versions[1:])
    return result


def graft(sources: Sequence[Contribution]) -> list[Weight]:
    """Return the weights of all the sources, one source after another.

    Raises:
        UsageError: Two of them give one name, or one is quantized.
    """
    _refuse_codes(sources)
    source_of: dict[str, str] = {}
    for source in sources:
        names = source.by_name
        if taken := [name for name in names if name in source_of]:
            raise UsageError(
                f"both {source_of[taken[0]]} and {source.label} give {_some(taken)}",
                "choose each one's tensors with SOURCE::GLOB, or add --average",
            )
        source_of |= dict.fromkeys(names, source.label)
    return [weight for source in sources for weight in source.weights]


def _mean(versions: Sequence[Weight], shares: Sequence[float]) -> Weight:
    # A source whose share is zero is not read, so that its NaNs stay out.
    terms = [
        (weight.values, share) for weight, share in zip(versions, shares, strict=True) if share
    ]
    values = derive.mean(*zip(*terms, strict=True))
    mean = versions[0].recomputed(values, Step(StepKind.AVERAGE, f"over {len(versions)} sources"))
    if len({weight.dtype for weight in versions}) > 1:  # then it stays in the type of the sum
        return replace(mean, original_dtype=None)
    return mean


def _difference(name: str, weight: Weight, other: Weight) -> Tensor:
    difference = derive.combined(weight.values, Operation.SUBTRACT, other.values, dtype=_FLOAT64)
    return difference._replace(name=name)


def _is_float(weight: Weight) -> bool:
    return derive.value_dtype(weight.values).kind is Kind.FLOAT


def _refuse_codes(sources: Sequence[Contribution]) -> None:
    for source in sources:
        for weight in source.weights:
            if weight.role is Role.QUANTIZATION:
                message = (
                    f"{source.label}: {weight.name} belongs to a quantized weight, which can't be "
                    "combined with another model's"
                )
                raise UsageError(message, "add --dequantize")


def _refuse_other_tensors(first: Contribution, other: Contribution) -> None:
    ours, theirs = first.by_name, other.by_name
    remedy = "average saves of one model, or leave those tensors out with --exclude"
    for source, lacking in ((other, ours.keys() - theirs), (first, theirs.keys() - ours)):
        if lacking:
            message = f"{source.label} lacks {_some(sorted(lacking))}, which another source has"
            raise UsageError(message, remedy)
    for name, weight in ours.items():
        counterpart = theirs[name]
        if weight.shape != counterpart.shape or _is_float(weight) != _is_float(counterpart):
            message = (
                f"{name} is {shape_text(weight.shape)} of {weight.dtype} in {first.label}, and "
                f"{shape_text(counterpart.shape)} of {counterpart.dtype} in {other.label}"
            )
            raise UsageError(message, remedy)


def _some(names: Sequence[str]) -> str:
    return names_text(names, 2)
