"""Packs what the report's scripts draw into compact JSON: a model may have 100,000 tensors."""

from collections.abc import Callable, Iterator
from math import isfinite
from typing import Any

from ckptscope.commands.diff.comparison import Comparison
from ckptscope.commands.report import Report
from ckptscope.commands.stats import Statistics
from ckptscope.core.documents import Json
from ckptscope.core.formatting import shape_text
from ckptscope.core.manifest import Manifest
from ckptscope.core.tensors import Tensor
from ckptscope.model.groups import Group
from ckptscope.model.heat import EQUAL
from ckptscope.views.text.screen import text_of

_MOST_CHARTS = 24

Censor = Callable[[str], str]


class _Variants:
    """Numbers each distinct dtype, shape, parameter count and size, which many tensors share."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self.numbers: dict[tuple[str, str, int, int], int] = {}

    def number_of(self, tensor: Tensor) -> int:
        size = 0 if tensor.alias_of else tensor.bytes
        parameters = self._manifest.parameters_of(tensor)
        variant = tensor.dtype, shape_text(tensor.shape), parameters, size
        return self.numbers.setdefault(variant, len(self.numbers))


def page_data(report: Report, censor: Censor) -> Json:
    """Return the data of a report's page, which `common.js` unpacks.

    Every name passes through `censor`, since a trainer may name a tensor after a path.
    """

    def shown(name: str) -> str:
        return censor(text_of(name))

    manifest = report.overview.manifest
    variants = _Variants(manifest)
    groups: list[Any] = []
    for group in report.overview.groups:
        groups += _group_entries(group, variants, shown)
    findings = report.check.findings_by_tensor(manifest)
    return {
        "groups": groups,
        "variants": list(variants.numbers),
        "stats": _stats(report.statistics, shown),
        "histograms": _histograms(report.statistics, shown),
        "spreads": _spreads(report, shown),
        "errors": _errors(report.comparison, shown),
        "marks": {shown(name): found[0].code for name, found in findings.items()},
    }


def _group_entries(group: Group, variants: _Variants, shown: Censor) -> Iterator[list[Any]]:
    """Yield a group as `[pieces, label, members]`, or each of its tensors as `[name, variant]`.

    The pieces are those of the group's pattern. A member is the number of its variant, and then
    the digits for each gap between the pieces.
    """
    first = group.members[0].label
    is_censored = shown(first) != text_of(first)
    numbers = None
    if len(group.members) > 1 and not is_censored:
        numbers = group.numbers
    if not numbers:
        for tensor in group.members:
            yield [shown(tensor.label), variants.number_of(tensor)]
        return
    pieces = [text_of(piece) for piece in group.pattern.split("{i}")]
    members = [
        [variants.number_of(tensor), *digits]
        for tensor, digits in zip(group.members, numbers, strict=True)
    ]
    yield [pieces, text_of(group.label), members]


def _stats(statistics: Statistics | None, shown: Censor) -> Json:
    """Return `[min, max, std]` for each tensor that was read."""
    if statistics is None:
        return {}
    by_name = {}
    for tensor in statistics.manifest.tensors:
        stats = statistics.tensors[tensor.name].stats
        if stats:
            by_name[shown(tensor.label)] = list(map(_rounded, (stats.min, stats.max, stats.std)))
    return by_name


def _histograms(statistics: Statistics | None, shown: Censor) -> list[Any]:
    """Return `[label, min, max, counts]` for the largest groups."""
    if statistics is None or statistics.groups is None:
        return []
    charts = []
    for group, figures in sorted(statistics.groups, key=lambda entry: -entry[0].parameters):
        stats = figures.stats
        if stats and figures.histogram and group.parameters:
            label = shown(group.label)
            charts.append([label, _rounded(stats.min), _rounded(stats.max), figures.histogram])
    return charts[:_MOST_CHARTS]


def _spreads(report: Report, shown: Censor) -> list[Any]:
    """Return `[stack, role, points]` for each role, where a point is `[layer, std]`."""
    charts = []
    for spread in report.spreads[:_MOST_CHARTS]:
        points = [[layer, _rounded(std)] for layer, std in spread.by_layer.items()]
        charts.append([shown(spread.stack), shown(spread.role), points])
    return charts


def _errors(comparison: Comparison | None, shown: Censor) -> Json:
    """Return the error of each tensor that differs, which is null where it is not finite."""
    if comparison is None:
        return {}
    errors = comparison.errors_in_b
    return {
        shown(name): _rounded(own.rel_l2) for name, own in errors.items() if own.rel_l2 != EQUAL
    }


def _rounded(value: float | None) -> float | None:
    """Return a number to four digits, or None for one that JSON can't hold."""
    if value is None:
        return None
    rounded = float(f"{value:.4g}")
    if not isfinite(rounded):
        return None
    return rounded
