"""Packs what the report's scripts draw into compact JSON: a model may have 100,000 tensors.

A tensor is known by its number, which is its place among the members of all the groups.
"""

from collections.abc import Callable, Iterator
from math import isfinite
from typing import Any

from ckptscope.commands.report import Report
from ckptscope.core.documents import Json
from ckptscope.core.findings import Finding
from ckptscope.core.formatting import shape_text
from ckptscope.core.tensors import Tensor
from ckptscope.model.groups import Group
from ckptscope.model.heat import EQUAL
from ckptscope.views.text.screen import text_of

_WHOLE_NUMBERS = (1e3, 1e9)  # between these, four digits would end in zeros that aren't so


class PageData:
    """The data of a report's page, which `tensors.js` unpacks.

    Args:
        report: What the page shows.
        censor: What every name passes through, since a trainer may name a tensor after a path.
    """

    def __init__(self, report: Report, censor: Callable[[str], str]) -> None:
        self._report = report
        self._censor = censor
        self._manifest = report.overview.manifest
        self._tensors = [tensor for group in report.overview.groups for tensor in group.members]
        # By the name that each tensor is measured under.
        self._numbers = {
            report.float_names.get(tensor.name, tensor.name): number
            for number, tensor in enumerate(self._tensors)
        }
        self._variants: dict[tuple[str, str, int, int], int] = {}
        self._findings: dict[tuple[str, str], int] = {}  # by their codes and summaries
        self._findings_by_tensor = self._number_findings()

    def to_json(self) -> Json:
        """Return all of it."""
        groups = [entry for group in self._report.overview.groups for entry in self._entries(group)]
        return {
            "groups": groups,
            "variants": list(self._variants),
            "findings": [code for code, _ in self._findings],
            "histograms": list(self._histograms()),
            "spreads": list(self._spreads()),
            "byTensor": {
                "storedName": self._stored_names(),
                "hasUncertainName": self._uncertain_names(),
                "stats": self._stats(),
                "error": self._errors(),
                "findings": self._findings_by_tensor,
            },
        }

    def number_of(self, finding: Finding) -> int | None:
        """Return the number that links a finding to its tensors, if the table has any of them."""
        return self._findings.get(_key_of(finding))

    def _shown(self, name: str) -> str:
        return self._censor(text_of(name))

    def _entries(self, group: Group) -> Iterator[list[Any]]:
        """Yield a group as `[label, pieces, members]`, or each tensor as `[name, variant]`.

        The pieces are those of the group's pattern. A member is the number of its variant, and then
        the digits for each gap between the pieces.
        """
        first = group.members[0].label
        is_censored = self._shown(first) != text_of(first)
        numbers = None
        if len(group.members) > 1 and not is_censored:
            numbers = group.numbers
        if not numbers:
            for tensor in group.members:
                yield [self._shown(tensor.label), self._variant_of(tensor)]
            return
        pieces = [text_of(piece) for piece in group.pattern.split("{i}")]
        members = [
            [self._variant_of(tensor), *digits]
            for tensor, digits in zip(group.members, numbers, strict=True)
        ]
        yield [text_of(group.label), pieces, members]

    def _variant_of(self, tensor: Tensor) -> int:
        """Return a number for a tensor's dtype, shape, parameters and size, which many share."""
        size = 0 if tensor.alias_of else tensor.bytes
        parameters = self._manifest.parameters_of(tensor)
        variant = tensor.dtype, shape_text(tensor.shape), parameters, size
        return self._variants.setdefault(variant, len(self._variants))

    def _stored_names(self) -> dict[int, str]:
        """Return the stored name of each tensor that is listed under a recovered one."""
        return {
            number: self._shown(tensor.name)
            for number, tensor in enumerate(self._tensors)
            if tensor.recovered_name
        }

    def _uncertain_names(self) -> dict[int, bool]:
        """Return True for each tensor whose recovered name the graph doesn't prove."""
        return {
            number: True
            for number, tensor in enumerate(self._tensors)
            if tensor.recovered_name and tensor.name_doubt
        }

    def _stats(self) -> dict[int, list[float | None]]:
        """Return `[min, max, std, NaNs, Infs]` for each tensor that was read."""
        if self._report.statistics is None:
            return {}
        by_number: dict[int, list[float | None]] = {}
        for name, figures in self._report.statistics.tensors.items():
            if (stats := figures.stats) and name in self._numbers:
                rounded = map(_rounded, (stats.min, stats.max, stats.std))
                by_number[self._numbers[name]] = [*rounded, stats.nan, stats.inf]
        return by_number

    def _errors(self) -> dict[int, float | None]:
        """Return the error of each tensor that differs, which is null where it means nothing."""
        if self._report.comparison is None:
            return {}
        errors = self._report.comparison.errors_in_b
        by_number = {}
        for number, tensor in enumerate(self._tensors):
            error = errors.get(tensor.label)
            if error and error.rel_l2 != EQUAL:
                by_number[number] = None if error.is_counter else _rounded(error.rel_l2)
        return by_number

    def _number_findings(self) -> dict[int, list[int]]:
        """Give each error and warning a number, and return those on each tensor."""
        by_label = self._report.check.findings_by_tensor(self._manifest, self._report.float_names)
        by_number = {}
        for number, tensor in enumerate(self._tensors):
            if keys := [_key_of(finding) for finding in by_label.get(tensor.label, ())]:
                known = self._findings
                by_number[number] = [known.setdefault(key, len(known)) for key in keys]
        return by_number

    def _histograms(self) -> Iterator[list[Any]]:
        """Yield `[label, first tensor, min, max, counts]` for each group, the largest first."""
        statistics = self._report.statistics
        if statistics is None or statistics.groups is None:
            return
        for group, figures in sorted(statistics.groups, key=lambda entry: -entry[0].parameters):
            stats = figures.stats
            first = self._numbers.get(group.members[0].name)
            if stats and figures.histogram and first is not None and group.elements > 1:
                extremes = map(_rounded, (stats.min, stats.max))
                yield [self._shown(group.label), first, *extremes, figures.histogram]

    def _spreads(self) -> Iterator[list[Any]]:
        """Yield `[label, points]` for each role, where a point is `[layer, std, tensor]`."""
        for spread in self._report.spreads:
            points = [
                [layer, _rounded(std), self._numbers[name]]
                for layer, (std, name) in spread.by_layer.items()
                if name in self._numbers
            ]
            if len(points) > 1:
                yield [self._shown(f"{spread.stack}*.{spread.role}"), points]


def _key_of(finding: Finding) -> tuple[str, str]:
    """Return what is the same for all the findings that the page shows as one."""
    return finding.code, finding.summarized().message


def _rounded(value: float | None) -> float | None:
    """Return a number as the page shows it, or None for one that JSON can't hold."""
    if value is None:
        return None
    low, high = _WHOLE_NUMBERS
    if low <= abs(value) < high:
        return round(value)
    rounded = float(f"{value:.4g}")
    if not isfinite(rounded):
        return None
    return rounded
