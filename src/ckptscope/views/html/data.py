"""What the report's scripts draw, in few bytes: a model may have 100,000 tensors."""

from collections.abc import Callable
from math import isfinite
from typing import Any

from ckptscope.commands.diff.comparison import Comparison
from ckptscope.commands.report import Report
from ckptscope.commands.stats import Statistics
from ckptscope.core.documents import Json
from ckptscope.core.formatting import shape_text
from ckptscope.core.tensors import Tensor
from ckptscope.model.heat import EQUAL
from ckptscope.views.text.screen import text_of

_MOST_CHARTS = 24


def page_data(report: Report, censor: Callable[[str], str]) -> Json:
    """A group is its pattern's pieces, its label, and its members.

    A member is the number of its variant, then the digits for each gap in the pattern.
    Every name passes through `censor`, since a trainer may name a tensor after a path.
    """

    def shown(name: str) -> str:
        return censor(text_of(name))

    manifest = report.overview.manifest
    variants: dict[tuple[str, str, int, int], int] = {}

    def variant_of(tensor: Tensor) -> int:
        size = 0 if tensor.alias_of else tensor.bytes
        return variants.setdefault(
            (tensor.dtype, shape_text(tensor.shape), manifest.parameters_of(tensor), size),
            len(variants),
        )

    groups: list[Any] = []
    for group in report.overview.groups:
        first = group.members[0].label
        is_folded = len(group.members) > 1 and shown(first) == text_of(first)
        numbers = group.numbers if is_folded else None
        if numbers:
            pieces = list(map(text_of, group.pattern.split("{i}")))
            groups.append(
                [
                    pieces,
                    text_of(group.label),
                    [
                        [variant_of(t), *digits]
                        for t, digits in zip(group.members, numbers, strict=True)
                    ],
                ]
            )
        else:
            groups += [[shown(tensor.label), variant_of(tensor)] for tensor in group.members]
    return {
        "groups": groups,
        "variants": list(variants),
        "stats": _stats(report.statistics, shown) if report.statistics else {},
        "histograms": _histograms(report.statistics, shown) if report.statistics else [],
        "spreads": [
            [
                shown(spread.stack),
                shown(spread.role),
                [[layer, _short(std)] for layer, std in spread.by_layer.items()],
            ]
            for spread in report.spreads[:_MOST_CHARTS]
        ],
        "errors": _errors(report.comparison, shown) if report.comparison else {},
        "marks": {
            shown(name): found[0].code
            for name, found in report.check.findings_by_tensor(manifest).items()
        },
    }


def _stats(statistics: Statistics, shown: Callable[[str], str]) -> Json:
    figures = (
        (tensor.label, statistics.tensors[tensor.name].stats)
        for tensor in statistics.manifest.tensors
    )
    return {
        shown(name): [_short(stats.min), _short(stats.max), _short(stats.std)]
        for name, stats in figures
        if stats
    }


def _histograms(statistics: Statistics, shown: Callable[[str], str]) -> list[Any]:
    largest = sorted(statistics.groups or (), key=lambda item: -item[0].parameters)
    return [
        [shown(group.label), _short(found.stats.min), _short(found.stats.max), found.histogram]
        for group, found in largest
        if found.stats and found.histogram and group.parameters
    ][:_MOST_CHARTS]


def _errors(comparison: Comparison, shown: Callable[[str], str]) -> Json:
    """Null where a tensor differs by no finite amount."""
    return {
        shown(name): _short(error)
        for name, error in comparison.errors_in_b.items()
        if error != EQUAL
    }


def _short(value: float | None) -> float | None:
    return None if value is None or not isfinite(short := float(f"{value:.4g}")) else short
